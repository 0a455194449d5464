"""Pools a convolution's results before they are stored, which saves four fifths of the memory traffic.

It pays where the kernel has whole windows at hand: a 2x2 pool after a 3x3 or 5x5 convolution of
stride 1, which Winograd's method computes in patches of 2x2 or 4x4.
"""

from netconv.ir.graph import Model, producer
from netconv.ir.node import Node
from netconv.ir.ops.quantization import RESCALING
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.convolutions import filter_shape, is_plain
from netconv.passes.fuse.joining import follow_heads

_FEWEST_INPUTS = 8  # with fewer, the convolution is faster without Winograd's method


def _computes_patches(conv: Node) -> bool:
    shape = filter_shape(conv)
    return shape[2:] in ((3, 3), (5, 5)) and shape[1] >= _FEWEST_INPUTS and is_plain(conv, "strides", "dilations")


def _match(model: Model, node: Node) -> Match:
    is_2x2 = node.attrs.get("kernel_shape") == node.attrs.get("strides") == [2, 2] and is_plain(
        node, "pads", "dilations"
    )
    if node.op not in ("AveragePool", "MaxPool") or not is_2x2:
        return None
    writer = producer(node.inputs[0])
    return None if writer and writer.op in RESCALING else follow_heads(model, node, _computes_patches)


FUSE_POOL = Pass("fuse-pool", "Runs a 2x2 pool in the kernel of the 3x3 or 5x5 Conv before it.", Stage.FUSE, _match)
