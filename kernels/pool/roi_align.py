"""RoiAlign and MaxRoiPool: vectors run along the channels."""

import math

from netconv.kernels.core.formula import literal
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import RoiAlign
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant

_CPU_BLOCK = 8  # vectors that share the work of finding a sample's neighbours
_MOST_SAMPLES = 4096  # along a side of a bin, so that a region of absurd size cannot stall the device


class RoiAlignKernel(Variant[RoiAlign]):
    name = "roi_align"
    templates = ("roi_align",)
    solves = RoiAlign

    def launches(self, problem: RoiAlign, target: Target, tile: Tile) -> list[Launch]:
        builder = LaunchBuilder("roi_align", target)
        block = _CPU_BLOCK if target.family == "cpu" else 1
        *pixels, channels = problem.output.shape
        _, height, width, _ = problem.x.shape
        bins = math.prod(pixels)
        blocks = ceil_div(channels, block * builder.lanes)
        bins_each = target.share(bins, block * builder.lanes, blocks)
        builder.define(BLOCK=block, SAMPLES=problem.samples, IS_CENTRED=problem.is_centred, IS_MAX=problem.is_max)
        builder.define(SCALE=literal(problem.scale).code, MOST_SAMPLES=literal(_MOST_SAMPLES).code)
        builder.tensor("x", problem.x, "nhwc")
        builder.tensor("regions", problem.regions)
        builder.tensor("images", problem.images)
        builder.output(problem.output)
        builder.width(channels, is_static=True)
        builder.pass_in(
            ROWS=pixels[1], COLUMNS=pixels[2], BINS=bins, BINS_EACH=bins_each, IMAGE_HEIGHT=height, IMAGE_WIDTH=width
        )
        return [builder.launch(blocks, ceil_div(bins, bins_each), is_rounded=problem.is_rounded)]
