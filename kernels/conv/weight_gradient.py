"""The gradient of a convolution's weights: the sum over all pixels of each tap's input times the output's gradient."""

import math
from collections.abc import Mapping
from dataclasses import replace

from netconv.ir.sizes.size import nominal
from netconv.ir.types import FLOAT32
from netconv.kernels.core.formula import Output, literal
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import WeightGradient
from netconv.kernels.core.sliding import describe_window
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise, with_unit_stride
from netconv.kernels.reduce.partial_sums import added_up, adding_cycles, parts_for

_CHUNK_BYTES = 32 * 1024  # of the output's gradient, which stay in a CPU's first cache
_CACHE_LINE = 16  # floats
_MOST_TAPS_ACROSS = 16
_LEAST_GPU_PIXELS = 64  # in each part


class TiledWeightGradient(Variant[WeightGradient]):
    """A tile is rows, which are taps and input channels, by vectors of output channels."""

    name = "weight_gradient"
    templates = ("weight_gradient", "reduce", "reduce_teams")
    solves = WeightGradient

    def costs(self, problem: WeightGradient, target: Target) -> Mapping[Tile, float]:
        rows, columns = _matrix(problem)
        if target.family == "gpu":
            return {tile: _gpu_cycles(problem, target, *tile) for tile in ((8, 2), (8, 1), (4, 1))}
        tiles = [(h, v) for h in (2, 3, 4, 6, 8) for v in (1, 2, 3, 4) if (h + 1) * v < target.registers]
        return {
            (height, vectors): problem.groups
            * problem.pixels
            * ceil_div(rows, height)
            * ceil_div(columns, vectors * target.lanes)
            * (max(height * vectors / 2, (height + vectors) / 2, 4) + (height + 2 * vectors) / 8)
            for height, vectors in tiles
        }

    def launches(self, problem: WeightGradient, target: Target, tile: Tile) -> list[Launch]:
        rows, columns = _matrix(problem)
        panel = tile[1] * target.lanes
        on_cpu = target.family == "cpu"
        x, copies = _padded(problem, target)
        dy, more = with_unit_stride(problem.dy, target, FLOAT32)
        blocks = problem.groups * ceil_div(columns, panel)
        row_groups = 1 if on_cpu else ceil_div(rows, tile[0])
        chunk = _CHUNK_BYTES // (4 * panel) if on_cpu else 1024
        parts = parts_for(problem.pixels, blocks * row_groups, chunk if on_cpu else _LEAST_GPU_PIXELS, target)
        if on_cpu and nominal(problem.pixels) < rows * 8:  # a part's sums cost more than an even load gains
            parts = min(parts, target.cores // math.gcd(target.cores, blocks))
        partial = View.empty((parts, rows, problem.groups, columns))
        builder = LaunchBuilder("weight_gradient", target)
        builder.tensor("x", x, "ndhw")
        builder.tensor("dy", dy, "ndhw", shifted=problem.groups > 1)
        builder.tensor("sums", partial, ["part", "row", "group"], written=True)
        if on_cpu:
            builder.tensor("w", View.empty((parts * blocks, chunk * panel)), ["item"], written=True)
        describe_window(builder, replace(problem.forward, x=x))
        builder.width(columns, is_static=True)
        builder.define(TILE_ROWS=tile[0], TILE_VECTORS=tile[1], CHUNK=chunk)
        builder.pass_in(ROWS=rows, ROWS_EACH=ceil_div(rows, row_groups * tile[0]) * tile[0], BLOCKS=blocks, PARTS=parts)
        builder.pass_in(GROUP_INPUTS=problem.output.shape[-2], GROUP_BLOCKS=ceil_div(columns, panel))
        builder.pass_in(PIXELS=problem.pixels, PIXELS_EACH=ceil_div(problem.pixels, parts))
        sums = partial.reshape((parts, *problem.output.shape))
        return [
            *copies,
            *more,
            builder.launch(blocks, row_groups, parts, packs=on_cpu),
            *added_up(sums, problem.output, target),
        ]


def _matrix(problem: WeightGradient) -> tuple[int, int]:
    """Returns the rows and columns of each group's gradient."""
    return math.prod(problem.output.shape[:-1]), problem.output.shape[-1] // problem.groups


def _gpu_cycles(problem: WeightGradient, target: Target, height: int, vectors: int) -> float:
    rows, columns = _matrix(problem)
    items = problem.groups * ceil_div(rows, height) * ceil_div(columns, vectors * target.lanes)
    parts = parts_for(problem.pixels, items, _LEAST_GPU_PIXELS, target)
    steps = ceil_div(problem.pixels, parts)
    instructions = height * vectors * target.lanes + target.load_cost * (height + vectors)
    results = problem.output.view.size
    moved = 4 * (problem.x.size + problem.dy.size + parts * results)
    return target.gpu_cycles(items * parts, steps * instructions, steps, moved) + adding_cycles(results, parts, target)


def _padded(problem: WeightGradient, target: Target) -> tuple[View, list[Launch]]:
    """Returns x with its padding written out, so that no tap needs a check, and the launches that this takes."""
    x, window = problem.x, problem.window
    if not any((*window.pads_before, *window.pads_after)):
        return with_unit_stride(x, target, FLOAT32)
    image = map(sum, zip(window.pads_before, x.shape[1:-1], window.pads_after, strict=True))
    # With a power of two between them, a channel's pixels would all fall in a few sets of the cache.
    pitch = x.shape[-1]
    if pitch % (4 * _CACHE_LINE) == 0 and target.family == "cpu":
        pitch += _CACHE_LINE
    inner = whole = View.empty((x.shape[0], *image, pitch)).slice(-1, 0, x.shape[-1])
    borders = []
    for axis, (before, after) in enumerate(zip(window.pads_before, window.pads_after, strict=True), 1):
        borders += [inner.slice(axis, start, n) for start, n in ((0, before), (before + x.shape[axis], after)) if n]
        inner = inner.slice(axis, before, x.shape[axis])
    copies = [*(Output(border).of(literal(0)) for border in borders), Output(inner).of(x)]
    return whole, [elementwise(copy, target) for copy in copies]


class DepthwiseWeightGradient(Variant[WeightGradient]):
    name = "weight_gradient_depthwise"
    templates = ("weight_gradient_depthwise", "reduce", "reduce_teams")
    solves = WeightGradient

    def refusal(self, problem: WeightGradient, target: Target) -> str | None:
        if not problem.groups == problem.x.shape[-1] == problem.dy.shape[-1]:
            return "it takes one filter for each channel"
        return "its window is too wide" if problem.window.size[-1] > _MOST_TAPS_ACROSS else None

    def launches(self, problem: WeightGradient, target: Target, tile: Tile) -> list[Launch]:
        (x, copies), (dy, more) = (with_unit_stride(view, target) for view in (problem.x, problem.dy))
        channels = problem.groups
        lines = math.prod(dy.shape[:3])
        builder = LaunchBuilder("weight_gradient_depthwise", target)
        span = channels if target.family == "cpu" else builder.lanes
        parts = parts_for(lines, ceil_div(channels, span), 4 if target.family == "cpu" else 1, target)
        partial = View.empty((parts, *problem.output.shape))
        builder.tensor("x", x, "ndhw")
        builder.tensor("dy", dy, "ndhw")
        builder.tensor("sums", partial, ["part"], written=True)
        describe_window(builder, problem.forward)
        builder.width(channels, is_static=True)
        builder.pass_in(SPAN=span, PARTS=parts, LINES=lines, LINES_EACH=ceil_div(lines, parts))
        launch = builder.launch(ceil_div(channels, span), parts)
        return [*copies, *more, launch, *added_up(partial, problem.output, target)]
