"""A pointwise convolution that gates its input as it reads it, for CPU devices. A tile is its rows and vectors."""

import math
from collections.abc import Mapping

from netconv.ir.sizes.size import maximum, minimum
from netconv.ir.types import Shape
from netconv.kernels.conv.projection import chunked_costs, describe_projection, fused_builder, projection_refusal
from netconv.kernels.core.fused_convs import GatedConv
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant

_CHUNK_PIXELS = 60


class GatedPointwiseConv(Variant[GatedConv]):
    name = "conv_gated"
    templates = ("conv_gated",)
    solves = GatedConv
    family = "cpu"

    def refusal(self, problem: GatedConv, target: Target) -> str | None:
        gating = problem.first.output
        if not gating.suits_vectors or not all(view.try_reshape(_by_image(problem)) for view in gating.views):
            return "it needs floating-point inputs whose pixels are evenly spaced"
        return projection_refusal(problem.second, target)

    def costs(self, problem: GatedConv, target: Target) -> Mapping[Tile, float]:
        conv = problem.second
        workers, _, chunk = _division(conv.pixels, target)
        idle = target.cores / min(workers, target.cores)
        gating = conv.pixels * ceil_div(conv.x.shape[-1], target.lanes) * target.cpu_costs.gating
        return {tile: idle * (gating + cycles) for tile, cycles in chunked_costs(conv, target, chunk).items()}

    def launches(self, problem: GatedConv, target: Target, tile: Tile) -> list[Launch]:
        builder = fused_builder("conv_gated", problem.second, target)
        shape = _by_image(problem)
        workers, pixels_each, chunk = _division(problem.second.pixels, target)
        builder.inner_output(problem.first.output.map(lambda view: view.reshape(shape)))
        builder.width(shape[-1], is_static=True, prefix="INNER_")
        packing = describe_projection(builder, problem.second, target, tile, workers, chunk, least_chunk=1)
        builder.pass_in(PIXELS=problem.second.pixels, IMAGE_PIXELS=shape[1], PIXELS_EACH=pixels_each, CHUNK=chunk)
        return [*packing, builder.launch(workers)]


def _by_image(problem: GatedConv) -> Shape:
    batch, *image, channels = problem.second.x.shape
    return batch, math.prod(image), channels


def _division(pixels: int, target: Target) -> tuple[int, int, int]:
    """Returns the number of work-items, the pixels of each, and the pixels in a chunk."""
    pixels_each = maximum(1, ceil_div(pixels, target.workers(ceil_div(pixels, _CHUNK_PIXELS))))
    return ceil_div(pixels, pixels_each), pixels_each, minimum(pixels_each, _CHUNK_PIXELS)
