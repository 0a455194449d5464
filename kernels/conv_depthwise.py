"""Depthwise convolution for CPU devices: vectors run along the channels."""

import math
from collections.abc import Mapping

from netconv.kernels.elementwise import with_unit_stride
from netconv.kernels.launch import Call, Launch
from netconv.kernels.problems import Conv
from netconv.kernels.register_tile import pack_weights
from netconv.kernels.sliding import describe_window, packing_refusal
from netconv.kernels.target import Target, ceil_div
from netconv.kernels.variant import Tile, Variant

_TILE_PIXELS = (7, 4)
_WIDEST_SPAN = 96  # the inputs that a tile reads in one line are unrolled


class DepthwiseConv(Variant[Conv]):
    name = "conv_depthwise"
    solves = Conv
    family = "cpu"

    def refusal(self, problem: Conv, target: Target) -> str | None:
        if not problem.groups == problem.w.shape[0] == problem.x.shape[-1]:
            return "it takes one filter for each channel"
        window = problem.window
        if max(_TILE_PIXELS) * window.strides[-1] + (window.size[-1] - 1) * window.dilations[-1] > _WIDEST_SPAN:
            return "its window is too wide"
        return packing_refusal(problem)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        steps = problem.pixels * ceil_div(problem.groups, target.lanes) * math.prod(problem.window.size)
        width = math.prod(_TILE_PIXELS) if target.sizes_vary else problem.output.shape[3]
        return {(pixels,): steps * ceil_div(width, pixels) * (pixels + 2) / width / 2 for pixels in _TILE_PIXELS}

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        *lines, width, channels = problem.output.shape
        lines_each = target.share(math.prod(lines), width * channels)
        call = Call("conv_depthwise", target)
        copies = describe_depthwise(call, problem, target, tile[0])
        call.output(problem.output)
        call.width(channels, is_static=True)
        call.give(LINES_EACH=lines_each)
        return [*copies, call.launch(ceil_div(math.prod(lines), lines_each))]


def describe_depthwise(call: Call, problem: Conv, target: Target, pixels: int) -> list[Launch]:
    """What depthwise_tile.cl needs. Returns the launches that must come first."""
    x, copies = with_unit_stride(problem.x, target)
    call.tensor("x", x, "ndhw")
    call.tensor("filters", pack_weights(problem.w.unsqueeze(0), target.lanes), "")
    call.width(problem.groups, is_static=True, prefix="INNER_")
    describe_window(call, problem)
    call.fix(TILE_PIXELS=pixels)
    return copies
