"""Applies an activation in its producer's kernel, just before the store."""

from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.ops.table import ACTIVATIONS, GROUP_HEADS
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fuse.joining import join_producer


def _match(model: Model, node: Node) -> Match:
    if node.op not in ACTIVATIONS:
        return None
    return join_producer(model, [node, *_gating_product(model, node)], node.inputs[:1], GROUP_HEADS)


def _gating_product(model: Model, gate: Node) -> list[Node]:
    """Finds the Mul of x * gate(x), as SiLU and hard-swish are exported. It has to join along with the gate."""
    value, gated = gate.inputs[0], gate.outputs[0]
    products = [
        reader
        for reader in gated.outputs
        if reader.op == "Mul" and {tensor.name for tensor in reader.inputs} == {value.name, gated.name}
    ]
    return products[:1]


FUSE_ACTIVATION = Pass("fuse-activation", "Runs an activation in its producer's kernel.", Stage.FUSE, _match)
