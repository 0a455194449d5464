"""Reductions for GPUs, in which several work-items share each result.

A tile is the number of those work-items, then the parts into which a long reduction is cut.
"""

import math
from collections.abc import Mapping

from netconv.kernels.core.formula import Output, computed_type
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.local_reduction import reduction_group_size, reduction_instructions, reduction_sizes
from netconv.kernels.core.problems import Reduce
from netconv.kernels.core.target import LARGEST_GROUP, Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.reduce.reduce import ReduceKernel, arranged, describe_reduction, vectors_along_kept

_PARTS = (1, 16, 256)
_UNCOALESCED = 4  # times the traffic


class CooperativeReduce(Variant[Reduce]):
    name = "reduce_teams"
    templates = ("reduce_teams", "reduce")
    solves = Reduce
    takes_float64 = True
    family = "gpu"

    def costs(self, problem: Reduce, target: Target) -> Mapping[Tile, float]:
        problem = arranged(problem)
        x = problem.x
        slots = _slots(problem, target)
        count = _count(problem)
        costs: dict[Tile, float] = {}
        for items in reduction_sizes(count, target):
            for parts in (n for n in _PARTS if n == 1 or 4 * items * n <= count):
                steps = ceil_div(count, items * parts)
                neighbours = items if x.strides[-1] == 1 else reduction_group_size(items, slots, target) // items
                moved = x.size * x.dtype.itemsize * (1 if neighbours >= 4 else _UNCOALESCED)
                instructions = 12 * steps + reduction_instructions(items)
                adding = target.gpu_cycles(slots, 8 * parts, parts / 4, 0) if parts > 1 else 0
                costs[items, parts] = target.gpu_cycles(slots * items * parts, instructions, steps / 4, moved) + adding
        return costs

    def launches(self, problem: Reduce, target: Target, tile: Tile) -> list[Launch]:
        items, parts = tile
        problem = arranged(problem)
        x = problem.x
        slots = _slots(problem, target)
        along_kept = vectors_along_kept(problem, target)
        output = problem.output.map(lambda view: view.unsqueeze(0))
        adding = []
        if parts > 1:
            output = Output(View.empty((parts, *problem.output.shape), computed_type(problem.dtype)))
            adding = ReduceKernel().launches(Reduce(problem.output, output.view.move(0, -1), problem.kind), target, ())
        builder = LaunchBuilder("reduce_teams", target, target.lanes if along_kept else 1)
        group = reduction_group_size(items, slots, target)
        context = describe_reduction(builder, problem)
        builder.output(output)
        builder.define(LARGEST_GROUP=LARGEST_GROUP)
        # Neighbouring work-items read neighbouring elements, whether those are one result's or the next one's.
        builder.pass_in(REDUCTION_ITEMS=items, APART=1 if x.strides[-1] == 1 else group // items, PARTS=parts)
        builder.pass_in(SLOTS=slots, COLUMNS=ceil_div(output.shape[-1], builder.lanes), COUNT=_count(problem))
        return [builder.launch(slots * items, parts, group=(group, 1), along_kept=along_kept, **context), *adding]


def _slots(problem: Reduce, target: Target) -> int:
    """Counts the results, or the vectors of results if the kernel uses vectors."""
    *outer, width = problem.output.shape
    return math.prod(outer) * ceil_div(width, target.lanes if vectors_along_kept(problem, target) else 1)


def _count(problem: Reduce) -> int:
    return math.prod(problem.x.shape[problem.output.view.rank :])
