"""Quantizing, dequantizing, and products of quantized operands."""

import numpy as np
import onnx
from ml_dtypes import iinfo

from netconv.model.ops.convolution import convolved_shape
from netconv.model.ops.elementwise import widened
from netconv.model.ops.products import product_shape
from netconv.model.ops.record import Call, NotKnownError, Operator
from netconv.model.types import FLOAT32, Array


def _parameter(call: Call, position: int) -> Array:
    """A scale or zero point: for the whole tensor, for each index of an axis, or for each block along it."""
    if not call.has(position):
        return np.zeros((), np.int8)
    values, shape, axis, block = call.value(position), call.shape(), call.attrs["axis"], call.attrs["block_size"]
    if values.size == 1:
        return values.reshape(())
    if block:
        return np.asarray(values.take(np.arange(shape[axis]) // block, axis, mode="clip"))
    return values.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def _quantize(call: Call) -> Array:
    """It saturates, and NaN gives the lowest value."""
    if "int" not in call.result_dtype.name:
        raise NotKnownError
    scale, limits = _parameter(call, 1), iinfo(call.result_dtype)  # type: ignore[no-untyped-call]
    ratio = call.value().astype(FLOAT32) / scale.astype(FLOAT32)
    if scale.dtype == np.float16 and call.attrs.get("precision") != onnx.TensorProto.FLOAT:
        ratio = widened(ratio.astype(np.float16))
    return np.asarray(np.fmin(np.fmax(np.rint(ratio) + _parameter(call, 2).astype(FLOAT32), limits.min), limits.max))


def _dequantize(call: Call) -> Array:
    exact = np.int32 if "int" in call.value().dtype.name else FLOAT32
    centered = call.value().astype(exact) - _parameter(call, 2).astype(exact)
    return np.asarray(centered.astype(FLOAT32) * _parameter(call, 1).astype(FLOAT32))


OPERATORS = [
    Operator("ConvInteger", shape=convolved_shape),
    Operator("DequantizeLinear", evaluate=_dequantize, takes_any_type=True),
    Operator("MatMulInteger", shape=lambda call: [product_shape(call.dims(0), call.dims(1))]),
    Operator("QLinearConv", shape=lambda call: convolved_shape(call, weights=3)),
    Operator("QLinearMatMul", shape=lambda call: [product_shape(call.dims(0), call.dims(3))]),
    Operator("QuantizeLinear", evaluate=_quantize, takes_any_type=True),
]
