"""Reductions over any axes. Vectors run along whichever axis is contiguous, kept or reduced."""

import math

import numpy as np

from netconv.kernels.expressions import EXPRESSIONS
from netconv.kernels.formula import VALUE_TYPES, literal
from netconv.kernels.launch import Call, Launch
from netconv.kernels.problems import Reduce
from netconv.kernels.target import Target, ceil_div
from netconv.kernels.variant import Tile, Variant
from netconv.kernels.view import merge_axes
from netconv.model.types import FLOAT32, DType

_OPERATORS = {"sum": "Add", "product": "Mul", "max": "Max", "min": "Min"}


class ReduceKernel(Variant[Reduce]):
    name = "reduce"
    solves = Reduce

    def launches(self, problem: Reduce, target: Target, tile: Tile) -> list[Launch]:
        x, output = problem.x, problem.output
        kept = output.view.rank
        order = output.view.order
        x = x.permute([*order, *(axis for axis in x.order if axis >= kept)])
        (x,) = merge_axes([x], kept)
        x, *views = merge_axes([x, *(view.permute(order) for view in output.views)], 0, kept)
        output = output.with_views(views)
        kept = output.view.rank

        vectorizes = x.dtype == FLOAT32 and output.suits_vectors and target.lanes > 1
        along_reduced = vectorizes and x.strides[-1] == 1
        along_kept = vectorizes and not along_reduced and x.strides[kept - 1] == 1
        call = Call("reduce", target, target.lanes if along_reduced or along_kept else 1)
        call.fix(RESULT_TYPE=VALUE_TYPES[x.dtype.name], NEUTRAL=literal(_neutral(problem.kind, x.dtype), x.dtype).code)
        call.tensor("x", x)
        call.output(output, vectors=along_kept)
        call.width(output.shape[-1], is_static=False)
        call.give_each("EXTENT_", range(x.rank), x.shape)
        columns = ceil_div(output.shape[-1], call.lanes if along_kept else 1)
        rows, reduced = math.prod(output.shape[:-1]), math.prod(x.shape[kept:])
        columns_each = target.share(columns, reduced, others=rows)
        call.give(ROWS=rows, COLUMNS_EACH=columns_each, RUNS=math.prod(x.shape[kept:-1]))
        combine = EXPRESSIONS[_OPERATORS[problem.kind]].code.format("(a)", "(b)")
        context = {"kept": kept, "rank": x.rank, "along_kept": along_kept, "along_reduced": along_reduced}
        return [call.launch(ceil_div(columns, columns_each), rows, combine=combine, **context)]


def _neutral(kind: str, dtype: DType) -> float:
    if kind in ("sum", "product"):
        return kind == "product"
    if dtype.kind in "fb":
        lowest, highest = (-math.inf, math.inf) if dtype.kind == "f" else (0, 1)
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return lowest if kind == "max" else highest
