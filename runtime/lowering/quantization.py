"""Quantizing, dequantizing, and products of quantized operands, whose sums are exact."""

import numpy as np
import onnx

from netconv.kernels.core.formula import Expression, Output, argument, literal, term
from netconv.kernels.core.view import View
from netconv.model.bound import Step, Tensor
from netconv.model.types import FLOAT16, FLOAT32, INT32, DType
from netconv.runtime.lowering.builder import Builder, Lowering
from netconv.runtime.lowering.convolution import as_volume, convolve
from netconv.runtime.lowering.elementwise import apply, cast
from netconv.runtime.lowering.indexing import along, positions, take
from netconv.runtime.lowering.layout import channels_last
from netconv.runtime.lowering.products import multiply

# float32 holds any sum of this many products of two 9-bit differences exactly.
_EXACT_DEPTH = 256


def _lined_up(builder: Builder, tensor: Tensor | None, axis: int, rank: int) -> View:
    """A scale or zero point, for the whole tensor or for each index of an axis."""
    view = builder.view(tensor) if tensor else View.constant(np.zeros((), INT32))
    return view.reshape(()) if view.size == 1 else along(view, axis, rank) if view.rank == 1 else view


def _parameter(builder: Builder, step: Step, position: int) -> Expression:
    shape, axis, block = step.result.shape, step.attrs["axis"], step.attrs["block_size"]
    view = _lined_up(builder, step.input(position), axis, len(shape))
    if not block or not view.rank:
        return view
    index = positions(shape[axis], axis, len(shape))
    return take(
        view, axis, term("min({0} / {1}, {2})", index, argument(block), argument(view.shape[axis] - 1), dtype=INT32)
    )


def _quantized(value: Expression, zero: Expression, dtype: DType) -> Expression:
    limits = np.iinfo(dtype)
    return term(
        "fmin(fmax(rint({0}) + {1}, {2}), {3})", value, zero, literal(limits.min), literal(limits.max), dtype=dtype
    )


def _quantize(builder: Builder, step: Step) -> None:
    scale = _parameter(builder, step, 1)
    ratio: Expression = term("{0} / {1}", cast(builder.view(step.inputs[0]), FLOAT32), scale)
    declared = step.inputs[1] and step.inputs[1].dtype  # --precision may have narrowed the scale itself
    is_half = declared == np.float16 and step.attrs.get("precision", 0) != onnx.TensorProto.FLOAT
    ratio = cast(ratio, FLOAT16) if is_half else ratio
    builder.store(step.result, _quantized(ratio, _parameter(builder, step, 2), step.result.dtype))


def _dequantize(builder: Builder, step: Step) -> None:
    centered = term("{0} - {1}", builder.view(step.inputs[0]), _parameter(builder, step, 2), dtype=INT32)
    builder.store(step.result, term("{0} * {1}", cast(centered, FLOAT32), _parameter(builder, step, 1)))


def _centered(builder: Builder, x: View, zero: View, dtype: DType) -> View:
    if x.is_constant and zero.is_constant:
        zeros = zero.values().astype(INT32)
        return x.derive(
            ("centered", zeros.shape, zeros.tobytes(), dtype), x.shape, lambda values: values - zeros, dtype
        )
    return builder.scratch(term("{0} - {1}", x, zero, dtype=dtype), x.shape)


def _operands(step: Step) -> list[Tensor | None]:
    """The first operand and its zero point, then the second and its."""
    return [step.input(position) for position in ((0, 2, 3, 5) if step.op.startswith("QLinear") else (0, 2, 1, 3))]


def _finish(builder: Builder, step: Step, total: Expression, first_axis: int, second_axis: int) -> None:
    if step.op.startswith("QLinear"):
        rank = len(step.result.shape)
        axes = {1: first_axis, 4: second_axis, 6: first_axis, 7: first_axis}
        a, b, y, zero = (_lined_up(builder, step.input(position), axis, rank) for position, axis in axes.items())
        total = _quantized(term("{0} * ({1} * {2} / {3})", cast(total, FLOAT32), a, b, y), zero, step.result.dtype)
    builder.store(step.result, total)


def _matmul(builder: Builder, step: Step) -> None:
    """The fast float32 kernel, on slices of the depth that are short enough to be exact."""
    first, first_zero, second, second_zero = _operands(step)
    a = _centered(builder, builder.view(first), _lined_up(builder, first_zero, 0, 2), FLOAT32)
    b = _centered(builder, builder.view(second), _lined_up(builder, second_zero, 1, 2), FLOAT32)
    total: Expression = literal(0, INT32)
    for start in range(0, a.shape[-1], _EXACT_DEPTH):
        count, part = min(_EXACT_DEPTH, a.shape[-1] - start), View.empty(step.result.shape)
        multiply(builder, Output(part), a.slice(-1, start, count), b.slice(max(b.rank - 2, 0), start, count))
        total = apply("Add", builder.scratch(total, part.shape) if start else total, cast(part, INT32))
    _finish(builder, step, total, -2, -1)


def _conv(builder: Builder, step: Step) -> None:
    first, first_zero, second, second_zero = _operands(step)
    x, w = builder.view(first), builder.view(second)
    dtype = FLOAT32 if w.size <= _EXACT_DEPTH * w.shape[0] else INT32
    x = _centered(builder, x, _lined_up(builder, first_zero, 1, x.rank), dtype)
    w = _centered(builder, w, _lined_up(builder, second_zero, 0, w.rank), dtype)
    sums = View.empty(step.result.shape, dtype, channels_last(x.rank))
    convolve(builder, step, Output(as_volume(sums)), x, w)
    bias = _lined_up(builder, step.input(8), 1, x.rank)
    _finish(builder, step, apply("Add", cast(sums, INT32), bias), 1, 1)


LOWERINGS: dict[str, Lowering] = {
    "ConvInteger": _conv,
    "DequantizeLinear": _dequantize,
    "MatMulInteger": _matmul,
    "QLinearConv": _conv,
    "QLinearMatMul": _matmul,
    "QuantizeLinear": _quantize,
}
