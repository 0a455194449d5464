"""Partial sums, for the kernels that sum over all pixels of a batch. Each part has its own, so none needs atomics."""

from netconv.ir.sizes.size import size_hint
from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Reduce
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.kernels.reduce.reduce import ReduceKernel


def parts_for(count: int, items: int, least: int, target: Target) -> int:
    """Returns into how many parts of at least `least` units to cut `count` units. A part has `items` work-items."""
    wanted = 4 * target.busy_items if target.family == "gpu" else 4 * target.cores
    return max(1, min(ceil_div(wanted, size_hint(items)), size_hint(count) // least))


def added_up(partial: View, output: Output, target: Target) -> list[Launch]:
    """Returns the launches that add up `partial` along its first axis, in a fixed order."""
    if partial.shape[0] == 1:
        return [elementwise(output.of(partial.at(0, 0)), target)]
    return ReduceKernel().launches(Reduce(output, partial.move(0, -1), "sum"), target, ())
