"""Writes updates at computed offsets. Where rows are few, a CPU's cores share out the offsets, and a GPU sorts them."""

import math
from typing import Any

from netconv.ir.types import INT32
from netconv.kernels.core.formula import Output, variable_type
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Scatter, TopK
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View, merge_axes
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.kernels.search.top_k import TopKKernel


class ScatterKernel(Variant[Scatter]):
    name = "scatter"
    templates = ("scatter", "top_k", "top_k_merge")
    solves = Scatter
    takes_float64 = True

    def launches(self, problem: Scatter, target: Target, tile: Tile) -> list[Launch]:
        views = [problem.output.view, problem.updates, problem.offsets]
        views = merge_axes(views, 0, problem.updates.rank - problem.colliding_axes)
        apart = views[0].rank - problem.colliding_axes
        y, updates, offsets = merge_axes(views, apart)
        shape = y.shape
        rows, steps = math.prod(shape[:apart]), math.prod(shape[apart:])
        builder = LaunchBuilder("scatter", target, lanes=1)
        builder.define(VALUE_TYPE=variable_type(updates.dtype))
        builder.tensor("y", y, written=True)
        builder.tensor("updates", updates)
        builder.tensor("offsets", offsets)
        builder.pass_each("EXTENT_", range(len(shape)), shape)
        builder.pass_in(ROWS=rows, STEPS=steps)
        context: dict[str, Any] = {
            "apart": apart,
            "rank": len(shape),
            "combine": problem.combine.format("old", "update"),
        }
        if target.family == "gpu" and target.parts(steps, rows) > 1:
            order, sorting = _sorted(offsets, apart, target)
            builder.tensor("order", order.broadcast((*shape[:apart], steps)), range(apart))
            return [*sorting, builder.launch(rows, steps, is_sorted=True, **context)]
        rows_each = target.share(rows, steps)
        parts = min(target.parts(steps, rows), target.cores)
        builder.pass_in(ROWS_EACH=rows_each, PARTS=parts, SPAN=ceil_div(y.storage.size, parts))
        return [builder.launch(ceil_div(rows, rows_each), parts, is_sorted=False, **context)]


def _sorted(offsets: View, apart: int, target: Target) -> tuple[View, list[Launch]]:
    distinct = offsets.distinct(range(apart))
    keys = View.empty(distinct.shape, INT32)
    order = View.empty((*distinct.shape[:apart], math.prod(distinct.shape[apart:])), INT32)
    sorting = TopKKernel().launches(TopK(Output(order), keys.reshape(order.shape), largest=False), target, ())
    return order, [elementwise(Output(keys).of(distinct), target), *sorting]
