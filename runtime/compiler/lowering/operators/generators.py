"""Operators whose values follow from each element's position."""

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.types import FLOAT32
from netconv.kernels.core.formula import argument, literal, term
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.elementwise import cast
from netconv.runtime.compiler.lowering.operators.indexing import positions


def _constant_of_shape(builder: Builder, step: Step) -> None:
    value = np.reshape(step.attrs.get("value", np.float32(0)), ())
    builder.define(step.result, View.constant(value).broadcast(step.result.shape))


def _range(builder: Builder, step: Step) -> None:
    start, delta = (builder.scalar(step.inputs[position]) for position in (0, 2))
    builder.store(
        step.result, term("{0} + {1} * {2}", start, positions(step.result.size, 0, 1), delta, dtype=start.dtype)
    )


def _diagonals(step: Step) -> tuple[View, View]:
    *_, rows, columns = step.result.shape
    return positions(rows, 0, 2), positions(columns, 1, 2)


def _eye_like(builder: Builder, step: Step) -> None:
    code = "{1} - {0} == {2}"
    builder.store(step.result, term(code, *_diagonals(step), literal(step.attrs["k"]), dtype=step.result.dtype))


def _trilu(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    k = builder.view(step.input(1)).reshape(()) if step.input(1) else literal(0, np.dtype(np.int64))
    code = f"{{1}} - {{0}} {'>=' if step.attrs['upper'] else '<='} {{2}} ? {{3}} : 0"
    builder.store(step.result, term(code, *_diagonals(step), k, x, dtype=x.dtype))


def _one_hot(builder: Builder, step: Step) -> None:
    rank = len(step.result.shape)
    values = builder.view(step.inputs[2])
    if values.shape != (2,):
        raise ShapeError(f"it takes two values, not {list(values.shape)}")
    axis = step.attrs["axis"] % rank
    depth = step.result.shape[axis]
    indices = cast(builder.view(step.inputs[0]).unsqueeze(axis), np.dtype(np.int64))
    operands = indices, positions(depth, axis, rank), argument(depth)
    code = "{0} == {1} || {0} + {2} == {1} ? {4} : {3}"
    builder.store(step.result, term(code, *operands, values.at(0, 0), values.at(0, 1), dtype=values.dtype))


def _mel_weights(builder: Builder, step: Step) -> None:
    """Computes triangular filters between bins that are evenly spaced in mels, or in log(700 + hertz)."""
    bins, bands = step.result.shape
    (length,) = step.integers(1)
    rate, low, high = (cast(builder.view(tensor).reshape(()), FLOAT32) for tensor in step.inputs[2:])
    hertz = "(REAL(700.0) + {0}) * pow((REAL(700.0) + {1}) / (REAL(700.0) + {0}), (real){2} / {3}) - REAL(700.0)"
    edge = term(hertz, low, high, positions(bands + 2, 0, 1), argument(bands + 2))
    edges = builder.scratch(
        term("floor(QUOTIENT({0} * (real){1}, (real){2}))", edge, argument(length + 1), rate), (bands + 2,)
    )
    sides = "{0} < {2} ? ({0} - {1}) / ({2} - {1}) : ({3} - {0}) / ({3} - {2})"
    code = "{0} == {2} ? REAL(1.0) : {0} <= {1} || {0} >= {3} ? REAL(0.0) : " + sides
    builder.store(step.result, term(code, positions(bins, 0, 2), *(edges.slice(0, first, bands) for first in range(3))))


LOWERINGS: dict[str, Lowering] = {
    "ConstantOfShape": _constant_of_shape,
    "EyeLike": _eye_like,
    "MelWeightMatrix": _mel_weights,
    "OneHot": _one_hot,
    "Range": _range,
    "Trilu": _trilu,
}
