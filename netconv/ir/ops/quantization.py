"""Quantizing, dequantizing, and products of quantized operands."""

import math
from collections.abc import Sequence

import numpy as np
import onnx
from ml_dtypes import iinfo

from netconv.ir.ops.convolution import convolution
from netconv.ir.ops.elementwise import widened
from netconv.ir.ops.products import matrix_product
from netconv.ir.ops.record import Batch, Call, Kind, NotKnownError, Operator
from netconv.ir.types import FLOAT32, Array

QUANTIZE, DEQUANTIZE = "QuantizeLinear", "DequantizeLinear"
RESCALING = frozenset((QUANTIZE, DEQUANTIZE))
# The first output of these is a tensor of quantized values: integers that stand for floats.
WRITES_QUANTIZED = frozenset((QUANTIZE, "DynamicQuantizeLinear", "QLinearConv", "QLinearMatMul"))
SUMS_INTEGERS = frozenset(("ConvInteger", "MatMulInteger"))
# They only pick among their inputs' elements, and would pick the same among the quantized values.
PICKING = frozenset(("Concat", "Flatten", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"))


def _parameter(call: Call, position: int) -> Array:
    """Returns a scale or zero point that is for the tensor, an axis or blocks, in a shape that broadcasts."""
    if not call.has(position):
        return np.zeros((), np.int8)
    values = call.value(position)
    shape = call.shape()
    axis, block = call.attrs["axis"], call.attrs["block_size"]
    if values.size == 1:
        return values.reshape(())
    if block:
        return np.asarray(values.take(np.arange(shape[axis]) // block, axis, mode="clip"))
    return values.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def _quantize(call: Call) -> Array:
    """Evaluates QuantizeLinear. It saturates, and NaN gives the lowest value."""
    if "int" not in call.result_dtype.name:
        raise NotKnownError
    scale = _parameter(call, 1)
    limits = iinfo(call.result_dtype)  # type: ignore[no-untyped-call]
    ratio = call.value().astype(FLOAT32) / scale.astype(FLOAT32)
    if scale.dtype == np.float16 and call.attrs.get("precision") != onnx.TensorProto.FLOAT:
        ratio = widened(ratio.astype(np.float16))
    return np.asarray(np.fmin(np.fmax(np.rint(ratio) + _parameter(call, 2).astype(FLOAT32), limits.min), limits.max))


def _dequantize(call: Call) -> Array:
    exact = np.int32 if "int" in call.value().dtype.name else FLOAT32
    centered = call.value().astype(exact) - _parameter(call, 2).astype(exact)
    return np.asarray(centered.astype(FLOAT32) * _parameter(call, 1).astype(FLOAT32))


def _scaled_axes(call: Call) -> Sequence[int]:
    scales = call.shape(1)
    if len(scales) > 1:
        return range(len(call.dims()))
    return [call.attrs["axis"]] if math.prod(scales) > 1 else []


OPERATORS = [
    convolution("ConvInteger", kind=Kind.LINEAR),
    Operator("DequantizeLinear", evaluate=_dequantize, takes_any_type=True, batch=Batch.OTHER_AXES, along=_scaled_axes),
    Operator("DynamicQuantizeLinear"),
    matrix_product("MatMulInteger", kind=Kind.LINEAR),
    convolution("QLinearConv", weights=3, kind=Kind.LINEAR),
    matrix_product("QLinearMatMul", second_factor=3, kind=Kind.LINEAR),
    Operator("QuantizeLinear", evaluate=_quantize, takes_any_type=True, batch=Batch.OTHER_AXES, along=_scaled_axes),
]
