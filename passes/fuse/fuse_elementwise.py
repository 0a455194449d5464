"""Runs any other elementwise layer in its producer's kernel."""

from netconv.ir.graph import Model, producer
from netconv.ir.node import Node
from netconv.ir.ops.quantization import SUMS_INTEGERS
from netconv.ir.ops.table import ACTIVATIONS, ELEMENTWISE, GROUP_HEADS, LINEAR
from netconv.ir.retyping import is_cast
from netconv.ir.types import FLOAT16, FLOAT32
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fuse.fuse_residual import RESIDUALS
from netconv.passes.fuse.joining import join_producer

# What another pass would take stays out, so that switching that pass off really leaves the layer alone.
_FOLLOWERS = ELEMENTWISE - ACTIVATIONS - {"BatchNormalization"}


def _match(model: Model, node: Node) -> Match:
    if node.op not in _FOLLOWERS:
        return None
    writer = producer(node.inputs[0])
    casts_integer_sums = node.op == "Cast" and writer is not None and writer.op in SUMS_INTEGERS
    floats = node.outputs if casts_integer_sums else [*node.inputs, *node.outputs]
    if is_cast(node, FLOAT16):
        floats = node.inputs
    if any(tensor.dtype != FLOAT32 for tensor in floats):
        return None  # and no refusal, which would log all of a model's shape arithmetic
    operands = node.inputs[:1] if node.op == "CastLike" else node.inputs  # its second input gives only a type
    return join_producer(model, [node], operands, GROUP_HEADS - LINEAR if node.op in RESIDUALS else GROUP_HEADS)


FUSE_ELEMENTWISE = Pass("fuse-elementwise", "Runs other elementwise work in its producer's kernel.", Stage.FUSE, _match)
