"""Elementwise work and copies, between views of any rank and strides."""

import math

from netconv.ir.sizes.size import found_equal, nominal
from netconv.ir.types import FLOAT32, DType
from netconv.kernels.core.formula import OnBits, Output
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Elementwise
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View, merge_axes
from netconv.kernels.elementwise.interleave import interleaving

_SHORT_ROW = 8


class ElementwiseKernel(Variant[Elementwise]):
    name = "elementwise"
    templates = ("elementwise", "interleave", "transpose")
    solves = Elementwise
    takes_float64 = True

    def launches(self, problem: Elementwise, target: Target, tile: Tile) -> list[Launch]:
        return [elementwise(problem.output, target)]


def elementwise(output: Output, target: Target) -> Launch:
    """Makes the launch that evaluates an output's expression."""
    order = output.view.order
    output = output.with_views(merge_axes([view.permute(order) for view in output.views]))
    if target.family == "cpu" and (launch := _transposition(output, target) or interleaving(output, target)):
        return launch
    if (
        target.family == "cpu"
        and output.view.rank > 1
        and nominal(output.shape[-1]) < _SHORT_ROW <= nominal(output.shape[-2])
    ):
        output = output.map(lambda view: view.move(-2, -1))
    *outer, width = output.shape
    rows = math.prod(outer)
    is_contiguous = found_equal(output.view.strides[-1], 1) and all(
        found_equal(view.strides[-1], 1) or found_equal(view.strides[-1], 0) for view in output.views
    )
    is_copy = isinstance(output.expression, View) and output.expression.dtype == output.view.dtype
    lanes = target.lanes if is_contiguous and output.suits_vectors else 1
    builder = LaunchBuilder("elementwise", target, lanes, moves_bits=is_copy or isinstance(output.expression, OnBits))
    span = target.share(ceil_div(width, builder.lanes), builder.lanes, rows) * builder.lanes
    rows_each = target.share(rows, span, ceil_div(width, span))
    builder.output(output)
    builder.width(width, is_static=False)
    builder.pass_each("EXTENT_", range(len(outer)), outer)
    builder.pass_in(ROWS=rows, ROWS_EACH=rows_each, SPAN=span)
    return builder.launch(ceil_div(width, span), ceil_div(rows, rows_each), outer=range(len(outer)))


def _transposition(output: Output, target: Target) -> Launch | None:
    """Returns a transposing launch, if the output is a float32 copy whose source is contiguous along another axis."""
    x, y = output.expression, output.view
    if not isinstance(x, View) or {x.dtype, y.dtype} != {FLOAT32} or not found_equal(y.strides[-1], 1):
        return None
    axis = next((axis for axis in range(x.rank - 1) if found_equal(x.strides[axis], 1)), None)
    if axis is None or found_equal(x.strides[-1], 1) or min(map(nominal, (x.shape[axis], x.shape[-1]))) < target.lanes:
        return None
    x, y = (view.move(axis, -2) for view in (x, y))
    *outer, rows, columns = x.shape
    builder = LaunchBuilder("transpose", target)
    strips = math.prod(outer) * ceil_div(rows, builder.lanes)
    blocks = ceil_div(columns, builder.lanes)
    strips_each = target.share(strips, builder.lanes**2, blocks)
    for name, view in (("x", x), ("y", y)):
        builder.tensor(name, view, [*range(len(outer)), "row", "column"], written=view is y)
    builder.pass_each("EXTENT_", range(len(outer)), outer)
    builder.pass_in(
        ROWS=rows, COLUMNS=columns, STRIPS=strips, STRIPS_EACH=strips_each, PLANE_STRIPS=ceil_div(rows, builder.lanes)
    )
    return builder.launch(ceil_div(strips, strips_each), blocks, outer=range(len(outer)))


def with_unit_stride(view: View, target: Target, dtype: DType | None = None) -> tuple[View, list[Launch]]:
    """Returns a view that is contiguous along its last axis, and the launch that copies into it, if one is needed.

    Kernels that read one element at a time ask for float32, since converting each would take longer than a copy.
    """
    dtype = view.dtype if dtype is None else dtype
    if (view.strides[-1] == 1 or view.shape[-1] == 1) and view.dtype == dtype:
        return view, []
    copy = View.empty(view.shape, dtype)
    return copy, [elementwise(Output(copy).of(view), target)]
