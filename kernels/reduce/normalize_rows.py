"""Softmax, and layer and RMS normalization: one launch each. On a GPU, a team shares a row; its size is the tile."""

from collections.abc import Mapping

from netconv.kernels.core.formula import literal
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Normalize
from netconv.kernels.core.rows import describe_rows, launch_by_rows
from netconv.kernels.core.target import LARGEST_GROUP, Target, ceil_div
from netconv.kernels.core.team import team_group, team_instructions, team_sizes
from netconv.kernels.core.variant import Tile, Variant

_PASSES = 3
_INSTRUCTIONS = 24  # for a vector in one pass


class NormalizeKernel(Variant[Normalize]):
    name = "normalize_rows"
    solves = Normalize
    takes_float64 = True

    def costs(self, problem: Normalize, target: Target) -> Mapping[Tile, float]:
        return {(): _gpu_cycles(problem, target, 1) if target.family == "gpu" else 0.0}

    def launches(self, problem: Normalize, target: Target, tile: Tile) -> list[Launch]:
        call = _call(problem, target)
        return [launch_by_rows(call, target, problem.x, problem.output, kind=problem.kind, teams=False)]


class TeamNormalize(Variant[Normalize]):
    name = "normalize_teams"
    solves = Normalize
    takes_float64 = True
    family = "gpu"

    def costs(self, problem: Normalize, target: Target) -> Mapping[Tile, float]:
        teams = team_sizes(ceil_div(problem.x.shape[-1], _lanes(problem, target)), target)
        return {(team,): _gpu_cycles(problem, target, team) for team in teams}

    def launches(self, problem: Normalize, target: Target, tile: Tile) -> list[Launch]:
        call, (team,) = _call(problem, target), tile
        rows, outer = describe_rows(call, problem.x, problem.output)
        call.fix(LARGEST_GROUP=LARGEST_GROUP, APART=1)
        call.give(TEAM=team)
        group = (team_group(team, rows, target),)
        return [call.launch(rows * team, group=group, outer=outer, kind=problem.kind, teams=True)]


def _lanes(problem: Normalize, target: Target) -> int:
    return target.lanes if problem.output.suits_vectors and problem.x.strides[-1] == 1 else 1


def _call(problem: Normalize, target: Target) -> LaunchBuilder:
    call = LaunchBuilder("normalize_rows", target, _lanes(problem, target))
    call.fix(EPSILON=literal(problem.epsilon).code)
    return call


def _gpu_cycles(problem: Normalize, target: Target, team: int) -> float:
    x = problem.x
    steps = _PASSES * ceil_div(x.shape[-1], team * _lanes(problem, target))
    # Reads are coalesced if teams run along contiguous rows, or single work-items across the others.
    is_coalesced = team >= 4 if x.strides[-1] == 1 else team == 1
    moved = 2 * x.size * x.dtype.itemsize * (1 if is_coalesced else 4)
    instructions = _INSTRUCTIONS * steps + (2 * team_instructions(team) if team > 1 else 0)
    return target.gpu_cycles(x.size // x.shape[-1] * team, instructions, steps / 4, moved)
