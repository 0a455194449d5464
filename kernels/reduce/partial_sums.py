"""Partial sums, for the kernels that sum over all pixels of a batch. Each part has its own, so none needs atomics."""

from netconv.ir.sizes.size import size_hint
from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Reduce
from netconv.kernels.core.target import Target, ceil_div, power_of_two_below
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.kernels.reduce.reduce import ReduceKernel
from netconv.kernels.reduce.reduce_teams import CooperativeReduce

_LEAST_PARTS_EACH = 4


def parts_for(count: int, items: int, least: int, target: Target) -> int:
    """Returns into how many parts of at least `least` units to cut `count` units. A part has `items` work-items."""
    wanted = 4 * target.busy_items if target.family == "gpu" else 4 * target.cores
    return max(1, min(ceil_div(wanted, size_hint(items)), size_hint(count) // least))


def added_up(partial: View, output: Output, target: Target) -> list[Launch]:
    """Returns the launches that add up `partial` along its first axis, in a fixed order."""
    if partial.shape[0] == 1:
        return [elementwise(output.of(partial.at(0, 0)), target)]
    problem = Reduce(output, partial.move(0, -1), "sum")
    items = _sharing_items(size_hint(output.view.size), partial.shape[0], target)
    if items > 1:
        return CooperativeReduce().launches(problem, target, (items, 1))
    return ReduceKernel().launches(problem, target, ())


def adding_cycles(results: int, parts: int, target: Target) -> float:
    """Estimates `added_up` on a GPU."""
    items = _sharing_items(results, parts, target)
    steps = ceil_div(parts, items)
    return target.gpu_cycles(results // target.lanes * items, 12 * steps, steps / 2, 4 * results * parts)


def _sharing_items(results: int, parts: int, target: Target) -> int:
    """Returns how many work-items share each sum. One alone would wait for memory once for each part."""
    if target.family == "cpu" or parts < 4 * _LEAST_PARTS_EACH:
        return 1
    wanted = ceil_div(4 * target.busy_items * target.lanes, results)
    return power_of_two_below(min(wanted, parts // _LEAST_PARTS_EACH, target.largest_group))
