"""Arguments and launch sizes for kernels that take whole rows along the last axis."""

import math
from typing import Any

from netconv.ir.sizes.size import varies
from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.view import View, merge_axes

_SHORT_ROW_VECTORS = 16


def describe_rows(builder: LaunchBuilder, x: View, output: Output) -> tuple[int, range]:
    """Passes x and the output, with WIDTH as a row's length. Returns the count of rows, and the axes over them."""
    x, *views = merge_axes([x, *output.views], 0, x.rank - 1)
    *outer, width = x.shape
    builder.tensor("x", x, [*range(len(outer)), "column"])
    builder.output(output.with_views(views))
    builder.width(width, is_static=has_static_tail(width, builder))
    builder.pass_each("EXTENT_", range(len(outer)), outer)
    builder.pass_in(ROWS=math.prod(outer))
    return math.prod(outer), range(len(outer))


def has_static_tail(width: int, builder: LaunchBuilder) -> bool:
    """Whether rows are so short that their last vector matters, and their length is the same in every run."""
    return builder.target.family == "cpu" and not varies(width) and width < _SHORT_ROW_VECTORS * builder.lanes


def launch_by_rows(builder: LaunchBuilder, target: Target, x: View, output: Output, **context: Any) -> Launch:
    """Makes a launch in which each work-item takes ROWS_EACH rows."""
    rows, outer = describe_rows(builder, x, output)
    rows_each = target.share(rows, x.shape[-1])
    builder.pass_in(ROWS_EACH=rows_each)
    return builder.launch(ceil_div(rows, rows_each), outer=outer, **context)
