"""Winograd's convolution for CPU devices: F(4, 3), F(2, 3) and F(2, 5), alone or with a 2x2 pool.

A tile here is the outputs along one side of a patch, then the rows and vectors of the register tile.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from netconv.kernels.elementwise import with_unit_stride
from netconv.kernels.formula import literal
from netconv.kernels.launch import Call, Launch
from netconv.kernels.problems import Conv, ConvPool
from netconv.kernels.register_tile import fill_lanes, pack_weights, tile_costs, with_weight_traffic
from netconv.kernels.sliding import describe_window, is_planar, packing_refusal, zeros
from netconv.kernels.target import Target, ceil_div
from netconv.kernels.variant import Tile, Variant
from netconv.kernels.view import View
from netconv.model.types import Array, Shape
from netconv.model.windows import Window

# These round about three times less than the textbook's 1 and 2, and their powers are exact in float32.
_A, _B = 0.625, 1.5
_POINTS = {4: (0, 1, -1), 6: (0, _A, -_A, _B, -_B)}
_OUTPUTS: dict[Shape, Shape] = {(1, 3, 3): (4, 2), (1, 5, 5): (2,)}
_TRANSFORM_CYCLES = 4.0  # for each vector that a transform reads
_CACHED_WEIGHT_BYTES = 640 * 1024
_CACHE_LINE = 16  # floats


@dataclass(frozen=True)
class _Tiling:
    problem: Conv
    target: Target
    outputs: int

    @property
    def side(self) -> int:
        return self.outputs + self.problem.window.size[-1] - 1

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, _, height, width, _ = self.problem.output.shape
        return batch, ceil_div(height, self.outputs), ceil_div(width, self.outputs)

    @property
    def weights(self) -> int:
        return self.side**2 * self.problem.w.shape[0] * self.problem.w.shape[-1]

    def division(self, rows: int, blocks: int) -> tuple[int, int]:
        """Patches in a chunk, and work-items. Weights that do not stay in cache need long chunks to pay."""
        patches = math.prod(self.grid)
        longest = 12 if 4 * self.weights <= _CACHED_WEIGHT_BYTES else 28 if self.problem.x.shape[-1] <= 128 else 56
        chunks = ceil_div(patches, longest)
        if chunks * blocks % self.target.cores and patches > 2 * rows:
            chunks = ceil_div(chunks, self.target.cores) * self.target.cores
        chunk = ceil_div(ceil_div(patches, chunks), rows) * rows
        chunks = ceil_div(patches, chunk)
        return chunk, min(self.target.workers(chunks), chunks * blocks)


class WinogradConv(Variant[Conv]):
    name = "conv_winograd"
    solves = Conv
    family = "cpu"

    def refusal(self, problem: Conv, target: Target) -> str | None:
        window = problem.window
        if window.size not in _OUTPUTS or {*window.strides, *window.dilations} != {1} or not is_planar(problem):
            return "it takes 3x3 and 5x5 filters at stride 1, without dilation"
        if refusal := packing_refusal(problem):
            return refusal
        problem = fill_lanes(problem, target)
        if problem.groups > 1 and problem.w.shape[0] // problem.groups % target.lanes:
            return "its groups must fill whole vectors"
        return None

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        problem = fill_lanes(problem, target)
        columns, inputs, channels = problem.w.shape[0] // problem.groups, problem.x.shape[-1], problem.w.shape[0]
        costs: dict[Tile, float] = {}
        for outputs in _OUTPUTS[problem.window.size]:
            tiling = _Tiling(problem, target, outputs)
            patches, positions = math.prod(tiling.grid), tiling.side**2
            vectors_moved = ceil_div(inputs, target.lanes) + ceil_div(channels, target.lanes)
            transforms = _TRANSFORM_CYCLES * patches * positions * vectors_moved
            products = tile_costs(patches, problem.w.shape[-1], columns, target, positions * problem.groups)
            for (rows, vectors), cycles in products.items():
                if problem.groups == 1 or columns % (vectors * target.lanes) == 0:
                    costs[outputs, rows, vectors] = transforms + with_weight_traffic(cycles, tiling.weights)
        return costs

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        call = Call("conv_winograd", target)
        call.output(problem.output)
        return _launches(call, problem, target, tile)


class PooledWinogradConv(Variant[ConvPool]):
    name = "conv_winograd_pool"
    solves = ConvPool
    family = "cpu"

    def refusal(self, problem: ConvPool, target: Target) -> str | None:
        pool = problem.second
        halves = pool.output.shape[2:4] == tuple(extent // 2 for extent in pool.x.shape[2:4])
        is_2x2 = pool.window == Window((2, 2), (2, 2), (1, 1), (0, 0), (0, 0)).with_rank(3)
        if not (halves and is_2x2 and pool.kind in ("max", "average", "average_with_padding")):
            return "it takes whole 2x2 windows at stride 2"
        return (
            WinogradConv().refusal(problem.first, target)
            if pool.output.suits_vectors
            else "it computes in float32 only"
        )

    def costs(self, problem: ConvPool, target: Target) -> Mapping[Tile, float]:
        return WinogradConv().costs(problem.first, target)

    def launches(self, problem: ConvPool, target: Target, tile: Tile) -> list[Launch]:
        call = Call("conv_winograd", target)
        call.output(problem.output)
        call.inner_output(problem.first.output)
        call.width(problem.output.shape[-1], is_static=True, prefix="INNER_")
        return _launches(call, problem.first, target, tile, kind=problem.second.kind)


def _launches(call: Call, problem: Conv, target: Target, tile: Tile, **context: str) -> list[Launch]:
    problem = fill_lanes(problem, target)
    outputs, rows, vectors = tile
    tiling, panel = _Tiling(problem, target, outputs), vectors * target.lanes
    x, copies = with_unit_stride(problem.x, target)
    w = _transformed_weights(problem, tiling.side, panel)
    blocks, patches = w.shape[0] * w.shape[1], math.prod(tiling.grid)
    chunk, workers = tiling.division(rows, blocks)
    jobs = ceil_div(patches, chunk) * blocks
    pitch = ceil_div(x.shape[-1], target.lanes) * target.lanes
    call.tensor("x", x, "ndhw")
    call.tensor("w", w, "")
    call.tensor("zeros", zeros(x.shape[-1]), "")
    for name, width in (("inputs", pitch), ("sums", panel)):
        # One line more, or the positions of a patch would all fall in one set of the cache.
        scratch = View.empty((workers, tiling.side**2, chunk * width + _CACHE_LINE))
        call.tensor(name, scratch, ["worker", "position"], written=True)
    call.width(problem.w.shape[0], is_static=True)
    call.width(x.shape[-1], is_static=True, prefix="INPUT_")
    describe_window(call, problem)
    call.fix(
        TILE_ROWS=rows, TILE_VECTORS=vectors, OUTS=outputs, SIDE=tiling.side, A=literal(_A).code, B=literal(_B).code
    )
    call.give(PATCHES=patches, PATCHES_H=tiling.grid[1], PATCHES_W=tiling.grid[2], CHUNK=chunk, INPUT_PITCH=pitch)
    call.give(BLOCKS=blocks, GROUP_BLOCKS=w.shape[1], GROUP_INPUTS=problem.w.shape[-1])
    call.give(JOBS=jobs, JOBS_EACH=ceil_div(jobs, workers))
    return [*copies, call.launch(workers, **context)]


def _transformed_weights(problem: Conv, side: int, panel: int) -> View:
    """[group, block, position, input channel, panel]."""
    taps, inputs = problem.w.shape[-2:]
    packed = pack_weights(problem.w.split(0, problem.groups, problem.w.shape[0] // problem.groups), panel)

    def transform(values: Array) -> Array:
        points = _POINTS[side]
        lagrange = [[p**k / math.prod(p - q for q in points if q != p) for k in range(taps)] for p in points]
        matrix = np.array([*lagrange, np.eye(taps)[-1]])
        return np.asarray(np.kron(matrix, matrix).astype(np.float32) @ values.reshape(-1, taps**2, inputs * panel))

    return packed.derive(("winograd", side, taps), (*packed.shape[:2], side**2, inputs, panel), transform)
