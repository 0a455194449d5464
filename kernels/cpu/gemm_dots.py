"""Products with an embedding table on CPU devices, which read its rows as they lie. A tile is rows by columns."""

from collections.abc import Mapping

from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import MatMul
from netconv.kernels.core.sliding import float_refusal
from netconv.kernels.core.target import Target, ceil_div, power_of_two_below
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.cpu.gemm_tiled import TiledGemm
from netconv.kernels.cpu.microkernel import divide_tiles
from netconv.kernels.generic.elementwise import with_unit_stride
from netconv.model.sizes.size import nominal
from netconv.model.types import FLOAT32

_EVEN_DEPTH = 256  # with less, adding up the lanes costs more than storing the table once is worth


class DotGemm(Variant[MatMul]):
    name = "gemm_dots"
    solves = MatMul
    family = "cpu"

    def refusal(self, problem: MatMul, target: Target) -> str | None:
        if not (problem.b.storage.is_looked_up and problem.has_weights and problem.b.strides[-2] == 1):
            return "it takes only the rows of an embedding table"
        return float_refusal(problem.a, problem.output)

    def costs(self, problem: MatMul, target: Target) -> Mapping[Tile, float]:
        rows = min(nominal(problem.output.shape[-2]), 6 if target.registers > 16 else 2)
        columns = min(power_of_two_below((target.registers - 1) // (rows + 1)), target.lanes)
        packed = min(TiledGemm().costs(problem, target).values())
        return {(rows, columns): packed * (3 + _EVEN_DEPTH / problem.a.shape[-1]) / 4}

    def launches(self, problem: MatMul, target: Target, tile: Tile) -> list[Launch]:
        (outer, inner, rows, columns), depth = problem.output.shape, problem.b.shape[-2]
        a, launches = with_unit_stride(problem.a, target, FLOAT32)
        call = Call("gemm_dots", target)
        call.tensor("w", problem.b.at(0, 0).at(0, 0).move(0, 1), ["column"])
        call.tensor("a", a, ["outer", "inner", "row"])
        call.output(problem.output)
        call.width(columns, is_static=True)
        call.fix(DEPTH=depth, DEPTH_TAIL=depth % target.lanes, TILE_COLUMNS=tile[1])
        call.give(INNER=inner, BATCHES=outer * inner)
        sizes = divide_tiles(call, target, (tile[0], 1), rows, depth, ceil_div(columns, target.lanes), outer * inner)
        return [*launches, call.launch(*sizes, outer * inner)]
