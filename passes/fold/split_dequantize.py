"""Gives each reader of a DequantizeLinear one of its own, since a layer can be part of only one group."""

from netconv.ir.graph import Model, producer
from netconv.ir.node import Node, Tensor
from netconv.ir.ops.quantization import DEQUANTIZE, PICKING
from netconv.ir.ops.table import GROUP_HEADS
from netconv.ir.patch import Patch
from netconv.passes.base import Match, Pass, Stage

_CAN_READ_QUANTIZED = GROUP_HEADS | PICKING | {"Gather"}


def _shared_source(model: Model, tensor: Tensor, reader: Node) -> Node | None:
    source = producer(tensor)
    return source if source and source.op == DEQUANTIZE and model.escape(tensor, [reader]) else None


def _match(model: Model, node: Node) -> Match:
    sources = {
        t.name: s for t in node.inputs if node.op in _CAN_READ_QUANTIZED and (s := _shared_source(model, t, node))
    }
    if not sources:
        return None
    patch = Patch([node])
    own = {name: patch.add(DEQUANTIZE, source.inputs, source.attrs) for name, source in sources.items()}
    inputs = [own.get(tensor.name, tensor) for tensor in node.inputs]
    wanted = ["" if tensor.name else None for tensor in node.outputs]
    for old, new in zip(
        node.outputs, patch.add_with_outputs(node.op, inputs, node.attrs, wanted, name=node.name), strict=True
    ):
        if old.name:
            patch.replace(old, new)
    return patch


SPLIT_DEQUANTIZE = Pass(
    "split-dequantize", "Gives each reader of a DequantizeLinear one of its own.", Stage.CARRY, _match, suits_onnx=False
)
