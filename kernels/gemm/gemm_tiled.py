"""Matrix products for CPU devices, by register tiles."""

from collections.abc import Mapping

from netconv.ir.sizes.size import found_equal, nominal, varies
from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import MatMul
from netconv.kernels.core.sliding import vector_refusal
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise
from netconv.kernels.gemm.cpu_tiling import (
    NOMINAL_ROWS,
    divide_tiles,
    favouring_even_shares,
    tile_costs,
    with_weight_traffic,
)
from netconv.kernels.gemm.operands import operands_of
from netconv.kernels.gemm.weight_packing import packed

_MANY_ROWS = 32
_LEAST_K = 16


class TiledGemm(Variant[MatMul]):
    name = "gemm_tiled"
    templates = ("gemm_tiled",)
    solves = MatMul
    family = "cpu"

    def refusal(self, problem: MatMul, target: Target) -> str | None:
        return vector_refusal(problem)

    def costs(self, problem: MatMul, target: Target) -> Mapping[Tile, float]:
        outer, inner, rows, columns = problem.output.shape
        if (target.sizes_vary or varies(columns)) and not problem.has_weights:
            columns = 12 * target.lanes  # fills every tile width, so that the choice does not follow the size
        operands = operands_of(problem, target)
        k = problem.a.shape[-1]
        costs = tile_costs(rows, operands.steps(k), columns, target, outer * inner)
        if problem.has_weights and target.sizes_vary:  # a prompt and its steps then share one packing
            nominal = tile_costs(NOMINAL_ROWS, operands.steps(k), columns, target)
            _, vectors = min(nominal, key=nominal.__getitem__)
            costs = {tile: cycles for tile, cycles in costs.items() if tile[1] == vectors}
        length = operands.packed_length(k)
        costs = {tile: with_weight_traffic(cycles, length * columns, target) for tile, cycles in costs.items()}
        if problem.has_weights and not target.sizes_vary and outer * inner * rows == 1:
            return favouring_even_shares(costs, length, columns, target)
        return costs

    def launches(self, problem: MatMul, target: Target, tile: Tile) -> list[Launch]:
        outer, inner, rows, columns = problem.output.shape
        operands = operands_of(problem, target)
        k = operands.packed_length(problem.a.shape[-1])
        panel = tile[1] * target.lanes
        blocks = ceil_div(columns, panel)
        builder = operands.builder("gemm_tiled")
        launches = operands.inputs(builder, "a", problem.a, ["outer", "inner", "row"])
        if problem.has_weights or _is_worth_packing(problem):
            b = operands.weights(builder, problem.b.at(0, 0).slice(0, 0, 1).move(-1, 1), panel)
            b, packing = packed(b, panel, target)
            launches += packing
            b = b.broadcast((outer, inner, blocks, k, panel))
            builder.tensor("w", b, ["outer", "inner", "block"])
            builder.define(w_k=panel)
        else:
            b, copies = _whole_panels(problem.b, blocks * panel, target)
            launches += copies
            builder.tensor("w", b, ["outer", "inner", "k"])
            builder.define(w_block=panel)
        builder.output(problem.output)
        builder.width(columns, is_static=problem.has_weights or not (target.sizes_vary or varies(columns)))
        builder.pass_in(K=k, INNER=inner, BATCHES=outer * inner)
        sizes = divide_tiles(builder, target, tile, rows, k, blocks, outer * inner)
        waits_for_memory = problem.has_weights and not target.has_cached_weights
        return [*launches, builder.launch(*sizes, outer * inner, waits_for_memory=waits_for_memory)]


def _is_worth_packing(problem: MatMul) -> bool:
    """Whether a computed b multiplies enough rows to repay packing it, as a weight does in training."""
    is_fixed = problem.shares_b and not any(map(varies, problem.b.shape[2:])) and min(problem.b.shape[2:]) > 0
    return is_fixed and nominal(problem.output.shape[-2]) >= _MANY_ROWS and problem.b.shape[-2] >= _LEAST_K


def _whole_panels(b: View, width: int, target: Target) -> tuple[View, list[Launch]]:
    """Returns a computed b with its rows padded to whole panels, and the copy that this takes, if any.

    The padding is not initialized, since the results for columns past N are never stored.
    """
    if b.strides[-1] == 1 and found_equal(b.shape[-1] - width, 0):
        return b, []
    distinct = b.distinct(axes=(0, 1))
    padded = View.empty((*distinct.shape[:-1], width)).slice(-1, 0, b.shape[-1])
    return padded.broadcast(b.shape), [elementwise(Output(padded).of(distinct), target)]
