"""How the CPU's products and convolutions choose tiles for microkernel.cl, and divide them among work-items.

A tile is `rows` pixels by `vectors` of output channels, held in registers. Each step broadcasts
one input of each row and multiplies it by the next weight vectors.
"""

import math
from dataclasses import replace

import numpy as np

from netconv.ir.sizes.size import is_less, maximum, minimum, select, varies
from netconv.ir.types import Array
from netconv.kernels.core.launch import LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile
from netconv.kernels.core.view import View

# Each row keeps a pointer in a scalar register, and x86 has few.
_MOST_ROWS = 8
_MOST_VECTORS = 5
NOMINAL_ROWS = 840  # divisible by every tile height
_CACHED_WEIGHT_BYTES = 256 * 1024
_FETCHING_TILES = 4  # fewer leave no time to prefetch the next weights, so a work-item then takes one block
_MEMORY_BYTES_PER_CYCLE = 4.5  # for each core


def tile_costs(
    rows: int,
    k: int,
    columns: int,
    target: Target,
    repeats: int = 1,
    most_rows: int = _MOST_ROWS,
    *,
    taps: int = 0,
    has_epilogue: bool = True,
) -> dict[Tile, float]:
    """Estimates the cycles of `repeats` products of [rows, k] by [k, columns], for each tile that fits.

    A kernel that finds its rows anew for each of several `taps` pays for that too.
    """
    shaping_rows = NOMINAL_ROWS if target.sizes_vary and rows > 1 else rows
    costs: dict[Tile, float] = {}
    for vectors in range(1, _MOST_VECTORS + 1):
        for height in range(1, most_rows + 1):
            if (height + 1) * vectors + 1 <= target.registers:
                tile = _tile_cycles(height, vectors, k, taps, has_epilogue, target)
                block = ceil_div(shaping_rows, height) * tile * rows / shaping_rows
                if shaping_rows > _MOST_ROWS:  # fewer rows use each weight once, and wide panels then stream best
                    block += k * vectors**2 * target.cpu_costs.first_load
                costs[height, vectors] = repeats * ceil_div(columns, vectors * target.lanes) * block
    return costs


def _tile_cycles(height: int, vectors: int, k: int, taps: int, has_epilogue: bool, target: Target) -> float:
    each = target.cpu_costs
    # Two multiply-adds or two loads a cycle, each multiply-add taking four. Loads are never quite free.
    step = max(height * vectors / 2, (height + vectors) / 2, 4)
    step += height * each.row_load + vectors * each.weight_load + each.step
    spare_registers = target.registers - (height + 1) * vectors - 1
    if spare_registers == 0:
        step *= 1.03  # a tile that fills every register spills as it stores
    storing = each.crowded_store if has_epilogue and spare_registers < target.registers // 4 else each.sum_store
    return k * step + height * (each.row + taps * each.tap_row + vectors * storing) + each.tile


def fills_tile(count: int, tile_extent: int) -> bool:
    """Whether there are enough rows or pixels for a whole tile at every size that the program may run at."""
    return not varies(count) and count >= tile_extent


def with_weight_traffic(cycles: float, weights: int, target: Target) -> float:
    """Adds the time to fetch the weights from memory, which happens in every run and partly overlaps computing."""
    fetching = weights * target.cpu_costs.weight
    return max(cycles, fetching) + min(cycles, fetching) * target.cpu_costs.unhidden


def favouring_even_shares(costs: dict[Tile, float], k: int, columns: int, target: Target) -> dict[Tile, float]:
    """Ranks a one-row product's tiles by the core with the most blocks.

    The lowest cost stays as it is, since other kernels' estimates leave this out.
    """
    if 4 * k * columns <= _CACHED_WEIGHT_BYTES:  # one core may do it all
        return costs
    widest_share = {tile: ceil_div(columns, target.cores * tile[1] * target.lanes) * tile[1] for tile in costs}
    scale = min(costs.values()) / min(cycles * widest_share[tile] for tile, cycles in costs.items())
    return {tile: cycles * widest_share[tile] * scale for tile, cycles in costs.items()}


def packing_cycles(weights: View, stored: int) -> float:
    """Estimates the cycles of packing `stored` values in each run, which only weights that change need."""
    return 0 if weights.is_constant else 4 * stored / _MEMORY_BYTES_PER_CYCLE


def fill_lanes(problem: Conv, target: Target) -> Conv:
    """Joins groups that are narrower than a vector, with zero weights between them.

    A NaN would cross from one group to the next, so an outlier-safe target keeps them apart.
    """
    outputs, inputs = problem.w.shape[0] // problem.groups, problem.w.shape[-1]
    joined = math.gcd(problem.groups, max(1, target.lanes // outputs))
    is_kept_apart = target.is_outlier_safe and not isinstance(problem, IntegerConv)
    if joined == 1 or inputs == 1 or not problem.w.is_constant or is_kept_apart:
        return problem

    def spread(values: Array) -> Array:
        wide = np.zeros((*values.shape[:-1], joined, inputs), values.dtype)
        channels = np.arange(len(values))
        wide[channels, ..., channels // outputs % joined, :] = values
        return wide.reshape(*values.shape[:-1], joined * inputs)

    w = problem.w.derive(("joined", outputs, joined), (*problem.w.shape[:-1], joined * inputs), spread, problem.w.dtype)
    return replace(problem, w=w, groups=problem.groups // joined)


def divide_tiles(
    builder: LaunchBuilder, target: Target, tile: Tile, rows: int, k: int, blocks: int, batches: int = 1
) -> tuple[int, int]:
    """Gives each work-item a range of rows and of channel blocks. Returns the global size."""
    rows_each, blocks_each = _division(target, tile, rows, k, blocks, batches)
    builder.define(TILE_ROWS=tile[0], TILE_VECTORS=tile[1])
    builder.pass_in(ROWS=rows, ROWS_EACH=rows_each, BLOCKS=blocks, BLOCKS_EACH=blocks_each)
    return ceil_div(rows, rows_each), ceil_div(blocks, blocks_each)


def _division(target: Target, tile: Tile, rows: int, k: int, blocks: int, batches: int) -> tuple[int, int]:
    height, vectors = tile
    tiles = ceil_div(rows, height)
    block_bytes = 4 * maximum(k, 1) * vectors * target.lanes
    # A work-item's weights should stay in cache while its rows stream past, and its rows across its blocks.
    cached_blocks = _CACHED_WEIGHT_BYTES // block_bytes
    blocks_each = maximum(1, minimum(cached_blocks, target.share(blocks, 4096, tiles * batches)))
    tiles_each = target.share(tiles, 4096, ceil_div(blocks, blocks_each) * batches)
    cached_tiles = _CACHED_WEIGHT_BYTES // (16 * maximum(k, 1) * height)
    has_many_blocks = is_less(1, blocks_each)
    tiles_each = select(has_many_blocks, maximum(1, minimum(tiles_each, cached_tiles)), tiles_each)
    takes_one_block = has_many_blocks * is_less(cached_tiles, minimum(tiles, _FETCHING_TILES))
    tiles_each = select(takes_one_block, target.share(tiles, 4096, blocks * batches), tiles_each)
    return tiles_each * height, select(takes_one_block, 1, blocks_each)
