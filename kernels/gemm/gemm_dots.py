"""Products for CPU devices that read the second factor unpacked, such as an embedding table or a cache of keys.

Each result is a dot product along K. A tile is rows by columns.
"""

from collections.abc import Mapping

from netconv.ir.sizes.size import found_equal, nominal, varies
from netconv.ir.types import FLOAT32
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import MatMul
from netconv.kernels.core.sliding import float_refusal
from netconv.kernels.core.target import Target, ceil_div, power_of_two_below
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.elementwise.elementwise import with_unit_stride
from netconv.kernels.gemm.cpu_tiling import divide_tiles
from netconv.kernels.gemm.gemm_tiled import TiledGemm

_FEW_ROWS = 31
_TRANSPOSING = 16  # gemm_tiled first copies a computed factor, which takes as long as this many rows
_BREAK_EVEN_K = 256  # with a smaller K, adding up the lanes costs more than an unpacked table saves


class DotGemm(Variant[MatMul]):
    name = "gemm_dots"
    templates = ("gemm_dots",)
    solves = MatMul
    family = "cpu"

    def refusal(self, problem: MatMul, target: Target) -> str | None:
        b = problem.b
        is_table = problem.has_weights and problem.b.storage.is_looked_up
        is_seldom_read = (
            not b.is_constant and nominal(problem.output.shape[-2]) <= _FEW_ROWS and not varies(b.shape[-2])
        )
        if not (is_table or is_seldom_read) or not found_equal(b.strides[-2], 1):
            return "it takes only an embedding table, or a computed factor that multiplies few rows"
        return float_refusal(problem.a, problem.output)

    def costs(self, problem: MatMul, target: Target) -> Mapping[Tile, float]:
        rows = min(nominal(problem.output.shape[-2]), 6 if target.registers > 16 else 2)
        columns = min(power_of_two_below((target.registers - 1) // (rows + 1)), target.lanes)
        packed = min(TiledGemm().costs(problem, target).values())
        saving = 1 if problem.has_weights else 1 + _TRANSPOSING / max(nominal(problem.output.shape[-2]), 1)
        return {(rows, columns): packed * (3 + _BREAK_EVEN_K / max(problem.a.shape[-1], 1)) / 4 / saving}

    def launches(self, problem: MatMul, target: Target, tile: Tile) -> list[Launch]:
        outer, inner, rows, columns = problem.output.shape
        k = problem.b.shape[-2]
        a, launches = with_unit_stride(problem.a, target, FLOAT32)
        builder = LaunchBuilder("gemm_dots", target)
        builder.tensor("w", problem.b.move(-2, -1), ["outer", "inner", "column"])
        builder.tensor("a", a, ["outer", "inner", "row"])
        builder.output(problem.output)
        builder.width(columns, is_static=problem.has_weights or not (target.sizes_vary or varies(columns)))
        builder.define(K=k, K_TAIL=k % target.lanes, TILE_COLUMNS=tile[1])
        builder.pass_in(INNER=inner, BATCHES=outer * inner)
        sizes = divide_tiles(builder, target, (tile[0], 1), rows, k, ceil_div(columns, target.lanes), outer * inner)
        return [*launches, builder.launch(*sizes, outer * inner)]
