"""Attention for CPU devices. A tile is the rows whose scores a work-item holds at a time."""

import math
from collections.abc import Mapping

from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import Attention
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.generic.attention import attention_refusal, describe_attention
from netconv.model.sizes.size import at_each_size, nominal

_TILE_ROWS = 6
_FEW_ROWS = 8  # do not pay for transposing the keys


class RowAttention(Variant[Attention]):
    name = "attention_rows"
    solves = Attention
    family = "cpu"

    def refusal(self, problem: Attention, target: Target) -> str | None:
        return attention_refusal(problem)

    def costs(self, problem: Attention, target: Target) -> Mapping[Tile, float]:
        rows, heads = nominal(problem.rows), math.prod(map(nominal, problem.k.shape[:-2]))
        tile = _TILE_ROWS if rows > _FEW_ROWS else 1 if heads < target.cores else ceil_div(rows, ceil_div(rows, 4))
        return {(tile,): problem.flops / (2 * target.lanes)}

    def launches(self, problem: Attention, target: Target, tile: Tile) -> list[Launch]:
        call, (tile_rows,) = Call("attention_rows", target), tile
        axes, copies = describe_attention(call, problem, target, vectors=True)
        *heads, keys, depth = problem.k.shape
        vectors, transposes = target.registers // 8, tile_rows == _TILE_ROWS
        pitch, tiles = round_up(keys, vectors * target.lanes), ceil_div(problem.rows, tile_rows)
        workers, jobs_each = _division(math.prod(heads) * tiles, target)
        # For each row its scores and its query, then the transposed keys.
        floats = tile_rows * (pitch + round_up(depth, target.lanes)) + transposes * pitch * round_up(
            depth, target.lanes
        )
        call.tensor("scratch", View.empty((workers, floats)), ["worker"], written=True)
        call.fix(TILE_ROWS=tile_rows, TILE_VECTORS=vectors)
        call.fix(VALUE_VECTORS=min(vectors, ceil_div(problem.v.shape[-1], target.lanes)))
        call.give(PITCH=pitch, TILES=tiles, JOBS_EACH=jobs_each)
        return [*copies, call.launch(workers, heads=axes, transposes=transposes)]


@at_each_size
def _division(jobs: int, target: Target) -> tuple[int, int]:
    """The work-items, and the jobs of each."""
    jobs_each = ceil_div(jobs, target.workers(jobs))
    return ceil_div(jobs, jobs_each), jobs_each
