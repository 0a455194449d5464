"""A pointwise convolution and the depthwise one after it, in one kernel for CPU devices.

With a second pointwise convolution, that is the whole inverted-residual block. A tile is the first one's rows and
vectors, the depthwise pixels, and then the second one's rows and vectors.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from netconv.ir.sizes.size import is_less, minimum, select
from netconv.kernels.conv.conv_depthwise import DepthwiseConv, describe_filters, tile_forms
from netconv.kernels.conv.projection import (
    as_rows,
    chunked_costs,
    describe_projection,
    inner_refusal,
    pointwise_refusal,
    projection_refusal,
    rows_of,
)
from netconv.kernels.core.fused_convs import ConvConv, ConvConvConv
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Conv, IntegerConv
from netconv.kernels.core.sliding import is_planar
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import with_unit_stride
from netconv.kernels.gemm.cpu_tiling import fills_tile
from netconv.kernels.gemm.operands import operands_of, with_float_weights
from netconv.kernels.gemm.weight_packing import packed

_CHUNK_PIXELS = 168
_SMALL_IMAGE = 256  # pixels, which are one chunk


class _Division(NamedTuple):
    lines_each: int
    chunk_lines: int
    panels_each: int
    rings: int  # of each work-item: one for each panel, if lines carry over from chunk to chunk


class ExpandedConv(Variant[ConvConv]):
    name = "conv_expanded"
    templates = ("conv_expanded",)
    solves = ConvConv
    family = "cpu"

    def refusal(self, problem: ConvConv, target: Target) -> str | None:
        return _refusal(problem.first, problem.second, target)

    def costs(self, problem: ConvConv, target: Target) -> Mapping[Tile, float]:
        return _costs(problem.first, problem.second, target, projects=False)

    def launches(self, problem: ConvConv, target: Target, tile: Tile) -> list[Launch]:
        return _launches(problem.first, problem.second, None, target, tile)


class InvertedResidual(Variant[ConvConvConv]):
    name = "conv_inverted"
    templates = ("conv_expanded",)
    solves = ConvConvConv
    family = "cpu"

    def refusal(self, problem: ConvConvConv, target: Target) -> str | None:
        expansion, projection = problem.first, problem.second.second
        if len({operands_of(conv, target).packed_length(4) for conv in (expansion, projection)}) > 1:
            return "the weights of its pointwise layers need different instructions"
        return _refusal(expansion, problem.second.first, target) or projection_refusal(projection, target)

    def costs(self, problem: ConvConvConv, target: Target) -> Mapping[Tile, float]:
        depthwise, projection = problem.second.first, problem.second.second
        division = _division(depthwise, target, target.lanes, projects=True)
        firsts = _costs(problem.first, depthwise, target, projects=True)
        seconds = chunked_costs(projection, target, division.chunk_lines * depthwise.output.shape[3])
        first, second = (min(costs, key=costs.__getitem__) for costs in (firsts, seconds))
        idle = _idle(depthwise, target, target.lanes, projects=True)
        tiles = [*((tile, second) for tile in firsts), *((first, tile) for tile in seconds)]
        return {(*one, *other): firsts[one] + idle * seconds[other] for one, other in tiles}

    def launches(self, problem: ConvConvConv, target: Target, tile: Tile) -> list[Launch]:
        return _launches(problem.first, problem.second.first, problem.second.second, target, tile)


def _refusal(expansion: Conv, depthwise: Conv, target: Target) -> str | None:
    if refusal := pointwise_refusal(expansion, target) or DepthwiseConv().refusal(depthwise, target):
        return refusal
    if refusal := inner_refusal(depthwise):
        return refusal
    if not is_planar(depthwise) or min(*depthwise.window.pads_before, *depthwise.window.pads_after) < 0:
        return "it takes whole images"
    is_even = expansion.x.strides[-1] != 1 or as_rows(expansion.x, expansion)
    return None if is_even else "it needs the input's pixels evenly spaced"


def _costs(expansion: Conv, depthwise: Conv, target: Target, *, projects: bool) -> dict[Tile, float]:
    division = _division(depthwise, target, target.lanes, projects=projects)
    (pixels,), filtering = min(DepthwiseConv().costs(depthwise, target).items(), key=lambda item: item[1])
    height = depthwise.output.shape[2]
    stride = depthwise.window.strides[1]
    # Where a work-item starts inside an image, it expands some of its neighbour's lines again.
    shared = max(depthwise.window.span(1, 1) - stride, 0) / 2 if division.lines_each % height else 0
    repeats = 1 + shared / (division.lines_each * stride)
    products = chunked_costs(expansion, target, division.chunk_lines * stride * depthwise.x.shape[3])
    idle = {vectors: _idle(depthwise, target, vectors * target.lanes, projects=projects) for _, vectors in products}
    return {(*tile, pixels): idle[tile[1]] * (repeats * cycles + filtering) for tile, cycles in products.items()}


def _idle(depthwise: Conv, target: Target, panel: int, *, projects: bool) -> float:
    """Returns the factor by which unequal shares of the cores lengthen the kernel's time."""
    division = _division(depthwise, target, panel, projects=projects)
    lines, panels = math.prod(depthwise.output.shape[:3]), ceil_div(depthwise.output.shape[-1], panel)
    workers = ceil_div(lines, division.lines_each) * ceil_div(panels, division.panels_each)
    return round_up(workers, target.cores) * division.lines_each * division.panels_each / (lines * panels)


def _division(depthwise: Conv, target: Target, panel: int, *, projects: bool) -> _Division:
    batch, _, height, width, channels = depthwise.output.shape
    return _Division(*_divide(batch, height, width, ceil_div(channels, panel), target, projects))


def _divide(batch: int, height: int, width: int, panels: int, target: Target, projects: bool) -> tuple[int, ...]:
    """Divides the work by lines. Small images go by panels instead, unless a projection needs all channels."""
    is_large = is_less(_SMALL_IMAGE, height * width)
    lines_each = ceil_div(batch * height, target.cores)
    chunk_lines = minimum(select(is_large, ceil_div(_CHUNK_PIXELS, width), height), lines_each)
    by_lines = lines_each, chunk_lines, panels, select(is_less(chunk_lines, minimum(lines_each, height)), panels, 1)
    if projects:
        return by_lines
    parts = target.cores
    by_panels = ceil_div(batch * height, ceil_div(target.cores, panels)), height, ceil_div(panels, parts), 1
    return tuple(select(is_large, *choices) for choices in zip(by_lines, by_panels, strict=True))


def _launches(expansion: Conv, depthwise: Conv, projection: Conv | None, target: Target, tile: Tile) -> list[Launch]:
    rows, vectors, pixels = tile[:3]
    batch, _, height, width, channels = depthwise.output.shape
    panel = vectors * target.lanes
    window = depthwise.window
    division = _division(depthwise, target, panel, projects=projection is not None)
    workers = ceil_div(batch * height, division.lines_each), ceil_div(ceil_div(channels, panel), division.panels_each)
    ring_lines = window.span(1, division.chunk_lines)
    in_width = depthwise.x.shape[3]
    operands = operands_of(expansion, target)
    builder = operands.builder("conv_expanded")
    builder.defines_channels = True
    x, before = (expansion.x, []) if as_rows(expansion.x, expansion) else with_unit_stride(expansion.x, target)
    before += operands.inputs(builder, "x", rows_of(x, expansion), ["pixel"])
    w, packing = packed(operands.weights(builder, expansion.w.unsqueeze(0), panel), panel, target)
    if isinstance(depthwise, IntegerConv):
        builder.pass_in(RING_ZERO=int(depthwise.zero.values()))
    builder.tensor("w", w, "")
    rings = View.empty((*workers, division.rings, ring_lines * in_width * panel))
    builder.tensor("rings", rings, ["lines", "panels"], written=True)
    builder.inner_output(expansion.output.map(lambda view: rows_of(view, expansion)), "EXPANDED")
    builder.width(channels, is_static=True, prefix="EXPANDED_")
    before += packing + describe_filters(builder, with_float_weights(depthwise), target, pixels)
    if projection:
        builder.inner_output(depthwise.output)
        chunk = division.chunk_lines * width
        before += describe_projection(builder, projection, target, tile[3:], workers[0], chunk, width)
    else:
        builder.output(depthwise.output)
        builder.width(channels, is_static=True)
    builder.define(TILE_ROWS=rows, TILE_VECTORS=vectors)
    builder.define(PANELS=w.shape[1], FULL_EXPANDING=fills_tile(in_width, rows))
    builder.pass_in(INPUTS=w.shape[2], PANELS_EACH=division.panels_each, RINGS=division.rings, RING_LINES=ring_lines)
    builder.pass_in(LINES_EACH=division.lines_each, CHUNK_LINES=division.chunk_lines)
    return [*before, builder.launch(*workers, projects=projection is not None, **tile_forms(depthwise, target, pixels))]
