"""Implicit-GEMM convolution and batched GEMM for GPUs, tiled through local memory.

A tile is the rows and columns of a work-group's block, then the splits.
"""

from typing import Any

from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import Conv, MatMul
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile
from netconv.kernels.gpu.product import QUAD, SLAB_QUADS, ProductVariant, Size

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
}
# In multiply-adds. Staging a quad takes finding it, loading it and writing it to local memory.
_LOCAL_READ, _STAGING, _BARRIERS = 4, 24, 8
_WITHOUT_FAST_LOCAL_MEMORY = 2


def _items(block: Tile) -> int:
    return block[0] * block[1] // (_BLOCKS[block][0] * _BLOCKS[block][1])


class LocalProduct(ProductVariant):
    template = "product_local"

    def shapes(self, target: Target) -> list[Tile]:
        return [
            block
            for block in _BLOCKS
            if min(target.simd_width, target.largest_group) <= _items(block) <= target.largest_group
            and 4 * SLAB_QUADS * QUAD * (sum(block) + QUAD) <= target.local_bytes
        ]

    def effort(self, size: Size, shape: Tile, target: Target) -> tuple[int, float, float]:
        rows, columns = _BLOCKS[shape]
        groups = size.products * ceil_div(size.rows, shape[0]) * ceil_div(size.columns, shape[1])
        staging = _STAGING * sum(shape) / _items(shape) + _BARRIERS
        instructions = QUAD * rows * columns + _LOCAL_READ * (rows + columns) + staging
        if not target.prefers_local_memory:
            instructions *= _WITHOUT_FAST_LOCAL_MEMORY
        # Groups come in waves, and the last one leaves some units idle.
        waves = round_up(groups, target.cores) if groups > target.cores else groups
        return waves * _items(shape), instructions, 1 / SLAB_QUADS

    def launch(self, call: Call, size: Size, shape: Tile, splits: int, **context: Any) -> Launch:
        (rows, columns), across = _BLOCKS[shape], ceil_div(size.columns, shape[1])
        call.fix(BLOCK_ROWS=shape[0], BLOCK_VECTORS=shape[1] // QUAD, SLAB_QUADS=SLAB_QUADS)
        call.fix(TILE_ROWS=rows, TILE_VECTORS=columns // QUAD)
        call.give(BLOCKS_ACROSS=across)
        items = ceil_div(size.rows, shape[0]) * across * _items(shape)
        return call.launch(items, 1, size.products * splits, group=(_items(shape), 1, 1), **context)


class LocalConv(LocalProduct):
    name = "conv_local"
    solves = Conv


class LocalGemm(LocalProduct):
    name = "gemm_local"
    solves = MatMul
