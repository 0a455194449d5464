"""Pooling and its gradient: vectors run along the channels."""

from netconv.ir.types import FLOAT16, FLOAT32, NARROW_INTEGERS
from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Pool, PoolGradient
from netconv.kernels.core.sliding import SPATIAL_AXES, describe_window, launch_by_lines
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant


class PoolKernel(Variant[Pool]):
    name = "pool"
    solves = Pool
    takes_float64 = True

    def launches(self, problem: Pool, target: Target, tile: Tile) -> list[Launch]:
        is_held = problem.x.dtype in (FLOAT16, FLOAT32, *NARROW_INTEGERS)
        vectorizes = problem.output.suits_vectors and is_held and problem.x.strides[-1] == 1
        call = LaunchBuilder("pool", target, target.lanes if vectorizes else 1)
        if problem.kind == "max_position":
            call.fix(RESULT_TYPE="int")
            call.give_each("POSITION_", SPATIAL_AXES, problem.position_strides)
        call.tensor("x", problem.x, "ndhwc")
        call.output(problem.output)
        describe_window(call, problem)
        if problem.kind == "average_with_padding":
            call.give_each("PAD_AFTER_", SPATIAL_AXES, problem.window.pads_after)
        return [launch_by_lines(call, target, problem, kind=problem.kind)]


class PoolGradientKernel(Variant[PoolGradient]):
    name = "pool_gradient"
    solves = PoolGradient

    def launches(self, problem: PoolGradient, target: Target, tile: Tile) -> list[Launch]:
        call = LaunchBuilder("pool_gradient", target)
        call.tensor("dy", problem.dy, "ndhwc")
        if problem.taps:
            call.tensor("taps", problem.taps, "ndhw")
        call.output(problem.output)
        describe_window(call, Pool(Output(problem.dy), problem.output.view, problem.window, "sum"))
        call.give_each("PAD_AFTER_", SPATIAL_AXES, problem.window.pads_after)
        return [launch_by_lines(call, target, problem, kind=problem.kind)]
