"""Reductions, global pools and running totals."""

import math
from collections.abc import Callable

import numpy as np

from netconv.ir.ops.elementwise import cast, divide, widened
from netconv.ir.ops.record import Batch, Call, Kind, NotKnownError, Operator
from netconv.ir.ops.shapes import axis_of
from netconv.ir.types import FLOAT32, FLOAT64, Array, Dimensions, Shape


def reduced_axes(call: Call) -> Shape:
    rank = len(call.dims())
    axes = call.integers(1) or ([] if call.attrs["noop_with_empty_axes"] else range(rank))
    return tuple(sorted({axis_of(axis, rank) for axis in axes}))


def _shape(call: Call) -> list[Dimensions]:
    try:
        axes = reduced_axes(call)
    except NotKnownError:
        if not call.attrs["keepdims"]:
            raise
        return [(None,) * len(call.dims())]
    kept = [(1 if axis in axes else dim, axis in axes) for axis, dim in enumerate(call.dims())]
    return [tuple(dim for dim, is_reduced in kept if call.attrs["keepdims"] or not is_reduced)]


def total(x: Array, axes: Shape) -> Array:
    """Sums exactly, and then limits the sum to the range of the type that the kernels sum in."""
    return np.asarray(x.sum(axes, FLOAT64 if x.dtype.kind == "f" else x.dtype, keepdims=True), x.dtype)


def _mean(x: Array, axes: Shape) -> Array:
    x = x if x.dtype.kind == "f" else x.astype(f"{x.dtype.kind}8")
    return divide(total(x, axes), np.array(math.prod(x.shape[axis] for axis in axes) or 1, x.dtype))


def _floats(x: Array) -> Array:
    return x if x.dtype.kind == "f" else x.astype(FLOAT32)


def _log_sum_exp(x: Array, axes: Shape) -> Array:
    peak = _floats(x).max(axes, keepdims=True, initial=-np.inf)
    peak = np.where(np.isinf(peak), 0, peak)
    return np.asarray(np.log(total(np.exp(_floats(x) - peak), axes)) + peak)


def _limits(x: Array) -> tuple[float, float]:
    kind = x.dtype.kind
    return (
        (-np.inf, np.inf) if kind == "f" else (0, 1) if kind == "b" else (np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    )


def _reduction(name: str, formula: Callable[[Array, Shape], Array]) -> Operator:
    def evaluate(call: Call) -> Array:
        result = np.asarray(formula(widened(call.value()), reduced_axes(call)))
        return cast(result, call.result_dtype).reshape(call.result_shape)

    return Operator(f"Reduce{name}", Kind.REDUCTION, (1,), _shape, evaluate, batch=Batch.OTHER_AXES, along=reduced_axes)


def _running(call: Call) -> Array:
    x, (axis,) = widened(call.value()), call.integers(1)
    combine = np.add if call.op == "CumSum" else np.multiply
    order = slice(None, None, -1 if call.attrs["reverse"] else 1)
    totals = combine.accumulate(np.moveaxis(x, axis, 0)[order], dtype=x.dtype)
    if call.attrs["exclusive"]:
        totals = np.concatenate([np.full_like(totals[:1], combine.identity), totals[:-1]])
    return np.moveaxis(totals[order], 0, axis)


OPERATORS = [
    *(
        Operator(name, structural=(1,), evaluate=_running, batch=Batch.OTHER_AXES, along=lambda call: call.integers(1))
        for name in ("CumProd", "CumSum")
    ),
    *(Operator(f"Global{name}Pool", Kind.POOL, batch=Batch.FIRST_AXIS) for name in ("Average", "Lp", "Max")),
    _reduction("L1", lambda x, axes: total(abs(x), axes)),
    _reduction("L2", lambda x, axes: np.sqrt(_floats(total(x * x, axes)))),
    _reduction("LogSum", lambda x, axes: np.log(_floats(total(x, axes)))),
    _reduction("LogSumExp", _log_sum_exp),
    _reduction("Max", lambda x, axes: x.max(axes, initial=_limits(x)[0])),
    _reduction("Mean", _mean),
    _reduction("Min", lambda x, axes: x.min(axes, initial=_limits(x)[1])),
    _reduction("Prod", lambda x, axes: x.prod(axes, x.dtype)),
    _reduction("Sum", total),
    _reduction("SumSquare", lambda x, axes: total(x * x, axes)),
]
