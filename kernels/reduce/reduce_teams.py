"""Reductions for GPUs, where a team of work-items shares each result. A tile is the team's size, then the splits."""

import math
from collections.abc import Mapping

from netconv.kernels.core.formula import Output, computed_type
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Reduce
from netconv.kernels.core.target import LARGEST_GROUP, Target, ceil_div
from netconv.kernels.core.team import team_group, team_instructions, team_sizes
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.reduce.reduce import ReduceKernel, arranged, describe_reduction, vectors_along_kept

_SPLITS = (1, 16, 256)
_UNCOALESCED = 4  # times the traffic


class TeamReduce(Variant[Reduce]):
    name = "reduce_teams"
    solves = Reduce
    takes_float64 = True
    family = "gpu"

    def costs(self, problem: Reduce, target: Target) -> Mapping[Tile, float]:
        problem = arranged(problem)
        x, slots, count = problem.x, _slots(problem, target), _count(problem)
        costs: dict[Tile, float] = {}
        for team in team_sizes(count, target):
            for splits in (parts for parts in _SPLITS if parts == 1 or 4 * team * parts <= count):
                steps = ceil_div(count, team * splits)
                neighbours = team if x.strides[-1] == 1 else team_group(team, slots, target) // team
                moved = x.size * x.dtype.itemsize * (1 if neighbours >= 4 else _UNCOALESCED)
                instructions = 12 * steps + team_instructions(team)
                adding = target.gpu_cycles(slots, 8 * splits, splits / 4, 0) if splits > 1 else 0
                costs[team, splits] = target.gpu_cycles(slots * team * splits, instructions, steps / 4, moved) + adding
        return costs

    def launches(self, problem: Reduce, target: Target, tile: Tile) -> list[Launch]:
        (team, splits), problem = tile, arranged(problem)
        x, slots, along_kept = problem.x, _slots(problem, target), vectors_along_kept(problem, target)
        output, adding = problem.output.map(lambda view: view.unsqueeze(0)), []
        if splits > 1:
            output = Output(View.empty((splits, *problem.output.shape), computed_type(x.dtype)))
            adding = ReduceKernel().launches(Reduce(problem.output, output.view.move(0, -1), problem.kind), target, ())
        call, group = (
            LaunchBuilder("reduce_teams", target, target.lanes if along_kept else 1),
            team_group(team, slots, target),
        )
        context = describe_reduction(call, problem)
        call.output(output)
        call.fix(LARGEST_GROUP=LARGEST_GROUP)
        # Neighbouring work-items read neighbouring elements, whether those are one result's or the next one's.
        call.give(TEAM=team, APART=1 if x.strides[-1] == 1 else group // team, SPLITS=splits)
        call.give(SLOTS=slots, COLUMNS=ceil_div(output.shape[-1], call.lanes), COUNT=_count(problem))
        return [call.launch(slots * team, splits, group=(group, 1), along_kept=along_kept, **context), *adding]


def _slots(problem: Reduce, target: Target) -> int:
    """The results, or vectors of them."""
    *outer, width = problem.output.shape
    return math.prod(outer) * ceil_div(width, target.lanes if vectors_along_kept(problem, target) else 1)


def _count(problem: Reduce) -> int:
    return math.prod(problem.x.shape[problem.output.view.rank :])
