"""Decides which of a source's constants are trained, and turns those into states."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from netconv.model.assembly import assemble
from netconv.model.errors import abridged
from netconv.model.graph import Model
from netconv.model.inference import infer_types
from netconv.model.operation import Operation
from netconv.model.ops.record import Kind
from netconv.model.ops.table import record_of
from netconv.model.records import OwnState
from netconv.model.types import FLOAT32, Array, TensorType
from netconv.training.backward import carriers

log = logging.getLogger(__name__)

# What exporters call a constant that they computed, as opposed to a parameter, and the weights of a folded Conv.
_COMPUTED = re.compile(r"(val_|onnx::\w+_)?\d+|/.*")
_FOLDED = re.compile(r"onnx::Conv_\d+|.*\.weight_bias")
_WEIGHTED = (Kind.LINEAR, Kind.NORMALIZATION)


def untied(model: Model) -> tuple[list[Operation], dict[str, Array]]:
    """An exporter stores equal vectors once, such as the scales of fresh BatchNorms. Each must learn by itself."""
    constants, operations = model.constants(), []
    for operation in map(Operation.of, model.graph.nodes):
        values = constants.get(operation.inputs[0]) if operation.op == "Identity" else None
        if values is not None and values.ndim == 1 and operation.inputs[0] in _initializers(model, operation):
            constants[operation.outputs[0]] = values
        else:
            operations.append(operation)
    return operations, constants


def _initializers(model: Model, operation: Operation) -> Collection[str]:
    return model.source_layers[operation.name].tensors


def with_weights_as_states(model: Model, frozen: Collection[str]) -> Model:
    """A convolution's weights lie as [taps..., input, output], in which order their gradient is computed."""
    operations, constants = untied(model)
    stored = {name for layer in model.source_layers.values() for name in layer.tensors if name in constants}
    stored -= {layer.tensors[0] for layer in model.source_layers.values() if layer.type == "Constant" and layer.tensors}
    readers = [(operation, name) for operation in operations for name in carriers(operation) if name in stored]
    kept = _read_by(frozen, operations, constants)
    trained = {n: constants[n] for reader, n in readers if n not in kept and _is_weight(reader, n, constants[n])}
    if folded := [repr(operation.name) for operation, name in readers if _FOLDED.fullmatch(name)]:
        log.warning(
            f"The exporter has folded BatchNorm into {abridged(dict.fromkeys(folded), 3)}, so this trains another "
            "network than the module does. To keep it, export with do_constant_folding=False, or optimize=False."
        )
    uses = Counter(name for _, name in readers if name in trained)
    if merged := [repr(name) for name, count in uses.items() if count > 1 and not np.ptp(trained[name])]:
        log.warning(
            f"Several layers share {abridged(merged, 3)}, and so train the same values. If the exporter merged them "
            "because they were equal, export with optimize=False."
        )
    filters = {op.inputs[1] for op in operations if op.op in ("Conv", "ConvTranspose")}
    inputs, states = {tensor.name: TensorType.of(tensor) for tensor in model.graph.inputs}, {}
    turned, origins = {}, {name: operation.name for operation, name in readers}
    for name, values in trained.items():
        axes = (*range(2, values.ndim), 1, 0) if name in filters else ()
        states[name] = OwnState(name, constants.pop(name).transpose(axes) if axes else constants.pop(name), axes)
        inputs[name] = TensorType.of(states[name].initial)
        if axes:
            view = turned[name] = model.names.fresh(f"{name} (as in the source)")
            operations.append(Operation(view, "Transpose", [name], [view], {"perm": np.argsort(axes).tolist()}))
            model.folded[view] = [origins[name]]
    operations = [
        op if op.name in turned.values() else replace(op, inputs=[turned.get(n, n) for n in op.inputs])
        for op in operations
    ]
    outputs = {tensor.name: None for tensor in model.graph.outputs[:1]}
    graph = assemble(model.opset, inputs, outputs, constants, operations)
    result = Model(
        graph, model.source_layers, model.folded, decisions=model.decisions, domains=model.domains, states=states
    )
    infer_types(result)
    return result


def _read_by(layers: Collection[str], operations: Sequence[Operation], constants: Collection[str]) -> set[str]:
    """The constants that these layers read, also through such steps as a Transpose."""
    behind = {name: {name} for name in constants}
    for operation in operations:
        if all(name in behind for name in operation.inputs if name):
            sources = {source for name in operation.inputs for source in behind.get(name, ())}
            behind |= dict.fromkeys(filter(None, operation.outputs), sources)
    read = (name for operation in operations if operation.name in layers for name in operation.inputs)
    return {source for name in read for source in behind.get(name, ())}


def _is_weight(reader: Operation, name: str, values: Array) -> bool:
    has_weights = record_of(reader.op).kind in _WEIGHTED or reader.op in ("BatchNormalization", "PRelu")
    return values.dtype == FLOAT32 and values.ndim > 0 and (has_weights or not _COMPUTED.fullmatch(name))
