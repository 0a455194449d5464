"""Reductions over any axes. Vectors run along whichever axis is contiguous, kept or reduced."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from netconv.ir.types import FLOAT16, FLOAT32, DType
from netconv.kernels.core.expressions import EXPRESSIONS
from netconv.kernels.core.formula import Output, computed_type, literal, variable_type
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Reduce
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View, merge_axes

_CHEAP = 16  # elements that take as long here as one does in the scalar kernels that `Target.parts` is tuned for
_OPERATORS = {"sum": "Add", "product": "Mul", "max": "Max", "min": "Min"}


class ReduceKernel(Variant[Reduce]):
    name = "reduce"
    templates = ("reduce",)
    solves = Reduce
    takes_float64 = True

    def costs(self, problem: Reduce, target: Target) -> Mapping[Tile, float]:
        if target.family == "cpu":
            return {(): 0.0}
        x = problem.x
        results = problem.output.view.size
        lanes = target.lanes if vectors_along_kept(arranged(problem), target) else 1
        steps = ceil_div(x.size, results)
        moved = x.size * x.dtype.itemsize * target.lanes / lanes
        return {(): target.gpu_cycles(results // lanes, 8 * steps, steps / 4, moved)}

    def launches(self, problem: Reduce, target: Target, tile: Tile) -> list[Launch]:
        problem = arranged(problem)
        x = problem.x
        results = problem.output.view.size
        parts = target.parts(x.shape[-1] // _CHEAP, results) if target.family == "cpu" else 1
        if parts == 1 or x.rank != problem.output.view.rank + 1:
            return self._whole(problem, target)
        # Too few results for the cores: each takes an equal part, and what is left over makes one more.
        span = x.shape[-1] // parts
        partial = View.empty((*x.shape[:-1], parts + 1), computed_type(problem.dtype))
        equal_parts = x.slice(-1, 0, parts * span).split(-1, parts, span)
        steps = (
            replace(problem, output=Output(partial.slice(-1, 0, parts)), x=equal_parts),
            replace(problem, output=Output(partial.at(-1, parts)), x=x.slice(-1, parts * span, x.shape[-1] % parts)),
            replace(problem, x=partial),
        )
        return [launch for step in steps for launch in self._whole(step, target)]

    def _whole(self, problem: Reduce, target: Target) -> list[Launch]:
        x = problem.x
        output = problem.output
        kept = problem.output.view.rank
        along_reduced = _vectorizes(problem, target) and x.strides[-1] == 1
        along_kept = vectors_along_kept(problem, target)
        builder = LaunchBuilder("reduce", target, target.lanes if along_reduced or along_kept else 1)
        context = describe_reduction(builder, problem)
        builder.output(output, vectors=along_kept)
        columns = ceil_div(output.shape[-1], builder.lanes if along_kept else 1)
        rows, reduced = math.prod(output.shape[:-1]), math.prod(x.shape[kept:])
        columns_each = target.share(columns, reduced, rows)
        builder.pass_in(ROWS=rows, COLUMNS_EACH=columns_each, RUNS=math.prod(x.shape[kept:-1]))
        return [
            builder.launch(
                ceil_div(columns, columns_each), rows, along_kept=along_kept, along_reduced=along_reduced, **context
            )
        ]


def arranged(problem: Reduce) -> Reduce:
    """Returns the problem with as few axes as possible, and the kept and the reduced ones each in memory order."""
    x, output = problem.x, problem.output
    kept = output.view.rank
    order = output.view.order
    (x,) = merge_axes([x.permute([*order, *(axis for axis in x.order if axis >= kept)])], kept)
    x, *views = merge_axes([x, *(view.permute(order) for view in output.views)], 0, kept)
    return Reduce(output.with_views(views), x, problem.kind, problem.in_floats)


def _vectorizes(problem: Reduce, target: Target) -> bool:
    return problem.dtype in (FLOAT16, FLOAT32) and problem.output.suits_vectors and target.lanes > 1


def vectors_along_kept(problem: Reduce, target: Target) -> bool:
    strides = problem.x.strides
    return _vectorizes(problem, target) and strides[-1] != 1 and strides[problem.output.view.rank - 1] == 1


def describe_reduction(builder: LaunchBuilder, problem: Reduce) -> dict[str, Any]:
    """Passes the input of an arranged problem. Returns the template's context."""
    x, dtype = problem.x, problem.dtype
    builder.define(RESULT_TYPE=variable_type(dtype), NEUTRAL=literal(_neutral(problem.kind, dtype), dtype).code)
    builder.tensor("x", x)
    builder.width(problem.output.shape[-1], is_static=False)
    builder.pass_each("EXTENT_", range(x.rank), x.shape)
    combine = EXPRESSIONS[_OPERATORS[problem.kind]].code.format("(a)", "(b)")
    return {"kept": problem.output.view.rank, "rank": x.rank, "combine": combine}


def _neutral(kind: str, dtype: DType) -> float:
    if kind == "sum":
        return 0
    if kind == "product":
        return 1
    if dtype.kind in "fb":
        lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return lowest if kind == "max" else highest
