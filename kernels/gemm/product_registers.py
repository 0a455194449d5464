"""Convolution and batched GEMM for GPUs whose local memory is no faster than their caches, and for thin products.

A tile is the rows and columns that one work-item sums, then the split-K factor.
"""

from collections.abc import Mapping
from typing import Any

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, MatMul
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile
from netconv.kernels.gemm.product import ProductVariant
from netconv.kernels.gemm.product_form import VEC4, ProductProblem, ProductSize

_SUMS_THAT_FIT_TWICE = 16  # in few registers
_WHEN_SPILLING = 2


class RegisterProduct(ProductVariant):
    templates = ("product_registers", "reduce", "reduce_teams")

    def shapes(self, target: Target) -> list[Tile]:
        return [(4, 8), (2, 16), (8, 4), (2, 8), (4, 4), (2, 4), (1, 4)]

    def effort(self, size: ProductSize, shape: Tile, target: Target) -> tuple[int, float, float]:
        rows, columns = shape
        load = target.load_cost
        items = size.products * ceil_div(size.rows, rows) * ceil_div(size.columns, columns)
        return items, VEC4 * rows * columns * size.multiply_cost + load * (rows + columns), 1

    def costs(self, problem: ProductProblem, target: Target) -> Mapping[Tile, float]:
        costs = dict(super().costs(problem, target))
        # Runs take a second set of sums, and a window takes each row's place in the image.
        if target.has_few_registers and self.sums_in_runs and self.product(problem, target).windowed:
            for tile in costs:
                if tile[0] * tile[1] > _SUMS_THAT_FIT_TWICE:
                    costs[tile] *= _WHEN_SPILLING
        return costs

    def launch(self, builder: LaunchBuilder, size: ProductSize, shape: Tile, split_k: int, **context: Any) -> Launch:
        builder.define(TILE_ROWS=shape[0], TILE_VECTORS=shape[1] // VEC4)
        extents = ceil_div(size.columns, shape[1]), ceil_div(size.rows, shape[0]), size.products * split_k
        return builder.launch(*extents, **context)


class RegisterConv(RegisterProduct):
    name = "conv_registers"
    solves = Conv


class RegisterGemm(RegisterProduct):
    name = "gemm_registers"
    solves = MatMul
