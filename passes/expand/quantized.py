"""ONNX Runtime's quantized operators, as float ones between DequantizeLinear and QuantizeLinear."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from ml_dtypes import int4, uint4

from netconv.ir.graph import constant_value
from netconv.ir.node import Packed, Tensor
from netconv.ir.ops.quantization import DEQUANTIZE, QUANTIZE
from netconv.ir.types import FLOAT32, UINT8, Array, DType, Shape
from netconv.passes.expand.contrib_layer import ContribLayer, Expansion, require

_WINDOW = ("auto_pad", "ceil_mode", "count_include_pad", "kernel_shape", "pads", "strides")


def _dequantized(layer: ContribLayer, position: int, **attrs: Any) -> Tensor:
    """Dequantizes the input at `position`, whose scale and zero point are the next two inputs."""
    return layer.add(
        DEQUANTIZE, layer.input(position), layer.input(position + 1), layer.optional(position + 2), **attrs
    )


def _quantized(layer: ContribLayer, y: Tensor, position: int, like: Tensor) -> Tensor:
    return layer.add(QUANTIZE, y, layer.input(position), layer.optional(position + 1) or layer.number(0, like))


def _unary(op: str, *names: str) -> Expansion:
    return lambda layer: [
        _quantized(layer, layer.add(op, _dequantized(layer, 0), **layer.options(*names)), 3, layer.input(0))
    ]


def _binary(op: str) -> Expansion:
    return lambda layer: [
        _quantized(layer, layer.add(op, _dequantized(layer, 0), _dequantized(layer, 3)), 6, layer.input(0))
    ]


def _pool(op: str, *names: str) -> Expansion:
    def expand(layer: ContribLayer) -> Sequence[Tensor | None]:
        layer.only(channels_last=0)
        return _unary(op, *names)(layer)

    return expand


def _softmax(layer: ContribLayer) -> Sequence[Tensor]:
    x = _dequantized(layer, 0)
    axis = layer.option("axis", -1)
    if layer.option("opset") >= 13:
        y = layer.add("Softmax", x, axis=axis)
    else:
        y = layer.add(
            "Reshape", layer.add("Softmax", layer.add("Flatten", x, axis=axis)), layer.add("Shape", layer.input(0))
        )
    return [_quantized(layer, y, 3, layer.input(0))]


def _concat(layer: ContribLayer) -> Sequence[Tensor]:
    parts = [_dequantized(layer, position) for position in range(2, len(layer.node.inputs), 3)]
    return [_quantized(layer, layer.add("Concat", *parts, axis=layer.option("axis")), 0, layer.input(2))]


def _where(layer: ContribLayer) -> Sequence[Tensor]:
    return [
        _quantized(
            layer, layer.add("Where", layer.input(0), _dequantized(layer, 1), _dequantized(layer, 4)), 7, layer.input(1)
        )
    ]


def _gemm(layer: ContribLayer) -> Sequence[Tensor]:
    options = layer.options("alpha", "transA", "transB")
    factors = _dequantized(layer, 0), _dequantized(layer, 3, axis=0 if options.get("transB") else 1)
    if bias := layer.optional(6):  # it is added to the integer sums
        bias = layer.add("Mul", layer.add("Cast", bias, to=1), layer.add("Mul", layer.input(1), layer.input(4)))
    y = layer.add("Gemm", *factors, bias, beta=options.get("alpha", 1.0), **options)
    return [_quantized(layer, y, 7, layer.input(0)) if layer.optional(7) else y]


def _scaled_sums(layer: ContribLayer, operands: Sequence[Tensor | None], a_scale: Tensor, b_scale: Tensor) -> Tensor:
    sums = layer.add("Cast", layer.add("MatMulInteger", *operands), to=1)
    require(layer.computed_type(b_scale) == FLOAT32, f"its scales are {b_scale.dtype}")
    return layer.add("Mul", sums, layer.add("Mul", a_scale, b_scale))


def _integer_product(layer: ContribLayer) -> Sequence[Tensor]:
    operands = layer.input(0), layer.input(1), layer.optional(4), layer.optional(5)
    y = layer.plus(_scaled_sums(layer, operands, layer.input(2), layer.input(3)), layer.optional(6))
    return [layer.rounded(y, layer.input(2))]


def _dynamic_product(layer: ContribLayer) -> Sequence[Tensor]:
    a, scale, zero = layer.add_several(3, "DynamicQuantizeLinear", layer.input(0))
    y = _scaled_sums(layer, (a, layer.input(1), zero, layer.optional(3)), scale, layer.input(2))
    return [layer.rounded(layer.plus(y, layer.optional(4)))]


def _quantize(layer: ContribLayer) -> Sequence[Tensor]:
    return [layer.add(QUANTIZE, layer.input(0), layer.input(1), layer.optional(2), **layer.options("axis"))]


def _dequantize(layer: ContribLayer) -> Sequence[Tensor]:
    return [layer.add_alone(DEQUANTIZE, layer.input(0), layer.input(1), layer.optional(2), **layer.options("axis"))]


def _constant(tensor: Tensor) -> Array:
    values = constant_value(tensor)
    require(values is not None, f"{tensor.name!r} is not constant")
    return np.asarray(values)


def _bit_fields(packed: Array, bits: int, count: int, axis: int, *, signed: bool = False) -> Packed:
    """Gives the first `count` unsigned values along an axis, which stay in their bytes until they are used.

    Each byte holds several, from the lowest bits up. `signed` subtracts the middle value from them.
    """
    require(packed.dtype == UINT8 and bits in (2, 4, 8), f"it has {bits} bits in {packed.dtype}")
    shape = list(packed.shape)
    require(count * bits <= 8 * shape[axis], "its weights are fewer than its options say")
    shape[axis] = count
    dtype = np.dtype((int4 if signed else uint4) if bits < 8 else (np.int8 if signed else np.uint8))
    middle = 1 << bits - 1 if signed else 0
    return Packed(tuple(shape), dtype, partial(_unpacked, packed, bits, axis, middle, tuple(shape), dtype))


def _unpacked(packed: Array, bits: int, axis: int, middle: int, shape: Shape, dtype: DType) -> Array:
    values = np.empty(shape, UINT8)
    source, target = (np.moveaxis(each, axis, 0) for each in (np.ascontiguousarray(packed), values))
    for position, shift in enumerate(range(0, 8, bits)):
        part = target[position :: 8 // bits]
        np.right_shift(source[: len(part)], shift, part)
    values &= (1 << bits) - 1
    values -= middle
    if bits < 8:
        values &= 15  # as int4 holds a negative number
    values.flags.writeable = False  # a change would be lost
    return values.view(dtype)


def _blocked(layer: ContribLayer, quantized: Packed, scales: Array, zeros: Array | None, axis: int) -> Tensor:
    """Adds a DequantizeLinear of weights in blocks. Without zero points, they must be signed."""
    constants = [
        layer.add_constant(f"{layer.node.name}.codes", quantized),
        layer.add_constant(f"{layer.node.name}.scales", np.ascontiguousarray(scales)),
    ]
    if zeros is not None:
        constants.append(layer.add_constant(f"{layer.node.name}.zeros", zeros.astype(quantized.dtype, order="C")))
    return layer.add_alone(DEQUANTIZE, *constants, axis=axis, block_size=layer.option("block_size", 128))


def _narrow_product(layer: ContribLayer) -> Sequence[Tensor]:
    """Decomposes MatMulNBits."""
    depth, columns, bits = layer.option("K"), layer.option("N"), layer.option("bits", 4)
    blocks = -(-depth // layer.option("block_size"))
    layer.option("accuracy_level", 0)  # it only allows an engine to round the other factor
    given_zeros = layer.optional(3)
    quantized = _bit_fields(_constant(layer.input(1)).reshape(columns, -1).T, bits, depth, 0, signed=not given_zeros)
    scales = _constant(layer.input(2)).reshape(columns, blocks)
    zeros = None
    if given_zeros:
        zeros = _constant(given_zeros).reshape(columns, -1)
        zeros = _bit_fields(zeros, bits, blocks, 1).unpack().view(UINT8) if zeros.dtype == UINT8 else zeros
        require(np.isin(zeros, range(1 << bits)).all(), "its zero points are not whole numbers")
    scales = scales.astype(layer.computed_type(layer.input(2)))
    weights = _blocked(layer, quantized, scales.T, None if zeros is None else zeros.T, 0)
    return [layer.rounded(layer.plus(layer.add("MatMul", layer.input(0), weights), layer.optional(5)))]


def _narrow_table(layer: ContribLayer) -> Sequence[Tensor]:
    data, scales, zeros = layer.input(0), layer.input(2), layer.optional(3)
    axis, bits, block = layer.option("quantize_axis", 1), layer.option("bits", 4), layer.option("block_size", 128)
    if data.dtype == UINT8:
        values = _constant(data)
        quantized = _bit_fields(values, bits, values.shape[-1] * (8 // bits), -1, signed=not zeros)
        points = _bit_fields(_constant(zeros), bits, _constant(scales).shape[-1], -1).unpack() if zeros else None
        table = _blocked(layer, quantized, _constant(scales), points, axis)
    else:
        table = layer.add_alone(DEQUANTIZE, data, scales, zeros, axis=axis, block_size=block)
    return [layer.add("Gather", table, layer.input(1), axis=layer.option("gather_axis", 0))]


EXPANSIONS: dict[str, Expansion] = {
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeMatMul": _dynamic_product,
    "GatherBlockQuantized": _narrow_table,
    "MatMulIntegerToFloat": _integer_product,
    "MatMulNBits": _narrow_product,
    "QGemm": _gemm,
    "QLinearAdd": _binary("Add"),
    "QLinearAveragePool": _pool("AveragePool", *_WINDOW),
    "QLinearConcat": _concat,
    "QLinearGlobalAveragePool": _pool("GlobalAveragePool"),
    "QLinearLeakyRelu": _unary("LeakyRelu", "alpha"),
    "QLinearMul": _binary("Mul"),
    "QLinearSigmoid": _unary("Sigmoid"),
    "QLinearSoftmax": _softmax,
    "QLinearWhere": _where,
    "QuantizeLinear": _quantize,
}
