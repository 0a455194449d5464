"""The positions of a row's K best elements. A long row is cut into parts, whose sorted runs are then merged."""

import math
from typing import Any

import numpy as np

from netconv.ir.sizes.size import minimum
from netconv.kernels.core.formula import RESULT, variable_type
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import TopK
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View, merge_axes

_WAYS = 16


class TopKKernel(Variant[TopK]):
    name = "top_k"
    templates = ("top_k", "top_k_merge")
    solves = TopK
    takes_float64 = True

    def launches(self, problem: TopK, target: Target, tile: Tile) -> list[Launch]:
        assert problem.output.expression is RESULT
        (x,) = merge_axes([problem.x], 0, problem.x.rank - 1)
        result = problem.output.view
        *outer, width = x.shape
        rows = math.prod(outer)
        count = result.shape[-1]
        is_wide = x.dtype.itemsize == 8
        entry_longs = 2 if is_wide else 1
        parts = target.parts(width, rows)
        span = ceil_div(width, parts)
        length = count if parts == 1 else minimum(count, span)

        def new_runs() -> View:
            return View.empty((rows * parts * length * entry_longs,), np.dtype(np.uint64))

        builder = LaunchBuilder("top_k", target, lanes=1)
        runs = new_runs()
        rows_each = target.share(rows, span, parts)
        builder.define(VALUE_TYPE=variable_type(x.dtype), LARGEST=problem.largest)
        builder.tensor("x", x, [*range(len(outer)), "column"])
        builder.tensor("runs", runs, (), written=True)
        if problem.floor:
            builder.tensor("floor", problem.floor)
        if parts == 1:
            builder.tensor("y", result, (), written=True)
        builder.pass_each("EXTENT_", range(len(outer)), outer)
        builder.pass_in(K=length, WIDTH=width, ROWS=rows, ROWS_EACH=rows_each, PARTS=parts, SPAN=span)
        context: dict[str, Any] = {
            "is_wide": is_wide,
            "kind": x.dtype.kind,
            "has_floor": bool(problem.floor),
            "is_last": parts == 1,
        }
        launches = [builder.launch(parts, ceil_div(rows, rows_each), outer=range(len(outer)), **context)]
        while parts > 1:
            builder = LaunchBuilder("top_k_merge", target, lanes=1)
            ways = min(parts, _WAYS)
            given = length
            builder.tensor("runs", runs, ())
            parts //= ways
            length = count if parts == 1 else minimum(count, ways * given)
            runs = result if parts == 1 else new_runs()
            span = target.share(ways * given, 16, rows * parts)
            builder.tensor("y", runs, (), written=True)
            builder.pass_in(K=length, WAYS=ways, LENGTH=given, MERGES=rows * parts, SPAN=span)
            grid = ceil_div(ways * given, span), rows * parts
            launches.append(builder.launch(*grid, is_wide=is_wide, kind="", is_last=parts == 1))
        return launches
