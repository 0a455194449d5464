"""The pointwise convolution that ends a fused kernel. It reads a chunk of pixels from scratch that stays in cache."""

from netconv.ir.types import FLOAT32, INT8, INT32
from netconv.kernels.conv.conv_pointwise import PointwiseConv
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv
from netconv.kernels.core.target import Target, round_up
from netconv.kernels.core.variant import Tile
from netconv.kernels.core.view import View
from netconv.kernels.gemm.cpu_tiling import fills_tile, tile_costs, with_weight_traffic
from netconv.kernels.gemm.operands import PackedOperands, operands_of, totals_of
from netconv.kernels.gemm.weight_packing import packed


def as_rows(view: View, conv: Conv) -> View | None:
    return view.try_reshape((conv.pixels, view.shape[-1]))


def rows_of(view: View, conv: Conv) -> View:
    return view.reshape((conv.pixels, view.shape[-1]))


def pointwise_refusal(conv: Conv, target: Target) -> str | None:
    if not all(as_rows(view, conv) for view in conv.output.views):
        return "it needs the output's pixels, and those of what is fused with it, evenly spaced"
    return PointwiseConv().refusal(conv, target)


def projection_refusal(conv: Conv, target: Target) -> str | None:
    return inner_refusal(conv) or pointwise_refusal(conv, target)


def chunked_costs(conv: Conv, target: Target, chunk: int) -> dict[Tile, float]:
    """Estimates each tile's cycles for a pointwise convolution that takes `chunk` pixels at a time."""
    operands, (columns, *_, k) = operands_of(conv, target), conv.w.shape
    costs = tile_costs(chunk, operands.steps(k), columns, target)
    weights = operands.packed_length(k) * columns
    return {tile: with_weight_traffic(cycles * conv.pixels / chunk, weights, target) for tile, cycles in costs.items()}


def inner_refusal(conv: Conv) -> str | None:
    """Returns why a kernel cannot compute this convolution's quantized input itself, or None if it can."""
    if isinstance(conv, IntegerConv) and (conv.x.dtype == INT8 or not conv.zero.is_constant):
        return "the values between its layers must be stored unsigned, with a constant zero point"
    return None


def fused_builder(template: str, pointwise: Conv, target: Target) -> LaunchBuilder:
    """Returns the builder of a kernel whose products have the operands of this convolution."""
    builder = LaunchBuilder(template, target, defines_channels=True)
    if isinstance(operands := operands_of(pointwise, target), PackedOperands):
        builder.sum_integers(operands.dot)
    return builder


def describe_projection(
    builder: LaunchBuilder, conv: Conv, target: Target, tile: Tile, workers: int, chunk: int, least_chunk: int
) -> list[Launch]:
    """Passes what projection.cl needs. A chunk has at least `least_chunk` pixels. Returns the first launches."""
    operands, panel = operands_of(conv, target), tile[1] * target.lanes
    w = conv.w.unsqueeze(0)
    if isinstance(operands, PackedOperands):
        builder.tensor("starts", totals_of(w, panel, -int(operands.zero.values())), "")
        w = operands.pack_lanes(w)
    w, packing = packed(w, panel, target)
    builder.tensor("projecting", w, "")
    pitch = operands.packed_length(round_up(conv.w.shape[-1], target.lanes))
    filtered = View.empty((workers, chunk, pitch), INT32 if isinstance(operands, PackedOperands) else FLOAT32)
    builder.tensor("filtered", filtered, ["worker", "pixel"], written=True)
    builder.output(conv.output.map(lambda view: rows_of(view, conv)))
    builder.width(conv.w.shape[0], is_static=True)
    builder.define(PROJECTING_ROWS=tile[0], PROJECTING_VECTORS=tile[1])
    builder.define(BLOCKS=w.shape[1], FULL_PROJECTING=fills_tile(least_chunk, tile[0]))
    builder.pass_in(PROJECTING_K=w.shape[2])  # given a constant, the compiler moves the last step out of the loop
    return packing
