"""Rounds the weights of convolutions and products to 8 or 4 bits, behind a DequantizeLinear. It changes results.

Eight bits have one scale for each output channel. Four have one for each block of inputs to a channel.
"""

import numpy as np
from ml_dtypes import int4

from netconv.ir.graph import Model, constant_value
from netconv.ir.node import Node
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, SMALL_TENSOR, Array
from netconv.passes.base import Match, Pass, PassContext, Refusal, Stage, WithContext

_BLOCK = 32


def _rounded(weights: Array, scales: Array, lowest: int, highest: int) -> Array:
    return np.asarray(np.clip(np.rint(weights / scales), lowest, highest))


def _nonzero(scales: Array) -> Array:
    return np.where(np.abs(scales) < np.finfo(FLOAT32).tiny, 1, scales).astype(FLOAT32)


def _to_int8(weights: Array, channel_axis: int) -> tuple[Array, Array]:
    others = tuple(axis for axis in range(weights.ndim) if axis != channel_axis)
    scales = _nonzero(np.abs(weights).max(others, keepdims=True) / 127)
    return _rounded(weights, scales, -127, 127).astype(np.int8), scales.ravel()


def _to_int4(weights: Array, input_axis: int) -> tuple[Array, Array]:
    """Rounds to 4 bits. A block's largest weight becomes -8, whichever its sign, so that all 16 values are of use."""
    starts = np.arange(0, weights.shape[input_axis], _BLOCK)
    low, high = (extreme.reduceat(weights, starts, input_axis) for extreme in (np.minimum, np.maximum))
    scales = _nonzero(np.where(high > -low, high, low) / -8)
    each = scales.take(np.arange(weights.shape[input_axis]) // _BLOCK, input_axis)
    return _rounded(weights, each, -8, 7).astype(int4), scales


def _match(context: PassContext, node: Node) -> Match:
    weights = constant_value(node.inputs[1]) if node.op in ("Conv", "Gemm", "MatMul") else None
    if weights is None or weights.dtype != FLOAT32 or weights.size <= SMALL_TENSOR:
        return None
    if node.op != "Conv" and weights.ndim != 2:
        return Refusal([node], "its weights are no single matrix")
    if context.model.readers(node.inputs[1]) > 1:
        return Refusal([node], "another layer reads its weights too")
    if not np.isfinite(weights).all():
        return Refusal([node], "some of its weights are not finite")
    channel_axis = 0 if node.op == "Conv" or node.attrs.get("transB") else 1
    if context.options.quantize_weights == "int4" and weights.shape[1 - channel_axis] >= _BLOCK:
        quantized, scales = _to_int4(weights, 1 - channel_axis)
        attrs = {"axis": 1 - channel_axis, "block_size": _BLOCK}
    else:  # with less than a block, the scales would outweigh what four bits save
        quantized, scales = _to_int8(weights, channel_axis)
        attrs = {"axis": channel_axis}
    patch = Patch([node], f"its weights are rounded to {quantized.dtype}")
    name = node.inputs[1].name
    widened = patch.add(
        DEQUANTIZE, [patch.constant(f"{name}.codes", quantized), patch.constant(f"{name}.scales", scales)], attrs
    )
    return patch.replace(node.outputs[0], patch.add(node.op, [node.inputs[0], widened, *node.inputs[2:]], node.attrs))


QUANTIZE_WEIGHTS = Pass(
    "quantize-weights",
    "Rounds weights to 8 or 4 bits. It changes results.",
    Stage.ROUND,
    WithContext(_match),
    default=False,
    is_requested=lambda options: options.quantize_weights is not None,
)


def rounded_layers(model: Model) -> list[str]:
    return model.layers_rewritten_by(QUANTIZE_WEIGHTS.name)
