"""Products of floats with weights that stay at their own 4 or 8 bits. A tile is the rows that share a weight."""

from collections.abc import Mapping

from netconv.ir.types import FLOAT32
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import ScaledMatMul
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import with_unit_stride
from netconv.kernels.gemm.narrow_weights import NarrowWeights, block_width, panel_vectors

_WIDENING = 2.5  # the cost of widening one weight, in multiply-adds


class ScaledGemm(Variant[ScaledMatMul]):
    name = "gemm_scaled"
    templates = ("gemm_scaled",)
    solves = ScaledMatMul
    widens_first = False

    def costs(self, problem: ScaledMatMul, target: Target) -> Mapping[Tile, float]:
        rows = problem.output.shape[2]
        heights = (1, 2) if target.family == "cpu" else (1, 4, 8)
        return {
            (height,): ceil_div(rows, height) * (height + _WIDENING) * _steps(problem, target) for height in heights
        }

    def launches(self, problem: ScaledMatMul, target: Target, tile: Tile) -> list[Launch]:
        outer, inner, rows, columns = problem.output.shape
        k = problem.a.shape[-1]
        vectors = panel_vectors(target)
        builder = LaunchBuilder("gemm_scaled", target)
        panel = vectors * target.lanes
        a, copies = with_unit_stride(problem.a, target, FLOAT32)
        builder.tensor("a", a, ["outer", "inner", "row"])
        has_zeros = _pass_weights(builder, problem, target, panel)
        blocks = ceil_div(columns, panel)
        per_lane = 32 // problem.bits
        blocks_each = ceil_div(blocks, target.workers(blocks)) if target.family == "cpu" else 1
        rows_each = round_up(rows, tile[0]) if target.family == "cpu" else tile[0]
        if self.widens_first:
            panels = View.empty((ceil_div(blocks, blocks_each), outer * inner, k, panel))
            builder.tensor("w", panels, ["worker", "batch"], written=True)
        builder.output(problem.output, vectors=True)
        builder.width(columns, is_static=True)
        builder.define(TILE_ROWS=tile[0], TILE_VECTORS=vectors, BITS=problem.bits)
        builder.pass_in(PACKED_K=k // per_lane, PACKED_PART=problem.part // per_lane, PARTS=problem.scales.shape[0])
        builder.pass_in(ROWS=rows, ROWS_EACH=rows_each, BLOCKS=blocks, BLOCKS_EACH=blocks_each)
        builder.pass_in(INNER=inner, BATCHES=outer * inner)
        extents = ceil_div(blocks, blocks_each), ceil_div(rows, rows_each), outer * inner
        return [*copies, builder.launch(*extents, has_zeros=has_zeros, widens_first=self.widens_first)]


class WideningGemm(ScaledGemm):
    name = "gemm_widening"
    family = "cpu"
    widens_first = True

    def costs(self, problem: ScaledMatMul, target: Target) -> Mapping[Tile, float]:
        height = 6  # which fills the registers at every width
        return {(height,): (round_up(problem.output.shape[2], height) + 3 * _WIDENING) * _steps(problem, target)}


def _steps(problem: ScaledMatMul, target: Target) -> float:
    outer, inner, _, columns = problem.output.shape
    return outer * inner * problem.a.shape[-1] * columns / target.lanes / 2


def _pass_weights(builder: LaunchBuilder, problem: ScaledMatMul, target: Target, panel: int) -> bool:
    """Packs and passes the weights and scales. Returns whether it passes zero points too."""
    width = block_width(problem.b.shape[-1], target)
    packed = NarrowWeights.pack(problem.b.at(0, 0).at(0, 0), problem.scales, problem.zeros, width)
    for name, view in vars(packed).items():
        if view:
            builder.tensor(name, view, "")
            builder.pass_in(**{f"{name}_block": view.strides[0] if target.family == "cpu" else panel})
            builder.define_if(target.family == "cpu", **{f"{name}_k": width})
    return packed.zeros is not None
