"""What the fusing passes share: adding elementwise layers to the group that computes their operand.

A group runs where its last member stood, and only that member's value leaves it. So whatever else
the members read is ready by then, and grouping can make no cycle.
"""

from collections.abc import Callable, Collection, Sequence

from netconv.model.graph import Model, chain_kind, producer
from netconv.model.limits import MOST_FUSED_OPERANDS
from netconv.model.node import Constant, Node, Tensor
from netconv.model.ops.table import ELEMENTWISE
from netconv.model.types import FLOAT32
from netconv.passes.base import Match, Refusal, Rewrite

# A tiled kernel repeats the group's code for each of its registers.
LARGEST_GROUP = 16


def join_producer(model: Model, followers: Sequence[Node], operands: Sequence[Tensor], heads: Collection[str]) -> Match:
    """Joins the best of the groups that compute one of `operands` and start with an operator in `heads`."""
    if any(len(model.group(follower)) > 1 for follower in followers):
        return None
    tails = [node for node in map(producer, operands) if node is not None and model.group(node)[0].op in heads]
    tails = [tail for tail in tails if not chain_kind([node.op for node in model.group(tail)])]
    if not tails:
        return None

    def preference(tail: Node) -> tuple[bool, int]:
        is_free = not model.escape(tail.outputs[0], followers) and not _problem(model.group(tail), followers)
        return is_free, model.position(tail)

    tail = max(tails, key=preference)
    layers = [*model.group(tail), *followers]
    if problem := _problem(model.group(tail), followers):
        return Refusal(layers, problem)
    vanishing = [node.outputs[0] for node in (tail, *followers[:-1])]
    return Rewrite(layers, lambda: model.fuse(tail, followers), vanishing)


def as_chain(model: Model, members: Collection[Node], last: Node) -> Match:
    """Makes one group of a whole pattern, of which only the last layer's value is to be left."""
    layers = sorted(members, key=model.position)
    if layers[-1] is not last or any(len(model.group(layer)) > 1 for layer in layers):
        return None
    if last.outputs[0].dtype != FLOAT32:
        return Refusal(layers, "only float32 layers are fused")
    vanishing = [tensor for layer in layers[:-1] for tensor in layer.outputs if tensor.name]
    if unread := [tensor.name for tensor in vanishing if not model.readers(tensor)]:
        return Refusal(layers, f"nothing reads {unread[0]!r}")
    return Rewrite(layers, lambda: model.fuse(layers[0], layers[1:]), vanishing)


def is_single(tensor: Tensor) -> bool:
    return tensor.shape is not None and all(extent == 1 for extent in tensor.shape)


def follow_convolution(model: Model, node: Node, suits: Callable[[Node], bool]) -> Match:
    """Joins a layer that is not elementwise to a convolution's group, which may hold one such."""
    tail = producer(node.inputs[0])
    group = model.group(tail) if tail is not None else []
    if not group or not suits(group[0]) or any(member.op not in ELEMENTWISE for member in group[1:]):
        return None
    if problem := _problem(group, [node]):
        return Refusal([*group, node], problem)
    return Rewrite([*group, node], lambda: model.fuse(group[0], [node]), node.inputs[:1])


def _problem(group: Sequence[Node], followers: Sequence[Node]) -> str | None:
    value, result = group[-1].outputs[0], followers[-1].outputs[0]
    if any(tensor.name for node in (group[-1], *followers) for tensor in node.outputs[1:]):
        return "a layer has a second output"
    if value.dtype != FLOAT32 or result.dtype != FLOAT32:
        return "only float32 layers are fused"
    if len(group) + len(followers) > LARGEST_GROUP:
        return f"a group holds at most {LARGEST_GROUP} layers"
    inside = {node.outputs[0].name for node in (*group, *followers)}
    operands = {t.name for node in (*group[1:], *followers) for t in node.inputs if t.name and not _is_literal(t)}
    if len(operands - inside) > MOST_FUSED_OPERANDS:
        return f"a group reads at most {MOST_FUSED_OPERANDS} other tensors"
    if followers[-1].op in ELEMENTWISE and value.shape is not None and result.shape is not None:
        grows = len(value.shape) < len(result.shape) or any(
            ours == 1 and theirs != 1 for ours, theirs in zip(value.shape, result.shape, strict=True)
        )
        if grows:
            return f"{value.name!r} is broadcast to a larger shape"
    return None


def _is_literal(tensor: Tensor) -> bool:
    return isinstance(tensor, Constant) and bool(tensor.values.size == 1)
