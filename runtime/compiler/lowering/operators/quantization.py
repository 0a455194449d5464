"""Quantizing, dequantizing, and products of quantized operands, whose sums are exact."""

from dataclasses import replace

import numpy as np
import onnx

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.ops.quantization import DEQUANTIZE, RESCALING, SUMS_INTEGERS
from netconv.ir.types import FLOAT16, FLOAT32, INT32, UINT8, DType
from netconv.kernels.core.formula import RESULT, Expression, Output, argument, as_float, literal, plus, term
from netconv.kernels.core.problems import QuantizationRange, as_volume
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.integer_sums import IntegerOperands, integer_obstacle
from netconv.runtime.compiler.lowering.layout import channels_last
from netconv.runtime.compiler.lowering.operators.convolution import convolve, convolve_integers, volume_output
from netconv.runtime.compiler.lowering.operators.elementwise import apply, cast
from netconv.runtime.compiler.lowering.operators.indexing import along, positions, take
from netconv.runtime.compiler.lowering.operators.products import multiply, multiply_integers
from netconv.runtime.compiler.lowering.quantized import QuantizedValues, Scaling, dequantized, parameter
from netconv.runtime.compiler.lowering.rounding import quantized_by_reciprocal

# float32 holds any sum of this many products of two 9-bit differences exactly.
_EXACT_K = 256


def _lined_up(builder: Builder, tensor: BoundTensor | None, axis: int, rank: int, absent: float = 0) -> View:
    """Returns a scale or zero point as a view that broadcasts. It is for the whole tensor, or runs along `axis`."""
    view = builder.view(tensor) if tensor else View.constant(np.array(absent, FLOAT32 if absent else INT32))
    return view.reshape(()) if view.size == 1 else along(view, axis, rank) if view.rank == 1 else view


def _scaling(
    builder: Builder, quantized: BoundTensor | None, scale: BoundTensor | None, zero: BoundTensor | None, axis: int
) -> Scaling:
    assert quantized is not None
    rank = len(quantized.shape)
    offset = builder.quantized_offset(quantized)
    zeros = _lined_up(builder, zero, axis, rank)
    if offset and zeros.is_constant:
        zeros = zeros.derive("unsigned", zeros.shape, lambda values: values.astype(INT32) + offset, UINT8)
    elif offset:
        zeros = builder.scratch(plus(zeros, literal(offset, INT32), dtype=UINT8), zeros.shape)
    return Scaling(_lined_up(builder, scale, axis, rank, 1), zeros, quantized.dtype, offset, axis % max(rank, 1))


def _scaling_of(builder: Builder, step: Step) -> Scaling:
    """Returns the scaling of a QuantizeLinear or DequantizeLinear."""
    quantized = step.inputs[0] if step.op == DEQUANTIZE else step.result
    scaling = _scaling(builder, quantized, step.input(1), step.input(2), step.attrs["axis"])
    return replace(scaling, block=step.attrs["block_size"]) if not scaling.is_uniform else scaling


def quantized_input(builder: Builder, step: Step) -> QuantizedValues:
    """Returns the quantized values that a DequantizeLinear reads."""
    return QuantizedValues(builder.view(step.inputs[0]), _scaling_of(builder, step))


def _per_element(view: View, scaling: Scaling, step: Step) -> Expression:
    if not scaling.block or not view.rank:
        return parameter(view)
    shape, axis = step.result.shape, scaling.axis
    limits = argument(scaling.block), argument(view.shape[axis] - 1)
    return as_float(
        take(view, axis, term("min({0} / {1}, {2})", positions(shape[axis], axis, len(shape)), *limits, dtype=INT32))
    )


def rescaled(builder: Builder, step: Step, x: Expression, *, is_inexact: bool = False) -> Expression:
    """Returns the expression of a QuantizeLinear or DequantizeLinear.

    Dividing is slow, so a value that `is_inexact` is multiplied by the scale's reciprocal. The kernel has already
    rounded it as much as that does.
    """
    assert step.op in RESCALING
    scaling = _scaling_of(builder, step)
    scale, zero = (_per_element(view, scaling, step) for view in (scaling.scale, scaling.zero))
    if step.op == DEQUANTIZE:
        return dequantized(x, scale, zero)
    if is_inexact and (quantized := quantized_by_reciprocal(x, scaling)):
        return quantized
    ratio = term("QUOTIENT({0}, {1})", cast(x, FLOAT32), scale)
    declared = step.inputs[1] and step.inputs[1].dtype  # --precision may have narrowed the scale itself
    is_half = declared == np.float16 and step.attrs.get("precision", 0) != onnx.TensorProto.FLOAT
    return scaling.rounded(cast(ratio, FLOAT16) if is_half else ratio, zero)


def _rescale(builder: Builder, step: Step) -> None:
    builder.store(step.result, rescaled(builder, step, builder.operand(step.inputs[0])))


def _quantize_dynamically(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    quantized = step.output(0)
    scale = builder.output(step.output(1)).view if step.output(1) else View.empty(())
    zero = builder.output(step.output(2)).view if step.output(2) else View.empty((), UINT8)
    flat = builder.reshape(x.permute(x.order), (x.size,))
    flat = flat if flat.strides[0] == 1 else builder.scratch(flat, flat.shape)
    builder.emit(QuantizationRange(Output(scale), flat, zero))
    if quantized:
        builder.store(quantized, Scaling(scale, zero, UINT8).rounded(term("QUOTIENT({0}, {1})", x, scale)))


def _operands(
    builder: Builder, step: Step, first_axis: int, second_axis: int
) -> tuple[QuantizedValues, QuantizedValues]:
    def quantized(position: int, scale: int | None, zero: int, axis: int) -> QuantizedValues:
        tensor = step.inputs[position]
        view = builder.view(tensor)
        scaling = _scaling(builder, tensor, step.input(scale) if scale else None, step.input(zero), axis)
        return QuantizedValues(view, scaling)

    if step.op in SUMS_INTEGERS:
        return quantized(0, None, 2, first_axis), quantized(1, None, 3, second_axis)
    return quantized(0, 1, 2, first_axis), quantized(3, 4, 5, second_axis)


def _result_scaling(builder: Builder, step: Step, axis: int) -> Scaling:
    return _scaling(builder, step.result, step.input(6), step.input(7), axis)


def _from_sums(builder: Builder, step: Step, output: Output, operands: IntegerOperands, bias: View | None) -> Output:
    if step.op in SUMS_INTEGERS:
        return output
    if bias and not bias.is_constant:
        bias = builder.scratch(cast(bias, FLOAT32), bias.shape)
    scaling = _result_scaling(builder, step, -1 if bias else -2)
    total = plus(RESULT, parameter(bias)) if bias else RESULT
    return output.of(scaling.rounded(operands.scaled(total, scaling.scale)))


def _centred(builder: Builder, quantized: QuantizedValues, dtype: DType) -> View:
    x, zero = quantized.values, quantized.scaling.zero
    if x.is_constant and zero.is_constant:
        zeros = zero.values().astype(INT32)
        return x.derive(("centred", zeros.shape, zeros.tobytes(), dtype), x.shape, lambda values: values - zeros, dtype)
    return builder.scratch(term("{0} - {1}", as_float(x), parameter(zero), dtype=dtype), x.shape)


def _finish(builder: Builder, step: Step, total: Expression, a: View, b: View, axis: int) -> None:
    """Stores the result from sums that a launch has already stored. a and b are the operands' scales."""
    if step.op not in SUMS_INTEGERS:
        scaling = _result_scaling(builder, step, axis)
        total = scaling.rounded(term("{0} * QUOTIENT({1} * {2}, {3})", cast(total, FLOAT32), a, b, scaling.scale))
    builder.store(step.result, total)


def _matmul(builder: Builder, step: Step) -> None:
    """Lowers a quantized product.

    A computed second factor takes the float32 kernel, on slices of K that are short enough to be exact.
    """
    first, second = _operands(builder, step, -2, -1)
    if second.values.rank == 2:
        obstacle = integer_obstacle(first, second, 1, may_wrap=True)
    else:
        obstacle = "its second factor is not a single matrix"
    if obstacle is None:
        integers = IntegerOperands.of(first, second)
        multiply_integers(builder, _from_sums(builder, step, builder.output(step.result), integers, None), integers)
        return
    builder.fall_back(obstacle)
    a, b = (_centred(builder, quantized, FLOAT32) for quantized in (first, second))
    total: Expression = literal(0, INT32)
    for start in range(0, a.shape[-1], _EXACT_K):
        count = min(_EXACT_K, a.shape[-1] - start)
        part = View.empty(step.result.shape)
        multiply(builder, Output(part), a.slice(-1, start, count), b.slice(max(b.rank - 2, 0), start, count))
        total = apply("Add", builder.scratch(total, part.shape) if start else total, cast(part, INT32))
    _finish(builder, step, total, first.scaling.scale, second.scaling.scale, -2)


def _conv(builder: Builder, step: Step) -> None:
    first, second = _operands(builder, step, 1, 0)
    rank = first.values.rank
    bias = _lined_up(builder, step.input(8), 0, 1)
    if bias.size not in (1, step.result.shape[1]):
        raise ShapeError(f"the bias {list(bias.shape)} does not fit {step.result.shape[1]} channels")
    if (obstacle := integer_obstacle(first, second, 0, may_wrap=True)) is None:
        integers = IntegerOperands.of(first, second)
        output = _from_sums(builder, step, volume_output(builder, step), integers, bias)
        convolve_integers(builder, step, output, integers)
        return
    dtype = FLOAT32 if second.values.size <= _EXACT_K * second.values.shape[0] else INT32
    builder.fall_back(obstacle, "floats" if dtype == FLOAT32 else "32-bit integers")
    sums = View.empty(step.result.shape, dtype, channels_last(rank))
    convolve(builder, step, Output(as_volume(sums)), _centred(builder, first, dtype), _centred(builder, second, dtype))
    total = apply("Add", cast(sums, INT32), _lined_up(builder, step.input(8), 1, rank))
    _finish(builder, step, total, first.scaling.scale, _lined_up(builder, step.input(4), 1, rank), 1)


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(RESCALING, _rescale),
    "ConvInteger": _conv,
    "DynamicQuantizeLinear": _quantize_dynamically,
    "MatMulInteger": _matmul,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
}
