"""Tells the layers whose result is one of their inputs."""

from netconv.model.graph import Model, constant_value, optional_input
from netconv.model.inference import known_of
from netconv.model.node import Constant, Node, Tensor
from netconv.model.ops.table import ELEMENTWISE, OPERATORS, VIEWS

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# The operand that changes nothing, and the positions where it may stand.
_NEUTRAL = {"Add": (0, (1, 0)), "Div": (1, (1,)), "Mul": (1, (1, 0)), "Sub": (0, (1,))}
_SEE_THE_SIGN_OF_ZERO = ("BitCast", "Div", "Pow", "Reciprocal")
_FARTHEST_SEARCH = 32


def passed_through(model: Model, node: Node) -> Tensor | None:
    """The input that the node's first output equals, if it gives nothing else that is read."""
    if node.op in _NEUTRAL:
        return _other_than_neutral(model, node)
    return node.inputs[0] if node.inputs and _does_nothing(model, node) else None


def same_shape(model: Model, first: Tensor, second: Tensor) -> bool:
    shape = known_of(model, first).type.shape
    return shape is not None and shape == known_of(model, second).type.shape


def is_off(tensor: Tensor | None) -> bool:
    return tensor is None or (isinstance(tensor, Constant) and not tensor.values.any())


def _does_nothing(model: Model, node: Node) -> bool:
    x, result = node.inputs[0], node.outputs[0]
    match node.op:
        case "Dropout":
            return not any(map(model.readers, node.outputs[1:])) and is_off(optional_input(node, 2))
        case "Cast" | "CastLike":
            return x.dtype is not None and x.dtype == result.dtype
        case "Slice":
            steps = optional_input(node, 4)
            is_forward = steps is None or (isinstance(steps, Constant) and (steps.values > 0).all())
            return bool(is_forward) and same_shape(model, x, result)
        case "Transpose":
            return "perm" in node.attrs and node.attrs["perm"] == sorted(node.attrs["perm"])
        case "Pad":
            return is_off(node.inputs[1])
        case "Max" | "Min":
            return all(tensor is x for tensor in node.inputs)
        case "Concat" | "Sum":
            return len(node.inputs) == 1
        case "Split":
            return len(node.outputs) == 1
    return node.op == "Identity" or (node.op in (*RESHAPES, "Expand", "Tile") and same_shape(model, x, result))


def _other_than_neutral(model: Model, node: Node) -> Tensor | None:
    neutral, positions = _NEUTRAL[node.op]
    for position in positions:
        operand, other = constant_value(node.inputs[position]), node.inputs[1 - position]
        if operand is None or not operand.size or operand.flat[0] != neutral or (operand != neutral).any():
            continue
        # Adding 0 turns -0 into +0.
        changes_sign = not neutral and operand.dtype.kind not in "iu" and _may_tell_zeros_apart(node.outputs[0])
        if (not operand.ndim or same_shape(model, other, node.outputs[0])) and not changes_sign:
            return other
    return None


def _may_tell_zeros_apart(tensor: Tensor) -> bool:
    """Whether a zero may reach a layer such as 1 / x. Sums and offsets give it a sign of their own."""
    readers = list(tensor.outputs)
    for _ in range(_FARTHEST_SEARCH):
        if not readers:
            return False
        reader = readers.pop()
        if reader.op in _SEE_THE_SIGN_OF_ZERO or reader.op not in OPERATORS or reader.op in ("If", "Loop", "Scan"):
            return True
        is_offset = reader.op in ("Add", "Sub") and any(
            isinstance(t, Constant) and t.values.all() for t in reader.inputs
        )
        if reader.op in (*ELEMENTWISE, *VIEWS, "Concat", "Gather") and not is_offset:
            readers += (later for output in reader.outputs for later in output.outputs)
    return True
