"""What the fusing passes share: adding elementwise layers to the group that computes their operand.

A group runs where its last member stood, and only that member's value leaves it. So whatever else
the members read is ready by then, and grouping can make no cycle.
"""

from collections.abc import Callable, Collection, Sequence

from netconv.base.limits import MOST_FUSED_OPERANDS
from netconv.ir.graph import Model, chain_kind, producer
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.ops.quantization import DEQUANTIZE, RESCALING, SUMS_INTEGERS, WRITES_CODES
from netconv.ir.ops.table import ELEMENTWISE
from netconv.ir.types import FLOAT32, NARROW_INTEGERS
from netconv.passes.base import Match, Refusal, Rewrite

# A tiled kernel repeats the group's code for each of its registers.
LARGEST_GROUP = 16


def join_producer(model: Model, followers: Sequence[Node], operands: Sequence[Tensor], heads: Collection[str]) -> Match:
    """Joins the best of the groups that compute one of `operands` and start with an operator in `heads`."""
    if any(len(model.group(follower)) > 1 for follower in followers):
        return None
    ways = dict(filter(None, (_way_from(model, operand, followers) for operand in operands)))
    tails = [tail for tail in ways if model.group(tail)[0].op in heads]
    tails = [tail for tail in tails if not chain_kind([node.op for node in model.group(tail)])]
    if not tails:
        return None

    def preference(tail: Node) -> tuple[bool, int]:
        is_free = not model.escape(tail.outputs[0], ways[tail]) and not _problem(model.group(tail), ways[tail])
        return is_free, model.position(tail)

    tail = max(tails, key=preference)
    layers = [*model.group(tail), *ways[tail]]
    if problem := _problem(model.group(tail), ways[tail]):
        return Refusal(layers, problem)
    vanishing = [node.outputs[0] for node in (tail, *ways[tail][:-1])]
    return Rewrite(layers, lambda: model.fuse(tail, ways[tail]), vanishing)


def is_plain_rescaling(node: Node) -> bool:
    """Between float32 and codes that a kernel's store can hold, with no blocks."""
    codes, value = (node.inputs[0], node.outputs[0])[:: 1 if node.op == DEQUANTIZE else -1]
    are_floats = value.dtype == FLOAT32 and node.inputs[1].dtype == FLOAT32
    return are_floats and codes.dtype in NARROW_INTEGERS and not node.attrs.get("block_size")


def _way_from(model: Model, operand: Tensor, followers: Sequence[Node]) -> tuple[Node, Sequence[Node]] | None:
    """The layer that computes an operand, and all that would join it. That goes through a DequantizeLinear."""
    writer = producer(operand)
    if writer is None or writer.op != DEQUANTIZE or len(model.group(writer)) > 1:
        return (writer, followers) if writer else None
    tail = producer(writer.inputs[0])
    if tail is None or tail.op not in WRITES_CODES or not is_plain_rescaling(writer):
        return None
    return tail, _closed_over(model, tail, [writer, *followers]) or [writer, *followers]


def _closed_over(model: Model, tail: Node, followers: Sequence[Node]) -> list[Node] | None:
    """With the other readers of their values, up to where all meet again, as the two halves of a quantized SiLU do."""
    members = list(followers)
    while len(members) <= LARGEST_GROUP:
        members.sort(key=model.position)
        inner = (node for node in (tail, *members) if node is not members[-1] or node.op == DEQUANTIZE)
        others = [reader for node in inner for reader in node.outputs[0].outputs if reader not in members]
        if not others:
            return members
        reader = min(others, key=model.position)
        suits = is_plain_rescaling(reader) if reader.op in RESCALING else reader.op in ELEMENTWISE
        if not suits or len(model.group(reader)) > 1 or reader.outputs[0].shape != tail.outputs[0].shape:
            break
        members.append(reader)
    return None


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


def follow_heads(model: Model, node: Node, *suits: Callable[[Node], bool]) -> Match:
    """Joins a layer that is not elementwise to a group, which has one such layer for each of the tests."""
    tail = producer(node.inputs[0])
    group = model.group(tail) if tail is not None else []
    heads = [*group[:1], *(member for member in group[1:] if member.op not in ELEMENTWISE)]
    if len(heads) != len(suits) or not all(test(head) for test, head in zip(suits, heads, strict=True)):
        return None
    if problem := _problem(group, [node]):
        return Refusal([*group, node], problem)
    return Rewrite([*group, node], lambda: model.fuse(group[0], [node]), node.inputs[:1])


def _problem(group: Sequence[Node], followers: Sequence[Node]) -> str | None:
    value, result = group[-1].outputs[0], followers[-1].outputs[0]
    if any(tensor.name for node in (group[-1], *followers) for tensor in node.outputs[1:]):
        return "a layer has a second output"
    is_opened = followers[0].op == DEQUANTIZE or (followers[0].op == "Cast" and group[-1].op in SUMS_INTEGERS)
    floats = [node.outputs[0] for node in followers if node.op not in RESCALING] + [value] * (not is_opened)
    if any(tensor.dtype != FLOAT32 for tensor in floats):
        return "only float32 layers are fused"
    if len(group) + len(followers) > LARGEST_GROUP:
        return f"a group holds at most {LARGEST_GROUP} layers"
    inside = {node.outputs[0].name for node in (*group, *followers)}
    operands = {t.name for node in (*group[1:], *followers) for t in node.inputs if t.name and not _is_literal(t)}
    if len(operands - inside) > MOST_FUSED_OPERANDS:
        return f"a group reads at most {MOST_FUSED_OPERANDS} other tensors"
    if followers[-1].op in ELEMENTWISE | RESCALING and value.shape is not None and result.shape is not None:
        grows = len(value.shape) < len(result.shape) or any(
            ours == 1 and theirs != 1 for ours, theirs in zip(value.shape, result.shape, strict=True)
        )
        if grows:
            return f"{value.name!r} is broadcast to a larger shape"
    return None


def _is_literal(tensor: Tensor) -> bool:
    return isinstance(tensor, Constant) and bool(tensor.values.size == 1)
