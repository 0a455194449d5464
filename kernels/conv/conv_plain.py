"""The fallback convolution, which takes any shape and element type."""

from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv
from netconv.kernels.core.sliding import describe_window
from netconv.kernels.core.target import Target
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.gemm.operands import describe_plain_sums


class PlainConv(Variant[Conv]):
    name = "conv_plain"
    templates = ("conv_plain",)
    solves = Conv
    takes_float64 = True
    is_fallback = True

    def launches(self, problem: Conv, target: Target, tile: Tile) -> list[Launch]:
        channels = problem.w.shape[0]
        builder = LaunchBuilder("conv_plain", target, lanes=1)
        describe_plain_sums(builder, problem, problem.x.dtype)
        builder.tensor("x", problem.x, "ndhwc")
        builder.tensor("w", problem.w, "odhwc")
        builder.output(problem.output)
        describe_window(builder, problem)
        builder.pass_in(CHANNELS=channels, GROUP_OUTPUTS=channels // problem.groups, GROUP_INPUTS=problem.w.shape[-1])
        return [builder.launch(channels, problem.pixels)]
