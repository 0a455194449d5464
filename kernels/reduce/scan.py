"""Running sums and products."""

import math

from netconv.kernels.core.formula import computed_type, variable_type
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Scan
from netconv.kernels.core.rows import describe_rows
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View

_MOST_PARTS = 256  # each adds up the totals of those before it


class ScanKernel(Variant[Scan]):
    name = "scan"
    templates = ("scan",)
    solves = Scan
    takes_float64 = True

    def launches(self, problem: Scan, target: Target, tile: Tile) -> list[Launch]:
        x = problem.x
        width, rows = x.shape[-1], math.prod(x.shape[:-1])
        # A part of a product may overflow where the whole, which a zero has ended, does not.
        parts = min(target.parts(width, rows), _MOST_PARTS) if problem.kind == "sum" else 1
        totals = View.empty((rows * parts,), computed_type(x.dtype))
        span = ceil_div(width, parts)
        launches = []
        for only_totals in (True, False) if parts > 1 else (False,):
            builder = LaunchBuilder("scan", target, lanes=1)
            rows_each = target.share(rows, span, parts)
            builder.define(RESULT_TYPE=variable_type(x.dtype), EXCLUSIVE=problem.exclusive)
            _, outer = describe_rows(builder, x, problem.output)
            if parts > 1:
                builder.tensor("totals", totals, (), written=only_totals)
            builder.pass_in(ROWS_EACH=rows_each, PARTS=parts, SPAN=span)
            grid = ceil_div(rows, rows_each), parts
            launches.append(
                builder.launch(*grid, outer=outer, kind=problem.kind, only_totals=only_totals, has_totals=parts > 1)
            )
        return launches
