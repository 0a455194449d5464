"""Attention for CPU devices. A tile is the rows whose scores a work-item holds at a time."""

import math
from collections.abc import Mapping

from netconv.ir.sizes.size import nominal
from netconv.kernels.attention.attention import attention_refusal, describe_attention
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Attention
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View

_TILE_ROWS = 6
_JOB_TILES = 4  # tiles that share each panel of keys while it is in cache
_FEW_ROWS = 8  # so few rows do not repay transposing the keys


class RowAttention(Variant[Attention]):
    name = "attention_rows"
    templates = ("attention_rows",)
    solves = Attention
    family = "cpu"

    def refusal(self, problem: Attention, target: Target) -> str | None:
        return attention_refusal(problem)

    def costs(self, problem: Attention, target: Target) -> Mapping[Tile, float]:
        rows = nominal(problem.rows)
        heads = math.prod(map(nominal, problem.k.shape[:-2]))
        tile = _TILE_ROWS if rows > _FEW_ROWS else 1 if heads < target.cores else ceil_div(rows, ceil_div(rows, 4))
        return {(tile,): problem.flops / (2 * target.lanes)}

    def launches(self, problem: Attention, target: Target, tile: Tile) -> list[Launch]:
        builder = LaunchBuilder("attention_rows", target)
        (tile_rows,) = tile
        axes, copies = describe_attention(builder, problem, target, vectors=True)
        *heads, keys, head_size = problem.k.shape
        width = problem.v.shape[-1]
        vectors = target.registers // 8
        value_vectors = min(vectors, ceil_div(width, target.lanes))
        transposes = tile_rows == _TILE_ROWS
        job_tiles = _JOB_TILES if transposes else 1
        pitch = round_up(keys, vectors * target.lanes)
        head_jobs = ceil_div(problem.rows, job_tiles * tile_rows)
        workers, jobs_each = _division(math.prod(heads) * head_jobs, target)
        # For each row its scores and its query, then the panels of keys and of values.
        floats = job_tiles * tile_rows * (pitch + round_up(head_size, target.lanes))
        if transposes:
            floats += pitch * (round_up(head_size, target.lanes) + round_up(width, value_vectors * target.lanes))
        builder.tensor("scratch", View.empty((workers, floats)), ["worker"], written=True)
        builder.define(TILE_ROWS=tile_rows, TILE_VECTORS=vectors, JOB_TILES=job_tiles, VALUE_VECTORS=value_vectors)
        builder.pass_in(PITCH=pitch, HEAD_JOBS=head_jobs, JOBS_EACH=jobs_each)
        return [*copies, builder.launch(workers, heads=axes, transposes=transposes)]


def _division(jobs: int, target: Target) -> tuple[int, int]:
    """Returns the number of work-items, and the jobs of each."""
    jobs_each = ceil_div(jobs, target.workers(jobs))
    return ceil_div(jobs, jobs_each), jobs_each
