"""Attention for GPUs. A tile is the rows that a work-group takes, then its work-items."""

import math
from collections.abc import Mapping

from netconv.ir.sizes.size import nominal
from netconv.kernels.attention.attention import attention_refusal, describe_attention
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Attention
from netconv.kernels.core.target import Target, ceil_div, power_of_two_below
from netconv.kernels.core.variant import Tile, Variant

_MOST_DEPTH = 256  # a work-item keeps its columns in registers, and a group its queries in local memory


class TeamAttention(Variant[Attention]):
    name = "attention_teams"
    solves = Attention
    family = "gpu"

    def refusal(self, problem: Attention, target: Target) -> str | None:
        refusal = attention_refusal(problem)
        if not refusal and max(problem.q.shape[-1], problem.v.shape[-1]) > _MOST_DEPTH:
            return f"it takes heads of up to {_MOST_DEPTH} channels"
        return refusal

    def costs(self, problem: Attention, target: Target) -> Mapping[Tile, float]:
        *heads, keys, depth = map(nominal, problem.k.shape)
        rows, costs = nominal(problem.rows), dict[Tile, float]()
        for team in {min(size, power_of_two_below(target.largest_group)) for size in (64, 128)}:
            for tile_rows in (1, 4, 8):
                groups, turns = math.prod(heads) * ceil_div(rows, tile_rows), ceil_div(keys, team)
                each_turn = (1.25 * tile_rows + 2) * (2 * depth + team * ceil_div(problem.v.shape[-1], team))
                moved = 4 * math.prod(heads) * keys * (depth + problem.v.shape[-1])
                costs[tile_rows, team] = target.gpu_cycles(groups * team, turns * each_turn, 4 * turns, moved)
        return costs

    def launches(self, problem: Attention, target: Target, tile: Tile) -> list[Launch]:
        call, (tile_rows, team) = LaunchBuilder("attention_teams", target), tile
        axes, copies = describe_attention(call, problem, target, vectors=False)
        tiles = ceil_div(problem.rows, tile_rows)
        call.fix(TILE_ROWS=tile_rows, TEAM=team, APART=1, COLUMNS_EACH=ceil_div(problem.v.shape[-1], team))
        call.give(TILES=tiles)
        return [*copies, call.launch(math.prod(problem.k.shape[:-2]) * tiles * team, group=(team,), heads=axes)]
