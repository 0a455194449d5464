"""Implicit-GEMM convolution and batched GEMM for GPUs, tiled through local memory.

A tile is the rows and columns of a work-group's block, then the split-K factor. Between them may stand the number of
slices among which the work-group divides K. Unlike split-K, slices need no second launch.
"""

import math
from collections.abc import Sequence
from typing import Any

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, MatMul, WeightGradient
from netconv.kernels.core.target import Target, round_up
from netconv.kernels.core.variant import Tile
from netconv.kernels.gemm.product import K_TILE_VEC4S, ProductVariant, block_items, launch_by_blocks
from netconv.kernels.gemm.product_form import VEC4, Product, ProductProblem, ProductSize

# Each block, with the rows and columns that one work-item sums.
_BLOCKS: dict[Tile, Tile] = {
    (128, 128): (8, 8),
    (128, 64): (8, 4),
    (64, 128): (4, 8),
    (64, 64): (8, 4),
    (128, 32): (8, 4),
    (64, 32): (4, 4),
    (32, 64): (4, 4),
    (32, 32): (4, 4),
    (64, 32, 2): (4, 4),
    (32, 32, 4): (4, 4),
    (16, 32, 8): (4, 4),
}
_FEW_SUMS = 32
# In multiply-adds. Staging a vec4 takes finding it, loading it and writing it to local memory.
_LOCAL_READ, _STAGING, _BARRIERS = 3, 48, 16
_WITHOUT_FAST_LOCAL_MEMORY = 3


def _k_slices(block: Tile) -> int:
    return math.prod(block[2:])


def _items(block: Tile) -> int:
    return math.prod(block) // (_BLOCKS[block][0] * _BLOCKS[block][1])


def _suits_runs(block: Tile) -> bool:
    """Runs take a second set of sums, and slices can only add sums of the operands' type."""
    return math.prod(_BLOCKS[block]) <= _FEW_SUMS and _k_slices(block) == 1


class LocalProduct(ProductVariant):
    templates = ("product_local", "reduce", "reduce_teams")
    blocks: Sequence[Tile] = tuple(_BLOCKS)
    k_tile_vec4s = K_TILE_VEC4S
    # Many sums leave registers for few work-groups, and a barrier then idles the compute unit.
    many_sums_penalty = 1.3

    def shapes(self, target: Target) -> list[Tile]:
        return [
            block
            for block in self.blocks
            if min(target.simd_width, target.largest_group) <= _items(block) <= target.largest_group
            and 4 * self.k_tile_vec4s * VEC4 * (sum(block[:2]) + VEC4) * _k_slices(block) <= target.local_bytes
            and (not self.sums_in_runs or _suits_runs(block))
        ]

    def product(self, problem: ProductProblem, target: Target) -> Product:
        product = super().product(problem, target)
        return product.along_memory() if isinstance(problem, MatMul) and not problem.b.is_constant else product

    def effort(self, size: ProductSize, shape: Tile, target: Target) -> tuple[int, float, float]:
        rows, columns = _BLOCKS[shape]
        k_slices = _k_slices(shape)
        staging = _STAGING * sum(shape[:2]) * k_slices / _items(shape) + _BARRIERS * K_TILE_VEC4S / self.k_tile_vec4s
        instructions = VEC4 * rows * columns * size.multiply_cost + _LOCAL_READ * (rows + columns) + staging
        if not target.prefers_local_memory:
            instructions *= _WITHOUT_FAST_LOCAL_MEMORY
        if rows * columns > _FEW_SUMS:
            instructions *= self.many_sums_penalty
        # Each slice takes its share of the K-tiles, and adding up costs about as much as one more vec4.
        share = (
            (round_up(size.k_vec4s, k_slices * K_TILE_VEC4S) / k_slices + 1) / max(size.k_vec4s, 1)
            if k_slices > 1
            else 1
        )
        return block_items(size, shape, _items(shape), target), instructions * share, share / self.k_tile_vec4s

    def launch(self, builder: LaunchBuilder, size: ProductSize, shape: Tile, split_k: int, **context: Any) -> Launch:
        rows, columns = _BLOCKS[shape]
        builder.define(
            BLOCK_ROWS=shape[0],
            BLOCK_VECTORS=shape[1] // VEC4,
            K_TILE_VEC4S=self.k_tile_vec4s,
            K_SLICES=_k_slices(shape),
        )
        builder.define(TILE_ROWS=rows, TILE_VECTORS=columns // VEC4)
        context["is_lean"] = self.k_tile_vec4s < K_TILE_VEC4S
        return launch_by_blocks(builder, size, shape, _items(shape), split_k, **context)


class LocalConv(LocalProduct):
    name = "conv_local"
    solves = Conv


class LocalGemm(LocalProduct):
    name = "gemm_local"
    solves = MatMul


class LocalWeightGradient(LocalProduct):
    name = "weight_gradient_local"
    solves = WeightGradient


class LeanProduct(LocalProduct):
    """Uses K-tiles of half the length, in a rolled loop. With so few registers, two work-groups fit a compute unit."""

    blocks = ((128, 128),)
    k_tile_vec4s = K_TILE_VEC4S // 2
    many_sums_penalty = 1.2


class LeanConv(LeanProduct):
    name = "conv_local_lean"
    solves = Conv


class LeanGemm(LeanProduct):
    name = "gemm_local_lean"
    solves = MatMul
