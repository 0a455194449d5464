"""Recognizes the layers whose result is one of their inputs."""

from netconv.ir.graph import Model, constant_value, optional_input
from netconv.ir.inference import known_of
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.ops.record import Kind
from netconv.ir.ops.shapes import product
from netconv.ir.ops.table import OPERATORS

RESHAPES = ("Flatten", "Reshape", "Squeeze", "Unsqueeze")
# The operand that changes nothing, and the positions where it may stand.
_NEUTRAL = {"Add": (0, (1, 0)), "Div": (1, (1,)), "Mul": (1, (1, 0)), "Sub": (0, (1,))}
_SEE_THE_SIGN_OF_ZERO = ("BitCast", "Div", "Pow", "Reciprocal")
_LOSE_THE_SIGN_OF_ZERO = (Kind.LINEAR, Kind.NORMALIZATION, Kind.SHAPE_READER)
_FARTHEST_SEARCH = 32


def passed_through(model: Model, node: Node) -> Tensor | None:
    """Returns the input that the node's first output equals, if the node gives nothing else that is read."""
    if node.op in _NEUTRAL:
        return _other_than_neutral(model, node)
    return node.inputs[0] if node.inputs and _does_nothing(model, node) else None


def same_shape(model: Model, first: Tensor, second: Tensor) -> bool:
    shape = known_of(model, first).type.shape
    return shape is not None and shape == known_of(model, second).type.shape


def always_fits(model: Model, reshape: Node) -> bool:
    """Tells whether one of `RESHAPES` takes its input at every size.

    Otherwise it is a check that a rewrite must keep.
    """
    before, after = (known_of(model, tensor).type.shape for tensor in (reshape.inputs[0], reshape.outputs[0]))
    if before is None or after is None:
        return reshape.op in ("Flatten", "Unsqueeze")
    return reshape.op in ("Flatten", "Unsqueeze") or (product(before) is not None and product(before) == product(after))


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
        case "Resize":
            scales = constant_value(optional_input(node, 2))
            is_plain = node.attrs.get("coordinate_transformation_mode") == "asymmetric"
            return is_plain and scales is not None and set(scales.flat) == {1}
        case "Pad":
            return is_off(node.inputs[1])
        case "Max" | "Min":
            return all(tensor is x for tensor in node.inputs)
        case "Concat" | "Sum":
            return len(node.inputs) == 1
        case "Split":
            return len(node.outputs) == 1 and (optional_input(node, 1) is None or same_shape(model, x, result))
        case "Expand":
            return same_shape(model, x, result) and _asks_for_no_other_size(model, node)
    return node.op == "Identity" or (node.op in (*RESHAPES, "Tile") and same_shape(model, x, result))


def _asks_for_no_other_size(model: Model, expand: Node) -> bool:
    """Tells whether an Expand's target is known to fit. Any other Expand may fail, so it must stay."""
    x, target = (known_of(model, tensor) for tensor in expand.inputs)
    sizes = target.sizes if target.value is None else target.value
    if sizes is None:
        return False
    return all(size in (1, own) for size, own in zip(sizes.tolist()[::-1], (x.type.shape or ())[::-1], strict=False))


def _other_than_neutral(model: Model, node: Node) -> Tensor | None:
    neutral, positions = _NEUTRAL[node.op]
    for position in positions:
        operand, other = constant_value(node.inputs[position]), node.inputs[1 - position]
        if operand is None or not operand.size or operand.flat[0] != neutral or (operand != neutral).any():
            continue
        # Adding 0 turns -0 into +0.
        changes_sign = not neutral and operand.dtype.kind not in "iu" and _may_tell_zeros_apart(model, node.outputs[0])
        if (not operand.ndim or same_shape(model, other, node.outputs[0])) and not changes_sign:
            return other
    return None


def _may_tell_zeros_apart(model: Model, tensor: Tensor) -> bool:
    """Tells whether a zero's sign may reach a layer such as 1 / x, or leave a subgraph.

    A sum or an offset resets it.
    """
    pending = [tensor]
    for _ in range(_FARTHEST_SEARCH):
        if not pending:
            return False
        tensor = pending.pop()
        if model.captured and model.is_output(tensor):
            return True
        for reader in tensor.outputs:
            if reader.op in (*_SEE_THE_SIGN_OF_ZERO, "If", "Loop", "Scan") or reader.op not in OPERATORS:
                return True
            constants = [operand.values for operand in reader.inputs if isinstance(operand, Constant)]
            is_offset = reader.op in ("Add", "Sub") and any(values.all() for values in constants)
            if not is_offset and OPERATORS[reader.op].kind not in _LOSE_THE_SIGN_OF_ZERO:
                pending += reader.outputs
    return True
