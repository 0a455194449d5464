"""What the fusing passes share: making a fused group, or adding layers to one.

A group runs where its last member stood, and only that member's value leaves it. So whatever else
the members read is ready by then, and grouping can make no cycle.
"""

import math
from collections.abc import Callable, Collection, Sequence

from netconv.ir.fusion import Fusion, GroupKind, PatternKind, kind_of_group
from netconv.ir.fusion_check import LARGEST_GROUP, Member, Operand, fusion_obstacle, split_at_heads
from netconv.ir.graph import Model, producer
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.ops.quantization import DEQUANTIZE, RESCALING, WRITES_QUANTIZED
from netconv.ir.ops.table import ELEMENTWISE
from netconv.ir.types import FLOAT32, NARROW_INTEGERS
from netconv.passes.base import Match, Refusal, Rewrite


def join_producer(model: Model, followers: Sequence[Node], operands: Sequence[Tensor], heads: Collection[str]) -> Match:
    """Adds elementwise layers to a group that computes one of `operands` and starts with an operator in `heads`.

    Of several such groups, it takes the last that can fuse with them.
    """
    if any(len(model.group(follower)) > 1 for follower in followers):
        return None
    candidates = []
    for operand in operands:
        writer, joining = _writer_and_joining_layers(model, operand, followers)
        group = model.group(writer) if writer else []
        if writer and group[0].op in heads and kind_of_group(group) == "sequential":
            match = _fuse_or_refuse(model, "sequential", [*group, *joining])
            candidates.append(((isinstance(match, Rewrite), model.position(writer)), match))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def follow_heads(model: Model, node: Node, *tests: Callable[[Node], bool]) -> Match:
    """Adds a further head to the group that computes its input, if that group's heads pass the tests in order."""
    writer, joining = producer(node.inputs[0]), [node]
    if writer is not None and (quantizer := _quantizer_behind(model, writer)):
        writer, joining = quantizer, [writer, node]
    group = model.group(writer) if writer is not None else []
    heads = [head for head, *_ in split_at_heads(group)]
    if len(heads) != len(tests) or not all(test(head) for test, head in zip(tests, heads, strict=True)):
        return None
    return _fuse_or_refuse(model, "sequential", [*group, *joining])


def fuse_pattern(model: Model, kind: PatternKind, members: Collection[Node], last: Node) -> Match:
    """Makes one group of a whole pattern, of which only the value of `last` is stored."""
    layers = sorted(members, key=model.position)
    if layers[-1] is not last or any(len(model.group(layer)) > 1 for layer in layers):
        return None
    return _fuse_or_refuse(model, kind, layers)


def _fuse_or_refuse(model: Model, kind: GroupKind, layers: Sequence[Node]) -> Rewrite | Refusal:
    outputs = {tensor.name: tensor for layer in layers for tensor in layer.outputs}

    def escape(name: str) -> str | None:
        return model.escape(outputs[name], layers) if model.readers(outputs[name]) else f"nothing reads {name!r}"

    if obstacle := fusion_obstacle(kind, [as_member(layer) for layer in layers], escape):
        return Refusal(layers, obstacle)
    return Rewrite(layers, lambda: model.fuse(layers, Fusion(kind, layers[0].name)))


def as_member(node: Node) -> Member:
    """Describes a node to the fusion check, with the types that inference has found."""
    return Member(node.op, list(map(_as_operand, node.inputs)), list(map(_as_operand, node.outputs)))


def _as_operand(tensor: Tensor) -> Operand | None:
    is_literal = isinstance(tensor, Constant) and math.prod(tensor.shape) == 1
    return Operand(tensor.name, tensor.dtype, tensor.shape, is_literal) if tensor.name else None


def is_single(tensor: Tensor) -> bool:
    """Tells whether the tensor is known to have one element."""
    return tensor.shape is not None and all(extent == 1 for extent in tensor.shape)


def is_plain_rescaling(node: Node) -> bool:
    """Tells whether the node converts between float32 and 8-bit or 16-bit integers, without blocks."""
    if node.op == DEQUANTIZE:
        quantized, real = node.inputs[0], node.outputs[0]
    else:
        real, quantized = node.inputs[0], node.outputs[0]
    are_floats = real.dtype == FLOAT32 and node.inputs[1].dtype == FLOAT32
    return are_floats and quantized.dtype in NARROW_INTEGERS and not node.attrs.get("block_size")


def _writer_and_joining_layers(
    model: Model, operand: Tensor, followers: Sequence[Node]
) -> tuple[Node | None, Sequence[Node]]:
    """Finds the layer that computes an operand, and all that would join it. It looks through a DequantizeLinear."""
    writer = producer(operand)
    if writer is None or writer.op != DEQUANTIZE or len(model.group(writer)) > 1:
        return writer, followers
    if (quantizer := _quantizer_behind(model, writer)) is None:
        return None, followers
    return quantizer, _with_other_readers(model, quantizer, [writer, *followers]) or [writer, *followers]


def _quantizer_behind(model: Model, node: Node) -> Node | None:
    """Returns the layer that quantizes what the node dequantizes, if the node is free to join that layer's group."""
    if node.op != DEQUANTIZE or len(model.group(node)) > 1 or not is_plain_rescaling(node):
        return None
    quantizer = producer(node.inputs[0])
    return quantizer if quantizer and quantizer.op in WRITES_QUANTIZED else None


def _with_other_readers(model: Model, writer: Node, followers: Sequence[Node]) -> list[Node] | None:
    """Adds the other readers of the followers' values, up to where all meet again, as in a quantized SiLU."""
    members = list(followers)
    while len(members) <= LARGEST_GROUP:
        members.sort(key=model.position)
        inner = (node for node in (writer, *members) if node is not members[-1] or node.op == DEQUANTIZE)
        others = [reader for node in inner for reader in node.outputs[0].outputs if reader not in members]
        if not others:
            return members
        reader = min(others, key=model.position)
        can_join = is_plain_rescaling(reader) if reader.op in RESCALING else reader.op in ELEMENTWISE
        if not can_join or len(model.group(reader)) > 1 or reader.outputs[0].shape != writer.outputs[0].shape:
            break
        members.append(reader)
    return None
