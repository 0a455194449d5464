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
    templates = ("pool",)
    solves = Pool
    takes_float64 = True

    def launches(self, problem: Pool, target: Target, tile: Tile) -> list[Launch]:
        fits_vectors = problem.x.dtype in (FLOAT16, FLOAT32, *NARROW_INTEGERS)
        vectorizes = problem.output.suits_vectors and fits_vectors and problem.x.strides[-1] == 1
        builder = LaunchBuilder("pool", target, target.lanes if vectorizes else 1)
        if problem.kind == "max_position":
            builder.define(RESULT_TYPE="int")
            builder.pass_each("POSITION_", SPATIAL_AXES, problem.position_strides)
        builder.tensor("x", problem.x, "ndhwc")
        builder.output(problem.output)
        describe_window(builder, problem)
        if problem.kind == "average_with_padding":
            builder.pass_each("PAD_AFTER_", SPATIAL_AXES, problem.window.pads_after)
        return [launch_by_lines(builder, target, problem, kind=problem.kind)]


class PoolGradientKernel(Variant[PoolGradient]):
    name = "pool_gradient"
    templates = ("pool_gradient",)
    solves = PoolGradient

    def launches(self, problem: PoolGradient, target: Target, tile: Tile) -> list[Launch]:
        builder = LaunchBuilder("pool_gradient", target)
        builder.tensor("dy", problem.dy, "ndhwc")
        if problem.taps:
            builder.tensor("taps", problem.taps, "ndhw")
        builder.output(problem.output)
        describe_window(builder, Pool(Output(problem.dy), problem.output.view, problem.window, "sum"))
        builder.pass_each("PAD_AFTER_", SPATIAL_AXES, problem.window.pads_after)
        return [launch_by_lines(builder, target, problem, kind=problem.kind)]
