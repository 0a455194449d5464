"""The launch of kernels whose work-items each take whole rows along the last axis."""

import math
from typing import Any

from netconv.kernels.formula import Output
from netconv.kernels.launch import Call, Launch
from netconv.kernels.target import Target, ceil_div
from netconv.kernels.view import View, merge_axes


def launch_by_rows(call: Call, target: Target, x: View, output: Output, **context: Any) -> Launch:
    """WIDTH is the length of a row of x."""
    x, *views = merge_axes([x, *output.views], 0, x.rank - 1)
    *outer, width = x.shape
    rows = math.prod(outer)
    rows_each = target.share(rows, width)
    call.tensor("x", x, [*range(len(outer)), "column"])
    call.output(output.with_views(views))
    call.width(width, is_static=False)
    call.give_each("EXTENT_", range(len(outer)), outer)
    call.give(ROWS=rows, ROWS_EACH=rows_each)
    return call.launch(ceil_div(rows, rows_each), outer=range(len(outer)), **context)
