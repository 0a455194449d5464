"""Elementwise work and copies, between views of any rank and strides."""

import math

from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import Elementwise
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View, merge_axes
from netconv.model.sizes.size import nominal
from netconv.model.types import DType

_SHORT_ROW = 8


class ElementwiseKernel(Variant[Elementwise]):
    name = "elementwise"
    solves = Elementwise

    def launches(self, problem: Elementwise, target: Target, tile: Tile) -> list[Launch]:
        return [elementwise(problem.output, target)]


def elementwise(output: Output, target: Target) -> Launch:
    order = output.view.order
    output = output.with_views(merge_axes([view.permute(order) for view in output.views]))
    if (
        target.family == "cpu"
        and output.view.rank > 1
        and nominal(output.shape[-1]) < _SHORT_ROW <= nominal(output.shape[-2])
    ):
        output = output.map(lambda view: view.move(-2, -1))
    *outer, width = output.shape
    rows = math.prod(outer)
    is_contiguous = output.view.strides[-1] == 1 and all(view.strides[-1] in (0, 1) for view in output.views)
    call = Call("elementwise", target, target.lanes if is_contiguous and output.suits_vectors else 1)
    span = target.share(ceil_div(width, call.lanes), call.lanes, rows) * call.lanes
    rows_each = target.share(rows, span, ceil_div(width, span))
    call.output(output)
    call.width(width, is_static=False)
    call.give_each("EXTENT_", range(len(outer)), outer)
    call.give(ROWS=rows, ROWS_EACH=rows_each, SPAN=span)
    return call.launch(ceil_div(width, span), ceil_div(rows, rows_each), outer=range(len(outer)))


def with_unit_stride(view: View, target: Target, dtype: DType | None = None) -> tuple[View, list[Launch]]:
    """The view with neighbours along its last axis adjacent in memory, and the copy that takes, if any.

    Kernels that read one element at a time ask for float32, since converting each would take longer than a copy.
    """
    dtype = view.dtype if dtype is None else dtype
    if (view.strides[-1] == 1 or view.shape[-1] == 1) and view.dtype == dtype:
        return view, []
    copy = View.empty(view.shape, dtype)
    return copy, [elementwise(Output(copy).of(view), target)]
