"""Drops layers that do nothing, that nothing reads or that repeat another, and merges view chains."""

from collections.abc import Hashable
from weakref import WeakKeyDictionary

import onnx_graphsurgeon as gs

from netconv.model.graph import Model, constant_value, detach, optional_input, producer, redirect_readers
from netconv.model.operation import fingerprint
from netconv.model.ops.record import Kind
from netconv.model.ops.table import record_of
from netconv.model.types import SMALL_TENSOR, static_shape
from netconv.passes.base import Match, Pass, Refusal, Rewrite, Stage

_RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
_FIRST_TO_DO: WeakKeyDictionary[Model, dict[Hashable, gs.Node]] = WeakKeyDictionary()


def _match(model: Model, node: gs.Node) -> Match:
    if not any(_is_used(model, tensor) for tensor in node.outputs):
        return Rewrite([node], lambda: detach(node), reason="nothing reads it")
    if _does_nothing(model, node):
        return _bypass(model, node)
    return _duplicate(model, node) or _softmax_wrapper(node) or _reshape_chain(node) or _transpose_chain(node)


def _is_used(model: Model, tensor: gs.Tensor) -> bool:
    return bool(tensor.outputs) or model.is_output(tensor)


def _same_static_shape(first: gs.Tensor, second: gs.Tensor) -> bool:
    shape = static_shape(first.shape)
    return shape is not None and shape == static_shape(second.shape)


def _does_nothing(model: Model, node: gs.Node) -> bool:
    if node.op == "Dropout":
        mask_is_used = any(_is_used(model, tensor) for tensor in node.outputs[1:])
        training = optional_input(node, 2)
        return not mask_is_used and (training is None or _is_zero(training))
    if node.op in ("Cast", "CastLike"):
        return node.inputs[0].dtype is not None and bool(node.inputs[0].dtype == node.outputs[0].dtype)
    if node.op in (*_RESHAPES, "Expand", "Tile"):
        return _same_static_shape(node.inputs[0], node.outputs[0])
    if node.op == "Transpose":
        return "perm" in node.attrs and node.attrs["perm"] == sorted(node.attrs["perm"])
    if node.op == "Pad":
        return _is_zero(node.inputs[1])
    return bool(node.op == "Identity")


def _is_zero(tensor: gs.Tensor) -> bool:
    value = constant_value(tensor)
    return value is not None and not value.any()


def _bypass(model: Model, node: gs.Node) -> Match:
    source, result = node.inputs[0], node.outputs[0]
    if not model.is_output(result):
        old, new = result, source
    elif source.inputs and not model.is_output(source):
        old, new = source, result  # an output keeps its name, so the producer takes it over
    else:
        return Refusal([node], f"it gives the output {result.name!r} its name")

    def apply() -> None:
        detach(node)
        redirect_readers(old, new)
        if writer := producer(old):
            writer.outputs[writer.outputs.index(old)] = new

    return Rewrite([node], apply, reason="it does nothing")


def _duplicate(model: Model, node: gs.Node) -> Match:
    if all(isinstance(t, gs.Constant) for t in node.inputs if t.name) or record_of(node.op).kind == Kind.RANDOM:
        return None
    # Comparing with every other reader of an input would be quadratic. An entry may have changed since it was made.
    seen, work = _FIRST_TO_DO.setdefault(model, {}), _work(node)
    twin = seen.get(work, node)
    if twin is node or not twin.outputs or _work(twin) != work or model.position(twin) > model.position(node):
        seen[work] = node
        return None
    if any(map(model.is_output, node.outputs)):
        return None

    def apply() -> None:
        for ours, theirs in zip(node.outputs, twin.outputs, strict=True):
            redirect_readers(ours, theirs)
        detach(node)

    return Rewrite([node, twin], apply, reason=f"{node.name!r} repeats {twin.name!r}")


def _work(node: gs.Node) -> Hashable:
    """Equal for nodes that compute the same."""

    def operand(tensor: gs.Tensor) -> Hashable:
        value = constant_value(tensor)
        return fingerprint(value) if value is not None and value.size <= SMALL_TENSOR else tensor.name

    attrs = fingerprint(node.attrs)
    return node.op, tuple(bool(tensor.name) for tensor in node.outputs), tuple(map(operand, node.inputs)), attrs


def _merge_into(node: gs.Node, before: gs.Node) -> None:
    node.inputs[0] = before.inputs[0]
    detach(before)


def _reshape_chain(node: gs.Node) -> Match:
    before = producer(node.inputs[0]) if node.op == "Reshape" else None
    if before is None or before.op not in _RESHAPES:
        return None
    target = constant_value(node.inputs[1])
    if target is None or not (target.all() or node.attrs.get("allowzero")):  # a 0 copies a size from its input
        return None
    return Rewrite([before, node], lambda: _merge_into(node, before), before.outputs, "two reshapes make one")


def _transpose_chain(node: gs.Node) -> Match:
    before = producer(node.inputs[0]) if node.op == "Transpose" else None
    if before is None or before.op != "Transpose" or "perm" not in node.attrs or "perm" not in before.attrs:
        return None

    def apply() -> None:
        node.attrs["perm"] = [before.attrs["perm"][axis] for axis in node.attrs["perm"]]
        _merge_into(node, before)

    return Rewrite([before, node], apply, before.outputs, "two transposes make one")


def _softmax_wrapper(node: gs.Node) -> Match:
    """Lifting wraps an old Softmax in Flatten and Reshape, which the last axis does not need."""
    softmax = producer(node.inputs[0]) if node.op == "Reshape" else None
    if softmax is None or softmax.op not in ("Softmax", "LogSoftmax") or softmax.attrs.get("axis", -1) not in (1, -1):
        return None
    flatten = producer(softmax.inputs[0])
    if flatten is None or flatten.op != "Flatten":
        return None
    source, result, shape = flatten.inputs[0], node.outputs[0], producer(node.inputs[1])
    last_axes = (-1,) if source.shape is None else (-1, len(source.shape) - 1)
    restores = shape is not None and shape.op == "Shape" and not shape.attrs and shape.inputs[0] is source
    if flatten.attrs.get("axis", 1) not in last_axes or not (restores or _same_static_shape(source, result)):
        return None

    def apply() -> None:
        _merge_into(softmax, flatten)
        detach(node)
        softmax.outputs[0], softmax.attrs["axis"] = result, -1

    vanishing = flatten.outputs + softmax.outputs
    return Rewrite([flatten, softmax, node], apply, vanishing, "softmax on the last axis needs no reshaping")


SIMPLIFY = Pass(
    "simplify", "Drops identities, dropout, dead and duplicate layers; merges view chains.", Stage.CLEAN, _match
)
