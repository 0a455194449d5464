"""Softmax, and layer and RMS normalization, each in one launch.

In `normalize_teams`, several work-items share a row, and the tile is their number.
"""

from collections.abc import Mapping

from netconv.kernels.core.formula import literal
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.local_reduction import reduction_group_size, reduction_instructions, reduction_sizes
from netconv.kernels.core.problems import Normalize
from netconv.kernels.core.rows import describe_rows, launch_by_rows
from netconv.kernels.core.target import LARGEST_GROUP, Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant

_PASSES = 3
_INSTRUCTIONS = 24  # for a vector in one pass


class NormalizeKernel(Variant[Normalize]):
    name = "normalize_rows"
    templates = ("normalize_rows",)
    solves = Normalize
    takes_float64 = True

    def costs(self, problem: Normalize, target: Target) -> Mapping[Tile, float]:
        return {(): _gpu_cycles(problem, target, 1) if target.family == "gpu" else 0.0}

    def launches(self, problem: Normalize, target: Target, tile: Tile) -> list[Launch]:
        builder = _builder(problem, target)
        return [launch_by_rows(builder, target, problem.x, problem.output, kind=problem.kind, cooperative=False)]


class CooperativeNormalize(Variant[Normalize]):
    name = "normalize_teams"
    templates = ("normalize_rows",)
    solves = Normalize
    takes_float64 = True
    family = "gpu"

    def costs(self, problem: Normalize, target: Target) -> Mapping[Tile, float]:
        sizes = reduction_sizes(ceil_div(problem.x.shape[-1], _lanes(problem, target)), target)
        return {(items,): _gpu_cycles(problem, target, items) for items in sizes}

    def launches(self, problem: Normalize, target: Target, tile: Tile) -> list[Launch]:
        builder = _builder(problem, target)
        (items,) = tile
        rows, outer = describe_rows(builder, problem.x, problem.output)
        builder.define(LARGEST_GROUP=LARGEST_GROUP, APART=1)
        builder.pass_in(REDUCTION_ITEMS=items)
        group = (reduction_group_size(items, rows, target),)
        return [builder.launch(rows * items, group=group, outer=outer, kind=problem.kind, cooperative=True)]


def _lanes(problem: Normalize, target: Target) -> int:
    return target.lanes if problem.output.suits_vectors and problem.x.strides[-1] == 1 else 1


def _builder(problem: Normalize, target: Target) -> LaunchBuilder:
    builder = LaunchBuilder("normalize_rows", target, _lanes(problem, target))
    builder.define(EPSILON=literal(problem.epsilon).code)
    return builder


def _gpu_cycles(problem: Normalize, target: Target, items: int) -> float:
    x = problem.x
    steps = _PASSES * ceil_div(x.shape[-1], items * _lanes(problem, target))
    # Reads are coalesced if several work-items share a contiguous row, or if each takes a strided row of its own.
    is_coalesced = items >= 4 if x.strides[-1] == 1 else items == 1
    moved = 2 * x.size * x.dtype.itemsize * (1 if is_coalesced else 4)
    instructions = _INSTRUCTIONS * steps + (2 * reduction_instructions(items) if items > 1 else 0)
    return target.gpu_cycles(x.size // x.shape[-1] * items, instructions, steps / 4, moved)
