"""Runs a pointwise Conv in the kernel of the depthwise Conv after it, so that the wide tensor stays in cache.

With `fuse-separable`, that makes one group of a whole inverted-residual block.
"""

from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.convolutions import is_depthwise, is_pointwise
from netconv.passes.fuse.joining import follow_heads


def _match(model: Model, node: Node) -> Match:
    return follow_heads(model, node, is_pointwise) if is_depthwise(node) else None


FUSE_EXPANSION = Pass(
    "fuse-expansion", "Runs a pointwise Conv and the depthwise Conv after it in one kernel.", Stage.FUSE, _match
)
