"""The positions of a row's K best elements. A long row is cut into parts, whose sorted runs are then merged."""

import math
from typing import Any

import numpy as np

from netconv.ir.sizes.size import at_each_size
from netconv.kernels.core.formula import RESULT, VALUE_TYPES
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import TopK
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View, merge_axes

_WAYS = 16
_smaller = at_each_size(min)


class TopKKernel(Variant[TopK]):
    name = "top_k"
    solves = TopK
    takes_float64 = True

    def launches(self, problem: TopK, target: Target, tile: Tile) -> list[Launch]:
        assert problem.output.expression is RESULT
        (x,), result = merge_axes([problem.x], 0, problem.x.rank - 1), problem.output.view
        *outer, width = x.shape
        rows, count, is_wide = math.prod(outer), result.shape[-1], x.dtype.itemsize == 8
        parts = target.parts(width, rows)
        span = ceil_div(width, parts)
        length = count if parts == 1 else _smaller(count, span)

        def new_runs() -> View:
            return View.empty((rows * parts * length * (1 + is_wide),), np.dtype(np.uint64))

        call, runs, rows_each = LaunchBuilder("top_k", target, lanes=1), new_runs(), target.share(rows, span, parts)
        call.fix(VALUE_TYPE=VALUE_TYPES[x.dtype.name], LARGEST=problem.largest)
        call.tensor("x", x, [*range(len(outer)), "column"])
        call.tensor("runs", runs, (), written=True)
        if problem.floor:
            call.tensor("floor", problem.floor)
        if parts == 1:
            call.tensor("y", result, (), written=True)
        call.give_each("EXTENT_", range(len(outer)), outer)
        call.give(K=length, WIDTH=width, ROWS=rows, ROWS_EACH=rows_each, PARTS=parts, SPAN=span)
        context: dict[str, Any] = {
            "is_wide": is_wide,
            "kind": x.dtype.kind,
            "has_floor": bool(problem.floor),
            "is_last": parts == 1,
        }
        launches = [call.launch(parts, ceil_div(rows, rows_each), outer=range(len(outer)), **context)]
        while parts > 1:
            call, ways, given = LaunchBuilder("top_k_merge", target, lanes=1), min(parts, _WAYS), length
            call.tensor("runs", runs, ())
            parts //= ways
            length = count if parts == 1 else _smaller(count, ways * given)
            runs, span = result if parts == 1 else new_runs(), target.share(ways * given, 16, rows * parts)
            call.tensor("y", runs, (), written=True)
            call.give(K=length, WAYS=ways, LENGTH=given, MERGES=rows * parts, SPAN=span)
            grid = ceil_div(ways * given, span), rows * parts
            launches.append(call.launch(*grid, is_wide=is_wide, kind="", is_last=parts == 1))
        return launches
