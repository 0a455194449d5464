"""Softmax, and layer and RMS normalization: one launch each."""

import math

from netconv.kernels.formula import literal
from netconv.kernels.launch import Call, Launch
from netconv.kernels.problems import Normalize
from netconv.kernels.target import Target, ceil_div
from netconv.kernels.variant import Tile, Variant
from netconv.kernels.view import merge_axes
from netconv.model.types import FLOAT32


class NormalizeKernel(Variant[Normalize]):
    name = "normalize_rows"
    solves = Normalize

    def launches(self, problem: Normalize, target: Target, tile: Tile) -> list[Launch]:
        x, *views = merge_axes([problem.x, *problem.output.views], 0, problem.x.rank - 1)
        *outer, width = x.shape
        rows = math.prod(outer)
        rows_each = target.share(rows, width)
        vectorizes = x.dtype == FLOAT32 and problem.output.is_float32 and x.strides[-1] == 1
        call = Call("normalize_rows", target, target.lanes if vectorizes else 1)
        call.fix(EPSILON=literal(problem.epsilon).code)
        call.tensor("x", x, [*range(len(outer)), "column"])
        call.output(problem.output.with_views(views))
        call.width(width, is_static=False)
        call.give_each("EXTENT_", range(len(outer)), outer)
        call.give(ROWS=rows, ROWS_EACH=rows_each)
        return [call.launch(ceil_div(rows, rows_each), outer=range(len(outer)), kind=problem.kind)]
