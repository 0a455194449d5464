"""Half convolutions and matrix products on NVIDIA's tensor cores, which sum in float32.

A tile is the rows and columns of a work-group's block, then the split-K factor.
"""

import math
from typing import Any

import numpy as np

from netconv.ir.sizes.size import found_equal
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, MatMul, WeightGradient
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile
from netconv.kernels.core.view import View
from netconv.kernels.gemm.product import ProductVariant, block_items, launch_by_blocks
from netconv.kernels.gemm.product_form import ProductProblem, ProductSize
from netconv.kernels.gemm.product_operands import half_refusal

_WARP = 32
_CHUNK = 8  # the halves in one copy of 16 bytes
_K_TILE_BYTES = 64  # of one row or column
_MOST_STAGES = 4
_RESERVED_BYTES = 64  # of local memory, since a driver may add a few to a kernel's own
# Each block, with the rows and columns that one warp sums.
_BLOCKS: dict[Tile, Tile] = {
    (128, 128): (64, 32),
    (128, 64): (64, 32),
    (64, 128): (32, 64),
    (128, 32): (32, 32),
    (64, 64): (32, 32),
    (64, 32): (16, 32),
    (32, 64): (16, 32),
    (32, 32): (16, 16),
    (16, 64): (16, 16),
}


def _items(block: Tile) -> int:
    return _WARP * math.prod(block) // math.prod(_BLOCKS[block])


def _stages(block: Tile, target: Target) -> int:
    return min((target.local_bytes - _RESERVED_BYTES) // (_K_TILE_BYTES * sum(block)), _MOST_STAGES)


class TensorProduct(ProductVariant):
    templates = ("product_tensor", "reduce", "reduce_teams")

    def shapes(self, target: Target) -> list[Tile]:
        return [block for block in _BLOCKS if _items(block) <= target.largest_group and _stages(block, target) > 1]

    def refusal(self, problem: ProductProblem, target: Target) -> str | None:
        assert not isinstance(problem, WeightGradient)
        if not target.has_tensor_cores:
            return "the device has no tensor cores"
        if refusal := half_refusal(problem) or super().refusal(problem, target):
            return refusal
        a = self.product(problem, target).a
        if a.shape[-1] % _CHUNK or not found_equal(a.strides[-1], 1) or not a.aligns(_CHUNK):
            return f"it takes inputs whose channels are contiguous, in multiples of {_CHUNK}"
        return None

    def pack(self, b: View, target: Target) -> tuple[View, list[Launch]]:
        by_column = b.distinct(axes=(0, 1)).move(-1, 2)
        shape = (*by_column.shape[:3], math.prod(by_column.shape[3:]))
        matrix = by_column.derive("by column", shape, np.ascontiguousarray, b.dtype).move(2, -1)
        return matrix.broadcast((*b.shape[:2], *matrix.shape[2:])), []

    def effort(self, size: ProductSize, shape: Tile, target: Target) -> tuple[int, float, float]:
        rows, columns = _BLOCKS[shape]
        instructions = rows * columns / 100 + (rows + columns) / 16 + 8 * sum(shape) / _items(shape)
        return block_items(size, shape, _items(shape), target), instructions, 1 / 8 / (_stages(shape, target) - 1)

    def launch(self, builder: LaunchBuilder, size: ProductSize, shape: Tile, split_k: int, **context: Any) -> Launch:
        rows, columns = _BLOCKS[shape]
        builder.define(BLOCK_ROWS=shape[0], BLOCK_COLUMNS=shape[1], WARP_ROWS=rows, WARP_COLUMNS=columns)
        builder.define(TILE_ROWS=rows // 8, TILE_VECTORS=columns // 16, STAGES=_stages(shape, builder.target))
        return launch_by_blocks(builder, size, shape, _items(shape), split_k, **context)


class TensorConv(TensorProduct):
    name = "conv_tensor"
    solves = Conv


class TensorGemm(TensorProduct):
    name = "gemm_tensor"
    solves = MatMul
