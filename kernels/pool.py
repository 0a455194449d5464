"""Pooling: vectors run along the channels."""

import math

from netconv.kernels.launch import Call, Launch
from netconv.kernels.problems import Pool
from netconv.kernels.sliding import SPATIAL_AXES, describe_window
from netconv.kernels.target import Target, ceil_div
from netconv.kernels.variant import Tile, Variant
from netconv.model.types import FLOAT32


class PoolKernel(Variant[Pool]):
    name = "pool"
    solves = Pool

    def launches(self, problem: Pool, target: Target, tile: Tile) -> list[Launch]:
        *lines, width, channels = problem.output.shape
        vectorizes = problem.output.suits_vectors and problem.x.dtype == FLOAT32 and problem.x.strides[-1] == 1
        call = Call("pool", target, target.lanes if vectorizes else 1)
        if problem.kind == "max_position":
            call.fix(RESULT_TYPE="int")
            call.give_each("POSITION_", SPATIAL_AXES, problem.position_strides)
        span, pixels_each = (channels, width) if target.family == "cpu" else (1, 1)
        call.tensor("x", problem.x, "ndhwc")
        call.output(problem.output)
        call.width(channels, is_static=True)
        describe_window(call, problem)
        if problem.kind == "average_with_padding":
            call.give_each("PAD_AFTER_", SPATIAL_AXES, problem.window.pads_after)
        lines_each = target.share(math.prod(lines), width * channels)
        call.give(SPAN=span, PIXELS_EACH=pixels_each, LINES_EACH=lines_each)
        sizes = ceil_div(channels, span), ceil_div(width, pixels_each), ceil_div(math.prod(lines), lines_each)
        return [call.launch(*sizes, kind=problem.kind)]
