"""Drops layers that do nothing, that nothing reads or that repeat another, and merges view chains."""

from collections.abc import Hashable

import numpy as np

from netconv.model.graph import Model, constant_value, optional_input, producer
from netconv.model.inference import known_of
from netconv.model.node import Constant, Node, Tensor
from netconv.model.operation import fingerprint
from netconv.model.ops.record import Kind
from netconv.model.ops.table import record_of
from netconv.model.patch import Patch
from netconv.model.schemas import schema_of
from netconv.model.types import SMALL_TENSOR
from netconv.passes.base import Match, Pass, Refusal, Stage

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# Where their result has their input's shape, it is that input.
_IDLE_AT_SAME_SHAPE = (*_RESHAPES, "Expand", "Tile")


def _match(model: Model, node: Node) -> Match:
    # An operator with no output at all can only be there for what it does besides.
    if not any(map(model.readers, node.outputs)) and any(tensor.name for tensor in node.outputs):
        return Patch([node], "nothing reads it")
    if _does_nothing(model, node):
        return _bypass(model, node)
    merge = _CHAINS.get(node.op)
    before = producer(node.inputs[0]) if merge else None
    return _duplicate(model, node) or (merge(model, before, node) if merge and before else None)


def _same_shape(model: Model, first: Tensor, second: Tensor) -> bool:
    shape = known_of(model, first).type.shape
    return shape is not None and shape == known_of(model, second).type.shape


def _does_nothing(model: Model, node: Node) -> bool:
    if node.op == "Dropout":
        return not any(map(model.readers, node.outputs[1:])) and _is_off(optional_input(node, 2))
    if node.op in ("Cast", "CastLike"):
        return node.inputs[0].dtype is not None and node.inputs[0].dtype == node.outputs[0].dtype
    if node.op in _IDLE_AT_SAME_SHAPE:
        return _same_shape(model, node.inputs[0], node.outputs[0])
    if node.op == "Slice":
        steps = constant_value(optional_input(node, 4))
        is_forward = optional_input(node, 4) is None or (steps is not None and (steps > 0).all())
        return bool(is_forward) and _same_shape(model, node.inputs[0], node.outputs[0])
    if node.op == "Transpose":
        return "perm" in node.attrs and node.attrs["perm"] == sorted(node.attrs["perm"])
    if node.op == "Pad":
        return _is_off(node.inputs[1])
    return node.op == "Identity" or (node.op in ("Concat", "Split") and len(node.outputs) == 1 == len(_parts(node)))


def _parts(node: Node) -> list[Tensor]:
    return node.inputs if node.op == "Concat" else node.inputs[:1]


def _is_off(tensor: Tensor | None) -> bool:
    return tensor is None or (isinstance(tensor, Constant) and not tensor.values.any())


def _bypass(model: Model, node: Node) -> Match:
    source, result = node.inputs[0], node.outputs[0]
    if model.is_output(result) and (not source.inputs or model.is_output(source)):
        return Refusal([node], f"it gives the output {result.name!r} its name")
    return Patch([node], "it does nothing").replace(result, source)


def _duplicate(model: Model, node: Node) -> Match:
    if all(isinstance(tensor, Constant) for tensor in node.inputs if tensor.name) or _may_vary(model, node):
        return None
    # Comparing with every other reader of an input would be quadratic. An entry may have changed since it was made.
    work = _work(model, node)
    twin = model.first_to_do.get(work, node)
    if twin is node or not twin.outputs or _work(model, twin) != work or model.position(twin) >= model.position(node):
        model.first_to_do[work] = node
        return None
    if any(map(model.is_output, node.outputs)):
        return None
    patch = Patch([node, twin], f"{node.name!r} repeats {twin.name!r}", keeps=[twin])
    for ours, theirs in zip(node.outputs, twin.outputs, strict=True):
        if ours.name:
            patch.replace(ours, theirs)
    return patch


def _may_vary(model: Model, node: Node) -> bool:
    """For all that netconv knows, an operator of another domain is random."""
    if node.op == "Dropout":
        return not _is_off(optional_input(node, 2))
    return record_of(node.op).kind == Kind.RANDOM or schema_of(node.op, model.opset) is None


def _work(model: Model, node: Node) -> Hashable:
    """Equal for nodes that compute the same."""
    sizes = known_of(model, node.outputs[0]).sizes
    if sizes is not None and None not in sizes.flat:
        return node.outputs[0].dtype, fingerprint(sizes)

    def operand(tensor: Tensor) -> Hashable:
        return (
            fingerprint(tensor.values)
            if isinstance(tensor, Constant) and tensor.values.size <= SMALL_TENSOR
            else tensor.name
        )

    outputs = tuple(bool(tensor.name) for tensor in node.outputs)
    return node.op, outputs, tuple(map(operand, node.inputs)), fingerprint(node.attrs)


def _reshape_chain(model: Model, before: Node, node: Node) -> Match:
    if before.op in ("LogSoftmax", "Softmax"):
        return _softmax_wrapper(model, before, node)
    target = constant_value(node.inputs[1])
    if before.op not in _RESHAPES or target is None or not (target.all() or node.attrs.get("allowzero")):
        return None  # a 0 copies a size from its input
    patch = Patch([before, node], "two reshapes make one")
    return patch.replace(node.outputs[0], patch.add("Reshape", [before.inputs[0], node.inputs[1]], node.attrs))


def _transpose_chain(model: Model, before: Node, node: Node) -> Match:
    if before.op != "Transpose" or "perm" not in node.attrs or "perm" not in before.attrs:
        return None
    patch, order = Patch([before, node], "two transposes make one"), np.take(before.attrs["perm"], node.attrs["perm"])
    return patch.replace(node.outputs[0], patch.add("Transpose", before.inputs, {"perm": order.tolist()}))


def _softmax_wrapper(model: Model, softmax: Node, node: Node) -> Match:
    """Lifting wraps an old Softmax in Flatten and Reshape, which the last axis does not need."""
    flatten = producer(softmax.inputs[0])
    if flatten is None or flatten.op != "Flatten" or softmax.attrs.get("axis", -1) not in (1, -1):
        return None
    source, result, shape = flatten.inputs[0], node.outputs[0], producer(node.inputs[1])
    last_axes = (-1,) if source.shape is None else (-1, len(source.shape) - 1)
    restores = shape is not None and shape.op == "Shape" and not shape.attrs and shape.inputs[0] is source
    if flatten.attrs.get("axis", 1) not in last_axes or not (restores or _same_shape(model, source, result)):
        return None
    patch = Patch([flatten, softmax, node], "softmax on the last axis needs no reshaping")
    return patch.replace(result, patch.add(softmax.op, [source], {"axis": -1}, name=softmax.name))


_CHAINS = {"Reshape": _reshape_chain, "Transpose": _transpose_chain}

SIMPLIFY = Pass(
    "simplify", "Drops identities, dropout, dead and duplicate layers; merges view chains.", Stage.CLEAN, _match
)
