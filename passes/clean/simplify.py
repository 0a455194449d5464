"""Drops layers that do nothing, that nothing reads or that repeat another, and merges consecutive views."""

import math
from collections.abc import Hashable

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer
from netconv.ir.inference import known_of
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.operation import fingerprint
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import VIEWS, record_of
from netconv.ir.patch import Patch
from netconv.ir.schemas import schema_of
from netconv.ir.types import SMALL_TENSOR, static_shape
from netconv.passes.base import Match, Pass, PassContext, Refusal, Stage, WithContext
from netconv.passes.clean.idleness import RESHAPES, always_fits, is_off, passed_through, same_shape

_INITIAL_STATES = {"GRU": (5,), "LSTM": (5, 6), "RNN": (5,)}


def _match(context: PassContext, node: Node) -> Match:
    model = context.model
    # An operator with no output at all can only be there for a side effect.
    if not any(map(model.readers, node.outputs)) and any(tensor.name for tensor in node.outputs):
        return Patch([node], "nothing reads it")
    if source := passed_through(model, node):
        return _bypass(model, [node], source, "it does nothing")
    if node.op in _INITIAL_STATES:
        return _duplicate(context, node) or _zero_state(model, node)
    merge = _MERGES.get(node.op)
    before = producer(node.inputs[0]) if merge else None
    return _duplicate(context, node) or (merge(model, before, node) if merge and before else None)


def _bypass(model: Model, layers: list[Node], source: Tensor, reason: str) -> Match:
    result = layers[-1].outputs[0]
    if model.is_output(result) and (not source.inputs or model.is_output(source)):
        return Refusal(layers, f"it gives the output {result.name!r} its name")
    return Patch(layers, reason).replace(result, source)


def _zero_state(model: Model, node: Node) -> Match:
    """Drops an initial state of zeros, which exporters build at the batch's size although it is the default."""
    states = {p: state for p in _INITIAL_STATES[node.op] if (state := optional_input(node, p)) and state.inputs}
    zeros = [p for p, state in states.items() if _is_zero(state) and _has_the_batch(model, node, state)]
    if not zeros:
        return None
    patch = Patch([node], "an initial state of zeros is the default")
    inputs = [None if position in zeros else tensor for position, tensor in enumerate(node.inputs)]
    outputs = patch.add_with_outputs(
        node.op, inputs, node.attrs, ["" if t.name else None for t in node.outputs], name=node.name
    )
    for old, new in zip(node.outputs, outputs, strict=True):
        if old.name:
            patch.replace(old, new)
    return patch


def _has_the_batch(model: Model, node: Node, state: Tensor) -> bool:
    """Tells whether the state is for the input's batch. Any other state is an error, which must not be removed."""
    given, held = (known_of(model, tensor).type.shape or () for tensor in (node.inputs[0], state))
    axis = 0 if node.attrs.get("layout") else 1
    return len(given) == len(held) == 3 and given[axis] == held[axis]


def _is_zero(tensor: Tensor) -> bool:
    pending = [tensor]
    seen = set()
    while pending:
        writer = producer(current := pending.pop())
        if writer is None or writer.op == "ConstantOfShape":
            if not (is_off(current) if writer is None else not np.any(writer.attrs.get("value", 0))):
                return False
        elif writer.op not in (*VIEWS, "Concat"):
            return False
        elif writer not in seen:
            seen.add(writer)
            pending += writer.inputs if writer.op == "Concat" else writer.inputs[:1]
    return True


def _duplicate(context: PassContext, node: Node) -> Match:
    model = context.model
    if all(isinstance(tensor, Constant) for tensor in node.inputs if tensor.name) or _may_vary(model, node):
        return None
    # Comparing with every other reader of an input would be quadratic. An entry may have changed since it was made.
    work = _work(model, node)
    twin = context.first_to_compute.get(work, node)
    if twin is node or not twin.outputs or _work(model, twin) != work or model.position(twin) >= model.position(node):
        context.first_to_compute[work] = node
        return None
    if any(map(model.is_output, node.outputs)):
        return None
    patch = Patch([node, twin], f"{node.name!r} repeats {twin.name!r}", keeps=[twin])
    for ours, theirs in zip(node.outputs, twin.outputs, strict=True):
        if ours.name:
            patch.replace(ours, theirs)
    return patch


def _may_vary(model: Model, node: Node) -> bool:
    """Tells whether two runs may give different results. An operator of another domain is assumed to."""
    if node.op == "Dropout":
        return not is_off(optional_input(node, 2))
    return record_of(node.op).kind == Kind.RANDOM or schema_of(node.op, model.opset) is None


def _work(model: Model, node: Node) -> Hashable:
    """Returns a key that is equal for nodes that compute the same."""
    sizes = known_of(model, node.outputs[0]).sizes
    if sizes is not None and None not in sizes.flat:
        return node.outputs[0].dtype, fingerprint(sizes)

    def operand(tensor: Tensor) -> Hashable:
        return (
            fingerprint(tensor.values)
            if isinstance(tensor, Constant) and math.prod(tensor.shape) <= SMALL_TENSOR
            else tensor.name
        )

    outputs = tuple(bool(tensor.name) for tensor in node.outputs)
    return node.op, outputs, tuple(map(operand, node.inputs)), fingerprint(node.attrs)


def _merge_reshapes(model: Model, before: Node, node: Node) -> Match:
    if before.op in ("LogSoftmax", "Softmax") and node.op == "Reshape":
        return _softmax_wrapper(model, before, node)
    if before.op not in RESHAPES:
        return None
    source, result = before.inputs[0], node.outputs[0]
    patch = Patch([before, node], "two reshapes make one")
    if always_fits(model, before):
        if same_shape(model, source, result):
            return _bypass(model, [before, node], source, "the second reshape undoes the first")
        given = constant_value(node.inputs[1]) if node.op == "Reshape" else None
        if given is not None and (given.all() or node.attrs.get("allowzero")):  # a 0 copies a size from its input
            return patch.replace(result, patch.add("Reshape", [source, node.inputs[1]], node.attrs))
    elif static_shape(before.outputs[0].shape) is None:  # a fixed target makes the same check as a fixed shape
        return None
    target = [dim if isinstance(dim, int) else -1 for dim in result.shape or ()]
    if result.shape is None or 0 in target or target.count(-1) > 1 or (-1 in target and not always_fits(model, node)):
        return None
    constant = patch.constant(f"{node.name}.shape", np.array(target, np.int64))
    return patch.replace(result, patch.add("Reshape", [source, constant]))


def _merge_transposes(model: Model, before: Node, node: Node) -> Match:
    if before.op != "Transpose" or "perm" not in node.attrs or "perm" not in before.attrs:
        return None
    patch = Patch([before, node], "two transposes make one")
    order = np.take(before.attrs["perm"], node.attrs["perm"])
    return patch.replace(node.outputs[0], patch.add("Transpose", before.inputs, {"perm": order.tolist()}))


def _softmax_wrapper(model: Model, softmax: Node, node: Node) -> Match:
    """Drops the Flatten and Reshape that upgrading the opset puts around an old Softmax, if it is on the last axis."""
    flatten = producer(softmax.inputs[0])
    if flatten is None or flatten.op != "Flatten" or softmax.attrs.get("axis", -1) not in (1, -1):
        return None
    source, result = flatten.inputs[0], node.outputs[0]
    shape = producer(node.inputs[1])
    last_axes = (-1,) if source.shape is None else (-1, len(source.shape) - 1)
    restores = shape is not None and shape.op == "Shape" and not shape.attrs and shape.inputs[0] is source
    if flatten.attrs.get("axis", 1) not in last_axes or not (restores or same_shape(model, source, result)):
        return None
    patch = Patch([flatten, softmax, node], "softmax on the last axis needs no reshaping")
    return patch.replace(result, patch.add(softmax.op, [source], {"axis": -1}, name=softmax.name))


_MERGES = {**dict.fromkeys(RESHAPES, _merge_reshapes), "Transpose": _merge_transposes}

SIMPLIFY = Pass(
    "simplify",
    "Drops identities, dropout, dead and duplicate layers; merges consecutive views.",
    Stage.CLEAN,
    WithContext(_match),
)
