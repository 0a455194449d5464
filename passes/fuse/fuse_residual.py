"""Adds or subtracts another tensor in the kernel of the convolution or matrix product before it."""

from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.ops.table import LINEAR
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fuse.joining import join_producer

RESIDUALS = ("Add", "Sub", "Sum")


def _match(model: Model, node: Node) -> Match:
    return join_producer(model, [node], node.inputs, LINEAR) if node.op in RESIDUALS else None


FUSE_RESIDUAL = Pass(
    "fuse-residual", "Runs an Add or Sub in the kernel of the linear layer before it.", Stage.FUSE, _match
)
