"""The pointwise convolution that ends a fused kernel. It reads a chunk of pixels from scratch that stays in cache."""

from netconv.kernels.conv.conv_pointwise import PointwiseConv
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv
from netconv.kernels.core.target import Target, round_up
from netconv.kernels.core.variant import Tile
from netconv.kernels.core.view import View
from netconv.kernels.gemm.cpu_tiling import tile_costs, with_weight_traffic
from netconv.kernels.gemm.weight_packing import packed


def as_rows(view: View, conv: Conv) -> View | None:
    return view.try_reshape((conv.pixels, view.shape[-1]))


def rows_of(view: View, conv: Conv) -> View:
    return view.reshape((conv.pixels, view.shape[-1]))


def pointwise_refusal(conv: Conv, target: Target) -> str | None:
    if not all(as_rows(view, conv) for view in conv.output.views):
        return "it needs the output's pixels, and those of what is fused with it, evenly spaced"
    return PointwiseConv().refusal(conv, target)


def chunked_costs(conv: Conv, target: Target, chunk: int) -> dict[Tile, float]:
    """Estimates each tile's cycles for a pointwise convolution that takes `chunk` pixels at a time."""
    costs = tile_costs(chunk, conv.w.shape[-1], conv.w.shape[0], target)
    return {tile: with_weight_traffic(cycles * conv.pixels / chunk, conv.w.size) for tile, cycles in costs.items()}


def describe_projection(
    builder: LaunchBuilder, conv: Conv, target: Target, tile: Tile, workers: int, chunk: int
) -> list[Launch]:
    """Passes what projection.cl needs. Returns the launches that must come first."""
    w, packing = packed(conv.w.unsqueeze(0), tile[1] * target.lanes, target)
    builder.tensor("projecting", w, "")
    filtered = View.empty((workers, chunk, round_up(conv.w.shape[-1], target.lanes)))
    builder.tensor("filtered", filtered, ["worker", "pixel"], written=True)
    builder.output(conv.output.map(lambda view: rows_of(view, conv)))
    builder.width(conv.w.shape[0], is_static=True)
    builder.define(PROJECTING_ROWS=tile[0], PROJECTING_VECTORS=tile[1])
    builder.pass_in(BLOCKS=w.shape[1])
    return packing
