"""Turns the constants that are trained into states."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from netconv.formats.training_metadata import COPIES, recorded
from netconv.ir.assembly import assemble
from netconv.ir.graph import Model
from netconv.ir.inference import infer_types
from netconv.ir.operation import Operation
from netconv.ir.records import TrainingState
from netconv.ir.types import Array, TensorType
from netconv.workflows.training.choosing import trained_constants


def untied(model: Model) -> tuple[list[Operation], dict[str, Array]]:
    """The model's operations and constants, with a separate copy of each weight that the exporter merged.

    An exporter stores equal weights once, such as the scales of new BatchNorms, but each must be trained separately.
    """
    constants = model.constants()
    operations = []
    copies = set(recorded(model.metadata, COPIES))
    copies |= {t.name for node in model.graph.nodes if node.op == "BatchNormalization" for t in node.inputs[3:]}
    for operation in map(Operation.of, model.graph.nodes):
        is_copy = operation.op == "Identity" and operation.outputs[0] in copies
        if is_copy and operation.inputs[0] in constants and constants[operation.inputs[0]].ndim:
            constants[operation.outputs[0]] = constants[operation.inputs[0]]
        else:
            operations.append(operation)
    return operations, constants


def in_source_layout(values: Array, state: TrainingState) -> Array:
    return values.transpose(np.argsort(state.axes)) if state.axes else values


def with_weights_as_states(model: Model, frozen: Collection[str], unfrozen: Collection[str]) -> Model:
    """A copy of the model in which the trained constants are states.

    A convolution's weights are stored as [taps..., input, output], the order in which their gradient is computed.
    """
    operations, constants = untied(model)
    origins = trained_constants(model, operations, constants, frozen, unfrozen)
    filters = {op.inputs[1] for op in operations if op.op in ("Conv", "ConvTranspose")}
    inputs = {tensor.name: TensorType.of(tensor) for tensor in model.graph.inputs}
    states = {}
    views = {}
    for name in origins:
        values = constants.pop(name)
        axes = (*range(2, values.ndim), 1, 0) if name in filters else ()
        states[name] = TrainingState(name, values.transpose(axes) if axes else values, axes)
        inputs[name] = TensorType.of(states[name].initial)
        if axes:
            view = views[name] = model.names.fresh(f"{name} (as in the source)")
            operations.append(Operation(view, "Transpose", [name], [view], {"perm": np.argsort(axes).tolist()}))
            model.folded[view] = [origins[name]]
    operations = [
        op if op.name in views.values() else replace(op, inputs=[views.get(n, n) for n in op.inputs])
        for op in operations
    ]
    outputs = {tensor.name: None for tensor in model.graph.outputs[:1]}
    graph = assemble(model.opset, inputs, outputs, constants, operations)
    result = Model(
        graph,
        model.source_layers,
        model.folded,
        decisions=model.decisions,
        domains=model.domains,
        training_states=states,
    )
    infer_types(result)
    return result
