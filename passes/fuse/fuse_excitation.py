"""Applies a squeeze-and-excite gate in the kernel of the pointwise Conv after it, which saves storing the product."""

from netconv.ir.graph import Model
from netconv.ir.node import Constant, Node
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.convolutions import is_pointwise
from netconv.passes.fuse.joining import follow_heads


def _gates_channels(node: Node) -> bool:
    """Tells whether the node multiplies an image by one computed value for each channel."""
    images = [(tensor.shape or ())[2:] for tensor in node.inputs if not isinstance(tensor, Constant)]
    return node.op == "Mul" and len(images) == 2 and all(images) and sum(set(image) == {1} for image in images) == 1


def _match(model: Model, node: Node) -> Match:
    return follow_heads(model, node, _gates_channels) if is_pointwise(node) else None


FUSE_EXCITATION = Pass(
    "fuse-excitation", "Runs a squeeze-and-excite gate in the pointwise Conv after it.", Stage.FUSE, _match
)
