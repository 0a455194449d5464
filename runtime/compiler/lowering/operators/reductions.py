"""Reductions, global pools and running totals."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.sizes.size import maximum
from netconv.ir.types import FLOAT32, DType
from netconv.kernels.core.formula import RESULT, Expression, Output, argument, computed_type, literal, term
from netconv.kernels.core.problems import Reduce, Scan
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.elementwise import apply, cast
from netconv.runtime.compiler.lowering.quantized import QuantizedValues, parameter

Kind = Literal["sum", "product", "max", "min"]

_PLAIN: dict[str, Kind] = {
    "GlobalMaxPool": "max",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "product",
    "ReduceSum": "sum",
}
_MEANS = ("GlobalAveragePool", "ReduceMean")
# Floats sum this many bytes exactly. Subtracting the zero points from a rounded sum could leave only its error.
_EXACT_BYTES = 2**24 // 256
_SUMS = (
    "GlobalAveragePool",
    "GlobalLpPool",
    "ReduceL1",
    "ReduceL2",
    "ReduceLogSum",
    "ReduceLogSumExp",
    "ReduceMean",
    "ReduceSumSquare",
)


def reduce_into(
    builder: Builder, output: Output, x: View, axes: Sequence[int], kind: Kind, *, in_floats: bool = False
) -> None:
    """Emits a reduction of x. `output` may keep the reduced axes, with extent 1."""
    kept = [axis for axis in range(x.rank) if axis not in axes]
    shape = tuple(x.shape[axis] for axis in kept)
    builder.emit(Reduce(output.map(lambda view: view.reshape(shape)), x.permute([*kept, *axes]), kind, in_floats))


def reduced(builder: Builder, x: View, axes: Sequence[int], kind: Kind, value: Expression = RESULT) -> View:
    """Reduces x into scratch, which broadcasts against x."""
    shape = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    result = View.empty(shape, computed_type(x.dtype), x.order)
    reduce_into(builder, Output(result).of(value), x, axes, kind)
    return result


def mean_of(x: View, axes: Sequence[int], dtype: DType | None = None) -> Expression:
    """Returns the mean as an expression of a kernel's sum. The mean of no elements is 0, as in ONNX Runtime."""
    dtype = dtype or computed_type(x.dtype)
    count = cast(argument(maximum(math.prod(x.shape[axis] for axis in axes), 1)), dtype)
    return apply("Div", term("{0}", RESULT, dtype=dtype), count)


def powers(builder: Builder, x: View, p: int) -> View:
    """Computes the terms of a p-norm."""
    magnitude = term("{0}", apply("Abs", x), dtype=computed_type(x.dtype))
    if p > 2:
        return builder.scratch(apply("Pow", magnitude, literal(p)), x.shape)
    return builder.scratch(magnitude if p == 1 else apply("Mul", magnitude, magnitude), x.shape)


def root(p: int) -> Expression:
    """Returns the p-norm as an expression of a kernel's sum."""
    if p == 1:
        return RESULT
    total = term("{0}", RESULT)
    if p == 2:
        return apply("Sqrt", total)
    return apply("Pow", total, term(f"REAL({1 / p!r})"))  # `literal` would round the exponent to float32


def _axes(step: Step, rank: int) -> list[int]:
    if step.op.startswith("Global"):
        return list(range(2, rank))
    axes = step.integers(1) or ([] if step.attrs["noop_with_empty_axes"] else range(rank))
    return sorted({axis % rank for axis in axes})


def _as_sum(builder: Builder, step: Step, x: View, axes: Sequence[int]) -> tuple[View, Expression]:
    """Returns what to add up, and how the result follows from the sum."""
    if step.op in _MEANS:
        if x.dtype.kind != "f":  # the sum may not fit where the mean does
            x = builder.scratch(cast(x, np.dtype(f"{x.dtype.kind}8")), x.shape)
        return x, mean_of(x, axes)
    if step.op == "ReduceLogSum":
        return x, term("log((real){0})" if x.dtype.kind != "f" else "log({0})", RESULT)
    if step.op == "ReduceLogSumExp":
        x = x if x.dtype.kind == "f" else builder.scratch(cast(x, FLOAT32), x.shape)
        peak = reduced(builder, x, axes, "max", term("isinf({0}) ? REAL(0.0) : {0}", RESULT))
        exponentials = builder.scratch(term("exp({0} - {1})", x, peak), x.shape)
        return exponentials, term("log({0}) + {1}", RESULT, peak.reshape(step.result.shape))
    p = step.attrs.get("p", 1 if step.op == "ReduceL1" else 2)
    return powers(builder, x, p), RESULT if step.op == "ReduceSumSquare" else root(p)


def _output(builder: Builder, step: Step, x: View) -> Output:
    return builder.output(step.result, x.order if len(step.result.shape) == x.rank else None)


def _averages_quantized(builder: Builder, step: Step, quantized: QuantizedValues) -> bool:
    """Emits a mean that sums the quantized values as they are, unless they are many or their scaling varies."""
    x, scaling = quantized.values, quantized.scaling
    axes = _axes(step, x.rank)
    size = math.prod(x.shape[axis] for axis in axes)
    if scaling.bits != 8 or not (scaling.is_uniform or scaling.axis not in axes) or size > _EXACT_BYTES:
        return False
    scale, zero = map(parameter, (scaling.scale, scaling.zero))
    count = cast(argument(size), FLOAT32)
    total = term("({0} - {1} * {2}) * {3}", RESULT, count, zero, scale)
    kept = tuple(1 if axis in axes else extent for axis, extent in enumerate(x.shape))
    output = _output(builder, step, x).map(lambda view: view.reshape(kept))
    reduce_into(builder, output.of(mean_of(x, axes, FLOAT32)).of(total), x, axes, "sum", in_floats=True)
    return True


def _reduce(builder: Builder, step: Step) -> None:
    quantized = builder.quantized(step.inputs[0]) if step.op in _MEANS else None
    if quantized and _averages_quantized(builder, step, quantized):
        return
    x = builder.view(step.inputs[0])
    axes = _axes(step, x.rank)
    output = _output(builder, step, x)
    x, value = (x, RESULT) if step.op in _PLAIN else _as_sum(builder, step, x, axes)
    reduce_into(builder, output.of(value), x, axes, _PLAIN.get(step.op, "sum"))


def _scan(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    (axis,) = step.integers(1)
    if not -x.rank <= axis < x.rank:
        raise step.operation.error(f"it has no axis {axis}.")

    def arranged(view: View) -> View:
        return (view.flip(axis) if step.attrs["reverse"] else view).move(axis, -1)

    output = builder.output(step.result, x.order).map(arranged)
    builder.emit(Scan(output, arranged(x), "sum" if step.op == "CumSum" else "product", bool(step.attrs["exclusive"])))


LOWERINGS: dict[str, Lowering] = {**dict.fromkeys((*_PLAIN, *_SUMS), _reduce), "CumProd": _scan, "CumSum": _scan}
