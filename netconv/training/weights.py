"""Decides which of a source's constants are trained, and turns those into states."""

import json
import logging
import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from netconv.formats.onnx.training_mode import FIXED_WEIGHTS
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
_TRACED = re.compile(  # the dynamo exporter names one after the operator that gave it
    r"(_to_copy|add|arange|cat|clone|cos|div|exp|expand|mul|permute|select|sin|slice|squeeze|stack|sub|t|transpose"
    r"|unsqueeze|view|where)(_\d+)?"
)
_KEEP_THEM = "To avoid that, export with do_constant_folding=False, or optimize=False."
_WEIGHTED = (Kind.LINEAR, Kind.NORMALIZATION)


def untied(model: Model) -> tuple[list[Operation], dict[str, Array]]:
    """An exporter stores equal weights once, such as the scales of fresh BatchNorms. Each must learn by itself."""
    constants, operations = model.constants(), []
    for node in model.graph.nodes:
        operation, is_copy = Operation.of(node), node.op == "Identity" and len(node.inputs[0].outputs) > 1
        values = constants.get(operation.inputs[0]) if is_copy else None
        if values is not None and values.ndim and operation.inputs[0] in _initializers(model, operation):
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
    kept = _read_by(frozen, operations, constants) | _fixed_by_source(model)
    floats = [
        (reader, n) for reader, n in readers if constants[n].dtype == FLOAT32 and constants[n].ndim and n not in kept
    ]
    is_from_dynamo = any(operation.name.startswith("node_") for operation in operations)
    computed = {n for _, n in floats if _COMPUTED.fullmatch(n) or (is_from_dynamo and _TRACED.fullmatch(n))}
    trained = {name: constants[name] for reader, name in floats if name not in computed or _has_weights(reader)}
    if unsure := sorted(repr(n) for n in computed if constants[n].size > 1 and not _FOLDED.fullmatch(n)):
        log.warning(
            f"The exporter has computed {abridged(unsure, 3)}. If that was from parameters, they lose their ties, or "
            f"are not trained at all. {_KEEP_THEM}"
        )
    if folded := [repr(operation.name) for operation, name in readers if _FOLDED.fullmatch(name)]:
        log.warning(
            f"The exporter has folded BatchNorm into {abridged(dict.fromkeys(folded), 3)}, so this trains another "
            f"network than the module does. {_KEEP_THEM}"
        )
    uses = Counter(name for _, name in readers if name in trained)
    shared = (name for name, count in uses.items() if count > 1 and all(trained[name].strides))  # else it is a stand-in
    if merged := [repr(name) for name in shared if is_from_dynamo or not np.ptp(trained[name])]:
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


def _fixed_by_source(model: Model) -> set[str]:
    """With the names that an Identity gives them."""
    fixed = set(json.loads(model.metadata.get(FIXED_WEIGHTS, "[]")))
    return fixed | {
        node.outputs[0].name for node in model.graph.nodes if node.op == "Identity" and node.inputs[0].name in fixed
    }


def _has_weights(reader: Operation) -> bool:
    return record_of(reader.op).kind in _WEIGHTED or reader.op in ("BatchNormalization", "PRelu")
