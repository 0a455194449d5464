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
_MOST_TAPS_IN_A_ROW = 32  # a row of taps is unrolled


class DepthwiseConv(Variant[Conv]):
    name = "conv_depthwise"
    solves = Conv
    family = "cpu"

    def refusal(self, problem: Conv, target: Target) -> str | None:
        if not problem.groups == problem.w.shape[0] == problem.x.shape[-1]:
            return "it takes one filter for each channel"
        if problem.window.size[-1] > _MOST_TAPS_IN_A_ROW:
            return f"it takes filters up to {_MOST_TAPS_IN_A_ROW} wide"
        return packing_refusal(problem)

    def costs(self, problem: Conv, target: Target) -> Mapping[Tile, float]:
        steps = problem.pixels * ceil_div(problem.groups, target.lanes) * math.prod(problem.window.size)
        width = math.prod(_TILE_PIXELS) if target.sizes_vary else problem.output.shape[3]
        return {(pixels,): steps * ceil_div(width, pixels) * (pixels + 2) / width / 2 for pixels in _TILE_PIXELS}

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        *lines, width, channels = problem.output.shape
        x, copies = with_unit_stride(problem.x, target)
        lines_each = target.share(math.prod(lines), width * channels)
        call = Call("conv_depthwise", target)
        call.tensor("x", x, "ndhw")
        call.tensor("w", pack_weights(problem.w.unsqueeze(0), target.lanes), "")
        call.output(problem.output)
        call.width(channels, is_static=True)
        describe_window(call, problem)
        call.fix(TILE_PIXELS=tile[0])
        call.give(LINES_EACH=lines_each)
        return [*copies, call.launch(ceil_div(math.prod(lines), lines_each))]
