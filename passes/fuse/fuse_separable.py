"""Runs a depthwise Conv and the pointwise Conv after it in one kernel, so that the tensor between stays in cache."""

from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.convolutions import is_depthwise, is_pointwise
from netconv.passes.fuse.joining import follow_heads


def _match(model: Model, node: Node) -> Match:
    if not is_pointwise(node):
        return None
    return follow_heads(model, node, is_depthwise) or follow_heads(model, node, is_pointwise, is_depthwise)


FUSE_SEPARABLE = Pass(
    "fuse-separable", "Runs a depthwise Conv and its pointwise Conv in one kernel.", Stage.FUSE, _match
)
