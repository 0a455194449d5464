"""Rounds weights to half precision, and stores them so.

The constants keep the type float32, so the layers compute and fuse as they did.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from netconv.ir.graph import Model
from netconv.ir.half import half_values, is_exact_in_half, range_refusal, store_as_half, was_float16
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.operation import Operation, subgraphs_in
from netconv.ir.ops.quantization import RESCALING
from netconv.ir.ops.table import LINEAR, VIEWS
from netconv.ir.retyping import all_readers
from netconv.ir.schemas import schema_of
from netconv.ir.types import FLOAT16, FLOAT32, SMALL_TENSOR
from netconv.passes.base import Match, Partial, Pass, Refusal, Rewrite, Stage

# A relative error in an operand of these gives no larger one in their terms. That does not hold for angles or grids.
_TAKE_WEIGHTS = LINEAR | VIEWS | {
    "Add", "Concat", "Einsum", "GRU", "Gather", "LSTM", "LayerNormalization", "Mul", "PRelu", "RNN", "Sub", "Sum",
}  # fmt: skip


def _match(model: Model, node: Node, takes: Callable[[Model, Constant], bool]) -> Match:
    """Decides on each of the node's weights by itself, so that any of its readers can keep it float32."""
    parts = {}
    for position, tensor in enumerate(node.inputs):
        if not isinstance(tensor, Constant) or tensor.dtype != FLOAT32 or half_values(tensor) is not None:
            continue
        if math.prod(tensor.shape) > SMALL_TENSOR and _decides(model, node, position) and takes(model, tensor):
            # A layer in a subgraph is no node here, but the switches need only its name.
            inner = [Node(reader.op, reader.name, {}, [], []) for reader in all_readers(tensor)]
            parts[position] = [*tensor.outputs, *inner]
    return Partial(parts, partial(_rounded, model, node, parts)) if parts else None


def _is_matrix(model: Model, weights: Constant) -> bool:
    """Tells weights from biases, whose rounding saves next to nothing, and from the scales of quantized values."""
    is_vector = math.prod(weights.shape) == max(weights.shape)
    return not is_vector and not any(_quantizes(model, reader) for reader in weights.outputs)


def _was_half(model: Model, weights: Constant) -> bool:
    if not all(was_float16(model, reader) for reader in all_readers(weights)):
        return False
    return _is_matrix(model, weights) or is_exact_in_half(weights.values)


def _decides(model: Model, node: Node, position: int) -> bool:
    """Tells whether the weights are decided at this input: the first in the innermost graph with all their readers."""
    tensor = node.inputs[position]
    if tensor.name in model.shared or model.is_output(tensor) or min(tensor.outputs, key=model.position) is not node:
        return False
    if bodies := subgraphs_in(node.attrs).values():
        captured = position - len(node.inputs)  # counted from the end
        users = sum(-captured <= len(body.captured) and bool(body.captured[captured]) for body in bodies)
        return users != 1 or len(tensor.outputs) > 1
    return all(other is not tensor for other in node.inputs[:position])


def _quantizes(model: Model, node: Node) -> bool:
    """Tells whether the layer's floats are scales. One of another domain is known by its integer weights."""
    if schema_of(node.op, model.opset) is not None:
        return node.op in RESCALING or node.op.startswith("QLinear")
    return any(isinstance(tensor, Constant) and tensor.dtype.itemsize == 1 for tensor in node.inputs)


def _users(tensor: Tensor) -> Iterator[Operation]:
    """Yields the layers that read the tensor, or a view of it."""
    pending = [tensor]
    while pending:
        yield from all_readers(current := pending.pop())
        pending += [result for reader in current.outputs if reader.op in VIEWS for result in reader.outputs]


def _refusal(model: Model, weights: Tensor) -> str | None:
    assert isinstance(weights, Constant)
    others = [user.op for user in _users(weights) if user.op not in _TAKE_WEIGHTS and schema_of(user.op, model.opset)]
    if others and not is_exact_in_half(weights.values):
        return f"{weights.name!r} is read by {others[0]}, which may magnify its rounding"
    problem = range_refusal(weights.values)
    return problem and f"the weights {weights.name!r} {problem}"


def _rounded(
    model: Model, node: Node, parts: Mapping[int, Sequence[Node]], disabled: Mapping[int, str]
) -> Rewrite | Refusal:
    kept = {position: disabled.get(position) or _refusal(model, node.inputs[position]) for position in parts}
    reasons = list(dict.fromkeys(filter(None, kept.values())))
    taken = [position for position in parts if not kept[position]]
    if not taken:
        return Refusal([layer for layers in parts.values() for layer in layers], "; ".join(reasons))

    def store() -> None:
        for weights in (node.inputs[position] for position in taken):
            assert isinstance(weights, Constant)
            store_as_half(weights, weights.values.astype(FLOAT16))

    reason = "its weights are rounded to half" + (f", except where {'; '.join(reasons)}" if reasons else "")
    return Rewrite([layer for position in taken for layer in parts[position]], store, reason=reason)


HALF_WEIGHTS = Pass(
    "half-weights",
    "Rounds weights to half precision, which halves the file. It changes results.",
    Stage.STORE,
    partial(_match, takes=_is_matrix),
    default=False,
    is_requested=lambda options: options.precision == "fp16",
    is_lossy=True,
)
RESTORE_HALF = Pass(
    "restore-half",
    "Rounds the folded weights of float16 layers to half precision again.",
    Stage.STORE,
    partial(_match, takes=_was_half),
)


def halved_layers(model: Model) -> list[str]:
    return model.layers_rewritten_by(HALF_WEIGHTS.name)
