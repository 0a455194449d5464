"""Runs a rotary embedding, x * cos + Concat(-x[half:], x[:half]) * sin, as one kernel."""

from netconv.ir.graph import Model, producer
from netconv.ir.node import Node
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.fuse.joining import fuse_pattern


def _match(model: Model, node: Node) -> Match:
    products = [writer for writer in map(producer, node.inputs) if writer and writer.op == "Mul"]
    if node.op != "Add" or len(products) != 2:
        return None
    for concat in (producer(tensor) for product in products for tensor in product.inputs):
        if concat and concat.op == "Concat" and len(concat.inputs) == 2:
            negations = [writer for writer in map(producer, concat.inputs) if writer and writer.op == "Neg"]
            if len(negations) == 1:
                return fuse_pattern(model, "rotary", {*negations, concat, *products, node}, node)
    return None


FUSE_ROTARY = Pass("fuse-rotary", "Runs a decomposed rotary embedding as one kernel.", Stage.PATTERN, _match)
