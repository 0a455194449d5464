"""A depthwise convolution and the pointwise one after it, in one kernel for CPU devices."""

import math
from collections.abc import Mapping

from netconv.kernels.conv.conv_depthwise import DepthwiseConv, describe_depthwise, tile_forms
from netconv.kernels.conv.projection import chunked_costs, describe_projection, fused_builder, projection_refusal
from netconv.kernels.core.fused_convs import ConvConv
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.gemm.operands import in_floats

_CHUNK_PIXELS = 112  # enough to pay for reading the pointwise weights again


class SeparableConv(Variant[ConvConv]):
    name = "conv_separable"
    templates = ("conv_separable",)
    solves = ConvConv
    family = "cpu"

    def refusal(self, problem: ConvConv, target: Target) -> str | None:
        return DepthwiseConv().refusal(problem.first, target) or projection_refusal(problem.second, target)

    def costs(self, problem: ConvConv, target: Target) -> Mapping[Tile, float]:
        """A tile is the depthwise pixels, then the pointwise rows and vectors."""
        workers, _, chunk_lines = _division(problem, target)
        (width,), filtering = min(DepthwiseConv().costs(problem.first, target).items(), key=lambda item: item[1])
        products = chunked_costs(problem.second, target, chunk_lines * problem.output.shape[3])
        idle = target.cores / min(workers, target.cores)
        return {(width, *tile): idle * (filtering + cycles) for tile, cycles in products.items()}

    def launches(self, problem: ConvConv, target: Target, tile: Tile) -> list[Launch]:
        workers, lines_each, chunk_lines = _division(problem, target)
        builder = fused_builder("conv_separable", problem.second, target)
        width = problem.output.shape[3]
        copies = describe_depthwise(builder, in_floats(builder, problem.first), target, tile[0])
        builder.inner_output(problem.first.output)
        packing = describe_projection(builder, problem.second, target, tile[1:], workers, chunk_lines * width, width)
        builder.pass_in(LINES_EACH=lines_each, CHUNK_LINES=chunk_lines)
        return [*copies, *packing, builder.launch(workers, **tile_forms(problem.first, target, tile[0]))]


def _division(problem: ConvConv, target: Target) -> tuple[int, int, int]:
    """Returns the number of work-items, the lines of each, and the lines in a chunk."""
    return _divide_lines(math.prod(problem.output.shape[:3]), problem.output.shape[3], target)


def _divide_lines(lines: int, width: int, target: Target) -> tuple[int, int, int]:
    chunk_lines = ceil_div(_CHUNK_PIXELS, width)
    lines_each = ceil_div(lines, target.workers(ceil_div(lines, chunk_lines)))
    return ceil_div(lines, lines_each), lines_each, ceil_div(lines_each, ceil_div(lines_each, chunk_lines))
