"""Attention for GPUs. A tile is the rows that a work-group takes, then its work-items."""

import math
from collections.abc import Mapping

from netconv.ir.sizes.size import nominal
from netconv.ir.types import FLOAT16
from netconv.kernels.attention.attention import attention_refusal, describe_attention
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Attention
from netconv.kernels.core.sliding import half_arithmetic_refusal
from netconv.kernels.core.target import HALF_MULTIPLY_COST, Target, ceil_div, power_of_two_below
from netconv.kernels.core.variant import Tile, Variant

_LARGEST_HEAD = 256  # a work-item keeps its columns in registers, and a group its queries in local memory


class CooperativeAttention(Variant[Attention]):
    name = "attention_teams"
    templates = ("attention_teams",)
    solves = Attention
    family = "gpu"

    def refusal(self, problem: Attention, target: Target) -> str | None:
        refusal = attention_refusal(problem)
        if not refusal and self.multiplies_half:
            refusal = half_arithmetic_refusal(problem.q, target)
            refusal = refusal or (None if problem.k.dtype == FLOAT16 else "it takes keys that are stored as half")
        if not refusal and max(problem.q.shape[-1], problem.v.shape[-1]) > _LARGEST_HEAD:
            return f"it takes heads of up to {_LARGEST_HEAD} channels"
        return refusal

    def costs(self, problem: Attention, target: Target) -> Mapping[Tile, float]:
        *heads, keys, head_size = map(nominal, problem.k.shape)
        rows = nominal(problem.rows)
        costs: dict[Tile, float] = {}
        for items in {min(size, power_of_two_below(target.largest_group)) for size in (64, 128)}:
            for tile_rows in (1, 4, 8):
                groups = math.prod(heads) * ceil_div(rows, tile_rows)
                iterations = ceil_div(keys, items)
                scores = 2 * head_size * (HALF_MULTIPLY_COST if self.multiplies_half else 1)
                instructions = (1.25 * tile_rows + 2) * (scores + items * ceil_div(problem.v.shape[-1], items))
                moved = 4 * math.prod(heads) * keys * (head_size + problem.v.shape[-1])
                costs[tile_rows, items] = target.gpu_cycles(
                    groups * items, iterations * instructions, 4 * iterations, moved
                )
        return costs

    def launches(self, problem: Attention, target: Target, tile: Tile) -> list[Launch]:
        builder = LaunchBuilder("attention_teams", target)
        if self.multiplies_half:
            builder.multiply_in_half()
        tile_rows, items = tile
        axes, copies = describe_attention(builder, problem, target, vectors=False)
        tiles = ceil_div(problem.rows, tile_rows)
        builder.define(
            TILE_ROWS=tile_rows, REDUCTION_ITEMS=items, APART=1, COLUMNS_EACH=ceil_div(problem.v.shape[-1], items)
        )
        builder.pass_in(TILES=tiles)
        return [*copies, builder.launch(math.prod(problem.k.shape[:-2]) * tiles * items, group=(items,), heads=axes)]
