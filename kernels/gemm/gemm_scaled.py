"""Products of floats with weights that stay at their own 4 or 8 bits. A tile is the rows that share a weight."""

from collections.abc import Mapping
from functools import partial

import numpy as np
from ml_dtypes import iinfo

from netconv.ir.types import FLOAT32, INT32, UINT8, Array, DType, Shape
from netconv.kernels.core.host_packing import pack_weights
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import ScaledMatMul
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.variant import Tile, Variant
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import with_unit_stride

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
        vectors = 1 if target.family == "gpu" else 4 if target.registers > 16 else 2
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
    """Packs and passes the weights and scales. Returns whether it passes zero points too.

    On a CPU, a work-item reads its panel in order. On a GPU, neighbouring work-items read one row.
    """
    b = problem.b.at(0, 0).at(0, 0)
    bits = problem.bits
    k, columns = b.shape
    lowest = _lowest(b.dtype)
    width = panel if target.family == "cpu" else round_up(columns, panel)
    shape = ceil_div(columns, width), k * bits // 32, width
    undo = partial(_unpack_lanes, shape, columns, bits, b.dtype)
    tensors = {
        "quantized": b.rearrange(("packed lanes", width), shape, partial(_pack_lanes, shape, bits), undo, INT32),
        "scales": pack_weights(problem.scales.permute((1, 0)).unsqueeze(0), width).at(0, 0),
    }
    if has_zeros := bool((problem.zeros.distinct().values().astype(INT32) - lowest != 1 << bits - 1).any()):
        zeros = problem.zeros.derive(
            ("unsigned", lowest), problem.zeros.shape, lambda z: z.astype(INT32) - lowest, UINT8
        )
        tensors["zeros"] = pack_weights(zeros.permute((1, 0)).unsqueeze(0), width).at(0, 0)
    for name, view in tensors.items():
        builder.tensor(name, view, "")
        builder.pass_in(**{f"{name}_block": view.strides[0] if target.family == "cpu" else panel})
        builder.define_if(target.family == "cpu", **{f"{name}_k": width})
    return has_zeros


def _lowest(dtype: DType) -> int:
    return int(iinfo(dtype).min)  # type: ignore[no-untyped-call]


def _pack_lanes(shape: Shape, bits: int, values: Array) -> Array:
    """Packs weights as [block, lane, column]. A lane holds consecutive weights of a column, shifted to be unsigned."""
    blocks, packed_k, width = shape
    unsigned = np.zeros((len(values), blocks * width), UINT8)
    unsigned[:, : values.shape[1]] = (values.view(UINT8) ^ -_lowest(values.dtype)) & (1 << bits) - 1
    as_bytes = unsigned[::2] | unsigned[1::2] << 4 if bits == 4 else unsigned
    return np.ascontiguousarray(as_bytes.reshape(packed_k, 4, blocks, width).transpose(2, 0, 3, 1)).view(INT32)


def _unpack_lanes(shape: Shape, columns: int, bits: int, dtype: DType, packed: Array) -> Array:
    as_bytes = packed.view(UINT8).reshape(*shape, 4).transpose(1, 3, 0, 2).reshape(4 * shape[1], -1)[:, :columns]
    unsigned = np.stack([as_bytes & 15, as_bytes >> 4], 1).reshape(-1, columns) if bits == 4 else as_bytes
    return np.asarray(unsigned ^ -_lowest(dtype)).view(dtype)
