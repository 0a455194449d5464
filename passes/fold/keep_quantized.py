"""Quantize(pick(Dequantize(x))) = pick(Quantize(Dequantize(x))), for a layer that only picks among its inputs.

So a Concat, a MaxPool or a view works on the quantized values. Where the two scalings are the same, both are dropped.
Without a Quantize, pick(Dequantize(x)) = Dequantize(pick(x)), which brings the quantized values to the next layer.
"""

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer
from netconv.ir.node import Node, Tensor
from netconv.ir.ops.quantization import DEQUANTIZE, PICKING, QUANTIZE
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, INT8, UINT8
from netconv.passes.base import Match, Pass, Stage


def _uniform_scaling(node: Node, quantized: Tensor) -> tuple[object, float, int] | None:
    """Returns the type, scale and zero point, if they are constant and keep the order of values."""
    zero = optional_input(node, 2)
    values = constant_value(node.inputs[1]), constant_value(zero) if zero else np.zeros((), int)
    scale, point = (value.item() if value is not None and value.size == 1 else None for value in values)
    is_plain = quantized.dtype in (INT8, UINT8) and node.inputs[1].dtype == FLOAT32 and not node.attrs.get("block_size")
    return (
        (quantized.dtype, scale, point) if is_plain and scale and 1e-30 < scale < 1e30 and point is not None else None
    )


def _match(model: Model, node: Node) -> Match:
    return _before_quantizing(model, node) if node.op == QUANTIZE else _dequantizing_later(model, node)


def _dequantizing_later(model: Model, node: Node) -> Match:
    source = producer(node.inputs[0]) if node.op in PICKING - {"Concat"} and len(node.outputs) == 1 else None
    if source is None or source.op != DEQUANTIZE or all(reader.op == QUANTIZE for reader in node.outputs[0].outputs):
        return None
    quantized, *parameters = source.inputs
    attrs = dict(source.attrs)
    patch = Patch([node] if model.escape(source.outputs[0], [node]) else [source, node])
    if node.op == "Transpose" and quantized.shape:
        order = list(node.attrs.get("perm") or range(len(quantized.shape))[::-1])
        attrs["axis"] = order.index(attrs.get("axis", 1) % len(order))
        if attrs.get("block_size"):
            parameters = [patch.add(node.op, [tensor], node.attrs) for tensor in parameters if tensor.name]
    elif not _uniform_scaling(source, quantized):
        return None
    picked = patch.add(node.op, [quantized, *node.inputs[1:]], node.attrs, name=node.name)
    return patch.replace(node.outputs[0], patch.add(DEQUANTIZE, [picked, *parameters], attrs))


def _before_quantizing(model: Model, node: Node) -> Match:
    picker = producer(node.inputs[0])
    if picker is None or picker.op not in PICKING or len(picker.outputs) > 1 or node.inputs[0].dtype != FLOAT32:
        return None
    data = picker.inputs if picker.op == "Concat" else picker.inputs[:1]
    sources = [source for source in map(producer, data) if source and source.op == DEQUANTIZE]
    if len(sources) < len(data) or not (wanted := _uniform_scaling(node, node.outputs[0])):
        return None
    alike = [source for source in dict.fromkeys(sources) if _uniform_scaling(source, source.inputs[0]) == wanted]
    if len(alike) < len(sources) and picker.op != "Concat":
        return None
    gone = [source for source in alike if not model.escape(source.outputs[0], [picker])]
    patch = Patch([*gone, picker, node])
    quantized = [
        source.inputs[0] if source in alike else patch.add(QUANTIZE, [*source.outputs, *node.inputs[1:]], node.attrs)
        for source in sources
    ]
    picked = patch.add(picker.op, [*quantized, *picker.inputs[len(data) :]], picker.attrs, name=picker.name)
    return patch.replace(node.outputs[0], picked)


KEEP_QUANTIZED = Pass(
    "keep-quantized",
    "Lets a Concat, MaxPool or view work on quantized values as they are.",
    Stage.CARRY,
    _match,
    suits_onnx=False,
)
