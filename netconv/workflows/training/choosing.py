"""Decides which of a source's constants are trained, and says where the file leaves that in doubt."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from netconv.base.errors import abridged
from netconv.formats.training_metadata import FIXED_WEIGHTS, PARAMETERS, TRAINED_WEIGHTS, recorded
from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import VIEWS, record_of
from netconv.ir.types import FLOAT32, Array
from netconv.workflows.training.backward import carriers

log = logging.getLogger(__name__)

# What exporters call a constant that they computed, as opposed to a parameter, and the weights of a folded Conv.
_COMPUTED = re.compile(r"(val_|onnx::\w+_)?\d+|/.*")
_FOLDED = re.compile(r"onnx::Conv_\d+|.*\.weight_bias")
_TRACED = re.compile(  # the dynamo exporter names one after the operator that gave it
    r"(_to_copy|add|arange|cat|clone|cos|div|exp|expand|mul|permute|select|sin|slice|squeeze|stack|sub|t|transpose"
    r"|unsqueeze|view|where)(_\d+)?"
)
_PARAMETER = re.compile(r"(.*[._])?(weight|bias)(_\w+)?|.*\.running_(mean|var)")
_KEEP_THEM = "To avoid that, export with do_constant_folding=False, or optimize=False."
_MOST_COLORS = 4

Readers = Sequence[tuple[Operation, str]]  # each with the name of a constant that it reads


def trained_constants(
    model: Model,
    operations: Sequence[Operation],
    constants: Mapping[str, Array],
    frozen: Collection[str],
    unfrozen: Collection[str],
) -> dict[str, str]:
    """The constants to train, each with a layer that reads it.

    `frozen` and `unfrozen` are layers, and one that is in both stays frozen.
    """
    stored = _stored(model, operations, constants)
    readers = [(operation, name) for operation in operations for name in carriers(operation) if name in stored]
    kept, wanted = (_read_by(layers, operations, constants) for layers in (frozen, unfrozen))
    kept |= _fixed_by_source(model) - wanted
    if TRAINED_WEIGHTS in model.metadata:  # then nothing is left to guess
        wanted = wanted.intersection(recorded(model.metadata, FIXED_WEIGHTS))
        wanted = wanted.union(recorded(model.metadata, TRAINED_WEIGHTS)) - kept
        return {name: reader.name for reader, name in readers if name in wanted and constants[name].dtype == FLOAT32}
    floats = [(op, n) for op, n in readers if constants[n].dtype == FLOAT32 and constants[n].ndim and n not in kept]
    parameters = set(recorded(model.metadata, PARAMETERS))
    wanted |= parameters
    is_from_dynamo = any(operation.name.startswith("node_") for operation in operations)
    computed = {n for _, n in floats if _COMPUTED.fullmatch(n) or (is_from_dynamo and _TRACED.fullmatch(n))} - wanted
    neutral = {name for reader, name in floats if name in computed and _is_neutral(reader, name, constants[name])}
    chosen = [(op, n) for op, n in floats if n not in computed or (_has_weights(op) and n not in neutral)]
    if normalizing := _normalizing(model, operations, constants, chosen) - wanted:
        log.warning(
            f"Since they only normalize the input, {abridged(map(repr, sorted(normalizing)), 3)} are not trained. "
            "--unfreeze with these names trains them."
        )
        chosen = [(reader, name) for reader, name in chosen if name not in normalizing]
    trained = {name: reader.name for reader, name in chosen}
    if not parameters:
        _name_possible_buffers(chosen, wanted, _read_by_weighted(operations, constants))
    _name_what_was_folded(readers, {name for name in computed - neutral if constants[name].size > 1})
    _name_what_was_merged([name for _, name in readers if name in trained], constants, is_from_dynamo)
    return trained


def _stored(model: Model, operations: Sequence[Operation], constants: Collection[str]) -> set[str]:
    """The initializers and what folding has made of them, as opposed to the values of Constant layers."""
    layers = model.source_layers.values()
    names = {name for layer in layers for name in layer.tensors}
    names |= {name for op in operations if op.name in model.folded and _has_weights(op) for name in op.inputs}
    return names.intersection(constants) - {
        n for layer in layers if layer.type == "Constant" for n in layer.tensors[:1]
    }


def _read_by(layers: Collection[str], operations: Sequence[Operation], constants: Collection[str]) -> set[str]:
    """The constants that these layers read, also through such steps as a Transpose."""
    behind = {name: {name} for name in constants}
    for operation in operations:
        if all(name in behind for name in operation.inputs if name):
            sources = {source for name in operation.inputs for source in behind.get(name, ())}
            behind |= dict.fromkeys(filter(None, operation.outputs), sources)
    read = (name for operation in operations if operation.name in layers for name in operation.inputs)
    return {source for name in read for source in behind.get(name, ())}


def _read_by_weighted(operations: Sequence[Operation], constants: Collection[str]) -> set[str]:
    return _read_by({operation.name for operation in operations if _has_weights(operation)}, operations, constants)


def _fixed_by_source(model: Model) -> set[str]:
    """The constants that the source records as fixed, and the names that an Identity gives them."""
    fixed = set(recorded(model.metadata, FIXED_WEIGHTS))
    return fixed | {
        node.outputs[0].name for node in model.graph.nodes if node.op == "Identity" and node.inputs[0].name in fixed
    }


def _is_normalization(operation: Operation) -> bool:
    return record_of(operation.op).kind == Kind.NORMALIZATION or operation.op == "BatchNormalization"


def _has_weights(reader: Operation) -> bool:
    return record_of(reader.op).kind == Kind.LINEAR or _is_normalization(reader) or reader.op == "PRelu"


def _is_neutral(reader: Operation, name: str, values: Array) -> bool:
    """Whether these are the ones or zeros that an exporter gives a normalization without parameters."""
    neutral = dict(zip(reader.inputs[1:], (1, 0), strict=False)) if _is_normalization(reader) else {}
    return name in neutral and not _is_stand_in(values) and bool((values == neutral[name]).all())


def _is_stand_in(values: Array) -> bool:
    """Whether this is the placeholder that a Trainer keeps for a weight that lies on the device."""
    return not all(values.strides)


def _normalizing(
    model: Model, operations: Sequence[Operation], constants: Mapping[str, Array], chosen: Readers
) -> set[str]:
    """The constants that only shift or scale an input on its way to the first layer with weights."""
    raw = {tensor.name for tensor in model.graph.inputs}
    shifted: set[str] = set()
    found: set[str] = set()
    behind = {name: name for name in constants}  # also through views
    for operation in operations:
        op, inputs, result = operation.op, operation.inputs, operation.outputs[0]
        if op in VIEWS or op in ("Cast", "CastLike", "Resize"):
            for names in (raw, shifted):
                if inputs[0] in names:
                    names.add(result)
            if inputs[0] in behind:
                behind[result] = behind[inputs[0]]
        elif op in ("Add", "Div", "Mul", "Sub") and len(data := [name for name in inputs if name not in behind]) == 1:
            if data[0] not in raw or not (shape := model.known[data[0]].type.shape):
                continue
            constant = next(behind[name] for name in inputs if name in behind)
            size = constants[constant].size
            is_by_color = len(shape) > 3 and size <= _MOST_COLORS
            is_standardizing = op in ("Div", "Sub") or (op == "Mul" and data[0] in shifted)
            keeps_rank = len(model.known[result].type.shape or ()) == len(shape)
            if keeps_rank and (size == 1 or is_by_color or is_standardizing) and not _grows(model, shape, result):
                found.add(constant)
                raw.add(result)
                if op == "Sub":
                    shifted.add(result)
    uses = Counter(name for _, name in chosen)
    if found >= uses.keys():  # the model has no other weights
        return set()
    return {name for name in found if uses[name] == 1 and not _PARAMETER.fullmatch(name)}


def _grows(model: Model, shape: Sequence[object], result: str) -> bool:
    return any(old == 1 != new for old, new in zip(shape, model.known[result].type.shape or (), strict=True))


def _name_possible_buffers(chosen: Readers, wanted: Collection[str], weights: Collection[str]) -> None:
    unsure = (name for _, name in chosen if name not in wanted and name not in weights)
    if names := [repr(name) for name in dict.fromkeys(unsure) if not _PARAMETER.fullmatch(name)]:
        log.warning(
            f"The file does not tell parameters from buffers, so all of {abridged(names, 6)} are trained. "
            "--freeze with a tensor's name keeps it as it is."
        )


def _name_what_was_folded(readers: Readers, computed: Collection[str]) -> None:
    if unsure := sorted(repr(name) for name in computed if not _FOLDED.fullmatch(name)):
        log.warning(
            f"The exporter has computed {abridged(unsure, 3)}. If that was from parameters, they lose their ties, or "
            f"are not trained at all. {_KEEP_THEM}"
        )
    if folded := [repr(operation.name) for operation, name in readers if _FOLDED.fullmatch(name)]:
        log.warning(
            f"The exporter has folded BatchNorm into {abridged(dict.fromkeys(folded), 3)}, so this trains a different "
            f"network from the module's. {_KEEP_THEM}"
        )


def _name_what_was_merged(uses: Sequence[str], constants: Mapping[str, Array], is_from_dynamo: bool) -> None:
    shared = (name for name, count in Counter(uses).items() if count > 1 and not _is_stand_in(constants[name]))
    if merged := [repr(name) for name in shared if is_from_dynamo or not np.ptp(constants[name])]:
        log.warning(
            f"Several layers share {abridged(merged, 3)}, and so train the same values. If the exporter merged them "
            "because they were equal, export with optimize=False."
        )
