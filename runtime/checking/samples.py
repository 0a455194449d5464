"""Computes a sample of a problem's results, before its epilogue, with work that does not grow with the output.

The host gathers the rows and columns of a product or a convolution, and the plain kernel multiplies them. Reductions
and normalizations have no plain kernel, so NumPy computes theirs.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from netconv.ir.types import FLOAT32, INT32, Array, Shape
from netconv.ir.windows import Window
from netconv.kernels.core.formula import computed_type
from netconv.kernels.core.problems import (
    Attention,
    Conv,
    IntegerConv,
    IntegerMatMul,
    MatMul,
    Normalize,
    Problem,
    Reduce,
    ScaledMatMul,
    WeightGradient,
)
from netconv.runtime.checking.operands import Index, Operands
from netconv.runtime.checking.plain import PlainKernels

_MOST_RESULTS = 1 << 14
_MOST_GATHERED = 1 << 20  # elements of the operands, unless the fewest rows and columns have more
_FEWEST = 4  # rows, and columns
_REDUCTIONS = {"sum": np.add, "product": np.multiply, "max": np.maximum, "min": np.minimum}


class Sample(NamedTuple):
    positions: Index  # of the results in the output
    results: Array
    magnitude: float  # what a right kernel's rounding errors are proportional to, or 0 if it makes none


def _convolution(problem: Conv, operands: Operands, plain: PlainKernels) -> Sample:
    w = operands.values(problem.w)
    inputs, outputs, k = w.shape[-1], len(w) // problem.groups, w[0].size
    (group,), (n, *pixel), (column,) = _blocks((problem.groups,), problem.output.shape[:-1], (outputs,), k)
    *tap, channel = np.unravel_index(np.arange(k), w.shape[1:])
    x, zero = operands.values(problem.x), _zero(problem, operands)
    a = _under_window(x, problem.window, n, pixel, tap, group * inputs + channel, zero)
    column = group * outputs + column
    b = w[column[:, 0]].reshape(len(group), -1, k).swapaxes(1, 2)
    return _multiplied(problem, (n, *pixel, column), a, b, plain)


def _weight_gradient(problem: WeightGradient, operands: Operands, plain: PlainKernels) -> Sample:
    dy, k = operands.values(problem.dy), int(problem.pixels)
    inputs, outputs = problem.output.shape[-2], dy.shape[-1] // problem.groups
    (group,), (*tap, channel), (column,) = _blocks((problem.groups,), problem.output.shape[:-1], (outputs,), k)
    n, *pixel = np.unravel_index(np.arange(k), dy.shape[:-1])
    a = _under_window(operands.values(problem.x), problem.window, n, pixel, tap, group * int(inputs) + channel, 0)
    column = group * outputs + column
    b = dy[..., column[:, 0]].reshape(k, len(group), -1).swapaxes(0, 1)
    return _multiplied(problem, (*tap, channel, column), a, b, plain)


def _under_window(
    x: Array, window: Window, n: Array, pixel: Sequence[Array], tap: Sequence[Array], channel: Array, zero: int
) -> Array:
    """Returns the input that each tap of each output pixel meets, less the zero point, and 0 in the padding."""
    places, is_inside = [], np.array(True)
    for axis, extent in enumerate(x.shape[1:-1]):
        place = pixel[axis] * window.strides[axis] + tap[axis] * window.dilations[axis] - int(window.pads_before[axis])
        places.append(place.clip(0, extent - 1))
        is_inside = is_inside & (place == places[-1])
    return np.where(is_inside, _widened(x[n, *places, channel]) - zero, 0)


def _product(problem: MatMul, operands: Operands, plain: PlainKernels) -> Sample:
    shape, k = problem.output.shape, int(problem.a.shape[-1])
    batch, (row,), (column,) = _blocks(shape[:2], shape[2:3], shape[3:], k)
    step = np.arange(k)
    a = _widened(operands.at(problem.a, (*batch, row, step))) - _zero(problem, operands)
    b = operands.at(problem.b, (*batch, step[:, None], column))
    if isinstance(problem, ScaledMatMul):
        part = step[:, None] // problem.part, column
        b = (b.astype(FLOAT32) - operands.at(problem.zeros, part).astype(FLOAT32)) * operands.at(problem.scales, part)
    return _multiplied(problem, (*batch, row, column), a, b, plain)


def _zero(problem: Problem, operands: Operands) -> int:
    return int(operands.values(problem.zero)) if isinstance(problem, IntegerConv | IntegerMatMul) else 0


def _widened(values: Array) -> Array:
    return values.astype(FLOAT32 if values.dtype.kind == "f" else INT32)


def _multiplied(problem: Problem, index: Index, a: Array, b: Array, plain: PlainKernels) -> Sample:
    sums = plain.product(a, b.astype(a.dtype))
    if problem.output.keeps_integers:
        return Sample(index, sums, 0)
    # If there are only a few sums, they may all have cancelled by chance.
    usual = math.sqrt(a.shape[-1] * _mean_square(a) * _mean_square(b))
    return Sample(index, sums.astype(FLOAT32), max(_largest(sums), usual))


def _attention(problem: Attention, operands: Operands, plain: PlainKernels) -> Sample:
    shape, keys = problem.output.shape, int(problem.k.shape[-2])
    head, row, (column,) = _blocks(shape[:-3], shape[-3:-1], shape[-1:], keys)
    key, channel = np.arange(keys), np.arange(int(problem.q.shape[-1]))
    q = _widened(operands.at(problem.q, (*head, *row, channel)))
    k = _widened(operands.at(problem.k, (*head, key, channel[:, None])))
    v = _widened(operands.at(problem.v, (*head, key[:, None], column)))
    scores = plain.epilogue(problem.scores, operands, (*head, *row, key), plain.product(q, k))
    weights = plain.epilogue(problem.weights, operands, (*head, *row, key), _normalized(scores, "softmax"))
    return _multiplied(problem, (*head, *row, column), weights, v, plain)


def _normalization(problem: Normalize, operands: Operands, plain: PlainKernels) -> Sample:
    x = operands.values(problem.x)
    width = x.shape[-1]
    row = _positions(x.shape[:-1], min(max(_FEWEST, _MOST_RESULTS // width), max(1, _MOST_GATHERED // width)))
    rows = _normalized(x[row].reshape(-1, width), problem.kind, problem.epsilon)
    (column,) = _positions((width,), _MOST_RESULTS // len(rows))
    return Sample((*(each[:, None] for each in row), column), rows[:, column], _largest(rows))


def _normalized(rows: Array, kind: str, epsilon: float = 0) -> Array:
    x = rows.astype(np.float64)
    if kind in ("softmax", "log_softmax"):
        x -= x.max(-1, keepdims=True)
        x -= np.log(np.exp(x).sum(-1, keepdims=True))
        x = np.exp(x) if kind == "softmax" else x
    else:
        if kind == "layer":
            x -= x.mean(-1, keepdims=True)
        mean_square = np.broadcast_to(np.square(x).mean(-1, keepdims=True), x.shape)
        x = mean_square if kind == "mean_square" else x / np.sqrt(mean_square + epsilon)
    return x.astype(computed_type(rows.dtype))


def _reduction(problem: Reduce, operands: Operands, plain: PlainKernels) -> Sample:
    x, shape = operands.values(problem.x).astype(problem.dtype, copy=False), problem.output.shape
    count = math.prod(x.shape[len(shape) :])
    index = _positions(shape, min(_MOST_RESULTS, max(1, _MOST_GATHERED // count)))
    rows, is_float = x[index].reshape(-1, count), x.dtype.kind == "f"
    results = _REDUCTIONS[problem.kind].reduce(rows, 1, np.float64 if is_float else x.dtype)
    magnitude = 0.0
    if is_float and problem.kind in ("sum", "product"):
        magnitude = max(_largest(results), math.sqrt(count * _mean_square(rows)) if problem.kind == "sum" else 0)
    return Sample(index, results.astype(computed_type(x.dtype)), magnitude)


def _blocks(batch: Shape, rows: Shape, columns: Shape, k: int) -> tuple[Index, Index, Index]:
    """Chooses some products of a batch, and some of their rows and columns, along the axes of [batch, row, column]."""
    counts = [int(math.prod(shape)) for shape in (batch, rows, columns)]
    while math.prod(counts) > _MOST_RESULTS or counts[0] * (counts[1] + counts[2]) * k > _MOST_GATHERED:
        if max(counts) > _FEWEST:
            counts[counts.index(max(counts))] = max(_FEWEST, max(counts) * 3 // 4)
        elif counts[0] > 1:
            counts[0] -= 1
        else:
            break
    return (
        tuple(each[:, None, None] for each in _positions(batch, counts[0])),
        tuple(each[None, :, None] for each in _positions(rows, counts[1])),
        tuple(each[None, None, :] for each in _positions(columns, counts[2])),
    )


def _positions(shape: Shape, count: int) -> Index:
    """Chooses at most `count` positions. Random ones follow no tile, and the two ends have the partial tiles."""
    shape = tuple(map(int, shape))
    size = math.prod(shape)
    chosen = np.arange(size) if size <= count else np.sort(np.random.default_rng(0).choice(size, count, replace=False))
    chosen[0], chosen[-1] = 0, size - 1
    return np.unravel_index(chosen, shape) if shape else ()


def _largest(values: Array) -> float:
    return float(np.abs(values[np.isfinite(values)].astype(np.float64)).max(initial=0))


def _mean_square(values: Array) -> float:
    return float(np.square(values[np.isfinite(values)], dtype=np.float64).sum() / values.size)


SAMPLERS: dict[type[Problem], Callable[[Any, Operands, PlainKernels], Sample]] = {
    Attention: _attention,
    Conv: _convolution,
    IntegerConv: _convolution,
    IntegerMatMul: _product,
    MatMul: _product,
    Normalize: _normalization,
    Reduce: _reduction,
    ScaledMatMul: _product,
    WeightGradient: _weight_gradient,
}
