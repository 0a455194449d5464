"""Winograd's convolution for CPU devices, alone or with a 2x2 pool.

A tile here is the outputs along one side of a patch, then the rows and vectors of the register tile.
"""

from collections.abc import Mapping
from typing import Any

from netconv.ir.sizes.size import is_less, minimum, select
from netconv.ir.types import FLOAT32, INT32
from netconv.ir.windows import Window
from netconv.kernels.core.fused_convs import ConvPool
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv
from netconv.kernels.core.sliding import float_refusal, zeros
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.core.winograd import Patches, winograd_refusal
from netconv.kernels.elementwise.elementwise import with_unit_stride
from netconv.kernels.gemm.cpu_tiling import fill_lanes, packing_cycles, tile_costs, with_weight_traffic
from netconv.kernels.gemm.operands import FloatOperands, PackedOperands, shorts
from netconv.kernels.gemm.weight_packing import packed, winograd_weights

_TRANSFORM_COST = {4: 1, 5: 1, 6: 1, 7: 1.4}  # by a patch's side, relative to the others
_CACHED_WEIGHT_BYTES = 640 * 1024
_CACHE_LINE = 16  # floats


class WinogradConv(Variant[Conv]):
    name = "conv_winograd"
    templates = ("conv_winograd", "winograd_weights")
    solves = Conv
    family = "cpu"
    fails_on_outliers = True

    def refusal(self, problem: Conv, target: Target) -> str | None:
        if refusal := winograd_refusal(problem, target):
            return refusal
        problem = fill_lanes(problem, target)
        if problem.groups > 1 and problem.w.shape[0] // problem.groups % target.lanes:
            return "its groups must fill whole vectors"
        if problem.groups > 1 and isinstance(problem, IntegerConv) and problem.w.shape[-1] % 2:
            return "with integers, its groups need an even number of input channels"
        return None

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        problem = fill_lanes(problem, target)
        inputs, channels = problem.x.shape[-1], problem.w.shape[0]
        columns = channels // problem.groups
        costs: dict[Tile, float] = {}
        operands = _operands(problem, target)
        for patches in Patches.choices(problem, target):
            vectors_moved = ceil_div(inputs, target.lanes) + ceil_div(channels, target.lanes)
            transforms = patches.count * patches.positions * vectors_moved * _TRANSFORM_COST[patches.side]
            transforms *= target.cpu_costs.transform
            transforms += packing_cycles(problem.w, problem.w.size + patches.weight_count)
            steps = operands.steps(problem.w.shape[-1])
            stored = operands.packed_length(patches.weight_count)
            repeats = patches.positions * problem.groups
            products = tile_costs(patches.count, steps, columns, target, repeats, has_epilogue=False)
            for (rows, vectors), cycles in products.items():
                if problem.groups == 1 or columns % (vectors * target.lanes) == 0:
                    costs[patches.outputs, rows, vectors] = transforms + with_weight_traffic(cycles, stored, target)
        return costs

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        builder = _operands(problem, target).builder("conv_winograd")
        builder.output(problem.output)
        return _launches(builder, problem, target, tile)


class PooledWinogradConv(Variant[ConvPool]):
    name = "conv_winograd_pool"
    templates = ("conv_winograd", "winograd_weights")
    solves = ConvPool
    family = "cpu"
    fails_on_outliers = True

    def refusal(self, problem: ConvPool, target: Target) -> str | None:
        pool = problem.second
        halves = pool.output.shape[2:4] == tuple(extent // 2 for extent in pool.x.shape[2:4])
        is_2x2 = pool.window == Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)).with_rank(3)
        if not (halves and is_2x2 and pool.kind in ("max", "average", "average_with_padding")):
            return "it takes whole 2x2 windows at stride 2"
        return float_refusal(pool.x, pool.output) or WinogradConv().refusal(problem.first, target)

    def costs(self, problem: ConvPool, target: Target) -> Mapping[Tile, float]:
        return {tile: cost for tile, cost in WinogradConv().costs(problem.first, target).items() if tile[0] % 2 == 0}

    def launches(self, problem: ConvPool, target: Target, tile: Tile) -> list[Launch]:
        builder = LaunchBuilder("conv_winograd", target)
        builder.output(problem.output)
        builder.inner_output(problem.first.output)
        builder.width(problem.output.shape[-1], is_static=True, prefix="INNER_")
        return _launches(builder, problem.first, target, tile, kind=problem.second.kind)


def _operands(problem: Conv, target: Target) -> FloatOperands:
    return shorts(problem, target) if isinstance(problem, IntegerConv) else FloatOperands(target)


def _division(patches: Patches, target: Target, rows: int, blocks: int) -> tuple[int, int]:
    """Returns the patches in a chunk, and the number of work-items. Weights that leave the cache need long chunks."""
    is_cached = 4 * _operands(patches.problem, target).packed_length(patches.weight_count) <= _CACHED_WEIGHT_BYTES
    longest = 12 if is_cached else 28 if patches.problem.x.shape[-1] <= 128 else 56
    return _divide_patches(patches.count, longest, rows, blocks, target)


def _divide_patches(count: int, longest: int, rows: int, blocks: int, target: Target) -> tuple[int, int]:
    chunks = ceil_div(count, longest)
    is_uneven = is_less(0, chunks * blocks % target.cores) * is_less(2 * rows, count)
    chunks = select(is_uneven, round_up(chunks, target.cores), chunks)
    chunk = round_up(ceil_div(count, chunks), rows)
    chunks = ceil_div(count, chunk)
    return chunk, minimum(target.workers(chunks), chunks * blocks)


def _launches(builder: LaunchBuilder, problem: Conv, target: Target, tile: Tile, **context: Any) -> list[Launch]:
    problem = fill_lanes(problem, target)
    outputs, rows, vectors = tile
    patches = Patches(problem, outputs)
    panel = vectors * target.lanes
    x, copies = with_unit_stride(problem.x, target)
    operands = _operands(problem, target)
    by_group = (problem.groups, problem.w.shape[0] // problem.groups)
    if isinstance(operands, PackedOperands):
        operands.totals(builder, problem.w.split(0, *by_group), panel)
        w, _ = packed(operands.pack_lanes(patches.whole_weights().split(0, *by_group)), panel, target)
        padding, before = operands.filled(x.shape[-1], x.dtype)
    else:
        w, before = winograd_weights(patches, panel, target)
        padding = zeros(x.shape[-1], x.dtype)
        builder.report_mixing()
    blocks = w.shape[0] * w.shape[1]
    chunk, workers = _division(patches, target, rows, blocks)
    jobs = ceil_div(patches.count, chunk) * blocks
    pitch = operands.packed_length(round_up(x.shape[-1], target.lanes))
    builder.tensor("x", x, "ndhw")
    builder.tensor("w", w, "")
    builder.tensor("zeros", padding, "")
    for name, width in (("inputs", pitch), ("sums", panel)):
        # One line more, or the positions of a patch would all fall in one set of the cache.
        scratch = View.empty(
            (workers, patches.positions, chunk * width + _CACHE_LINE),
            INT32 if isinstance(operands, PackedOperands) else FLOAT32,
        )
        builder.tensor(name, scratch, ["worker", "position"], written=True)
    builder.width(problem.w.shape[0], is_static=True)
    builder.width(x.shape[-1], is_static=True, prefix="INPUT_")
    patches.describe(builder)
    builder.define(TILE_ROWS=rows, TILE_VECTORS=vectors)
    builder.pass_in(CHUNK=chunk, INPUT_PITCH=pitch, BLOCKS=blocks, GROUP_BLOCKS=w.shape[1])
    builder.pass_in(GROUP_INPUTS=operands.packed_length(problem.w.shape[-1]))
    builder.pass_in(JOBS=jobs, JOBS_EACH=ceil_div(jobs, workers))
    return [*copies, *before, builder.launch(workers, **context)]
