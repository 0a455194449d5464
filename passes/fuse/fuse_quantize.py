"""Quantizes a value in the kernel that computes it, so that the float is never stored."""

from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.ops.quantization import QUANTIZE
from netconv.ir.ops.table import GROUP_HEADS
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fuse.joining import is_plain_rescaling, join_producer


def _match(model: Model, node: Node) -> Match:
    is_plain = node.op == QUANTIZE and is_plain_rescaling(node)
    return join_producer(model, [node], node.inputs[:1], GROUP_HEADS) if is_plain else None


FUSE_QUANTIZE = Pass("fuse-quantize", "Runs a QuantizeLinear in its producer's kernel.", Stage.FUSE, _match)
