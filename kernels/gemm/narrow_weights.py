"""Packs 4-bit or 8-bit weights at their own width. A product and a Gather that share them read the same copy."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from ml_dtypes import iinfo

from netconv.base.heap import empty_weights
from netconv.ir.types import FLOAT16, INT32, UINT8, Array, DType, Shape
from netconv.kernels.core.host_packing import pack_weights
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.view import View

_WEIGHTS_AT_ONCE = 1 << 20  # so that packing a large matrix needs little memory besides


@dataclass(frozen=True)
class NarrowWeights:
    """A packed matrix [K, N]. Each view is [block of columns, position along K, column in the block]."""

    quantized: View  # each 32-bit lane holds consecutive weights of a column, shifted to be unsigned
    scales: View
    zeros: View | None  # shifted alike. None stands for the middle value.

    @classmethod
    def pack(cls, b: View, scales: View, zeros: View, width: int) -> "NarrowWeights":
        """Packs in blocks of `width` columns. `scales` and `zeros` are [part of K, N]."""
        limits = iinfo(b.dtype)  # type: ignore[no-untyped-call]
        bits, lowest = int(limits.bits), int(limits.min)
        k, columns = map(int, b.shape)
        shape = ceil_div(columns, width), ceil_div(k * bits, 32), width
        pack = partial(_pack_lanes, shape, bits, lowest)
        undo = partial(_unpack_lanes, k, columns, bits, lowest, b.dtype, shape)
        shifted = None
        if (zeros.distinct().values().astype(INT32) - lowest != 1 << bits - 1).any():
            shifted = zeros.derive(("unsigned", lowest), zeros.shape, lambda z: z.astype(INT32) - lowest, UINT8)
        quantized = b.rearrange(("packed lanes", width), shape, pack, undo, INT32)
        return cls(quantized, _in_blocks(scales, width, _narrowest(scales)), shifted and _in_blocks(shifted, width))


def panel_vectors(target: Target) -> int:
    """The vectors of columns that a product's work-item takes at a time."""
    return 1 if target.family == "gpu" else 4 if target.registers > 16 else 2


def block_width(columns: int, target: Target) -> int:
    """On a CPU, a work-item reads its panel in order. On a GPU, neighbouring work-items read one row."""
    panel = panel_vectors(target) * target.lanes
    return panel if target.family == "cpu" else round_up(columns, panel)


def _in_blocks(matrix: View, width: int, dtype: DType | None = None) -> View:
    return pack_weights(matrix.permute((1, 0)).unsqueeze(0), width, dtype).at(0, 0)


def _narrowest(scales: View) -> DType:
    """Returns half if it holds the scales exactly. As float32, they can be a fifth of all that is read."""
    values = scales.distinct().values()
    with np.errstate(over="ignore"):
        fits = all(np.array_equal(part.astype(FLOAT16), part) for part in (values[:1, :1], values))
    return FLOAT16 if fits else scales.dtype


def _pack_lanes(shape: Shape, bits: int, lowest: int, values: Array) -> Array:
    blocks, packed_k, width = shape
    packed = empty_weights((blocks, packed_k, width, 4), UINT8)
    per_lane = 32 // bits
    step = ceil_div(_WEIGHTS_AT_ONCE, per_lane * blocks * width)
    for start in range(0, packed_k, step):
        lanes = packed[:, start : start + step]
        rows = values[start * per_lane : (start + step) * per_lane]
        unsigned = np.zeros((lanes.shape[1] * per_lane, blocks * width), UINT8)
        unsigned[: len(rows), : rows.shape[1]] = (rows.view(UINT8) ^ -lowest) & (1 << bits) - 1
        as_bytes = unsigned[::2] | unsigned[1::2] << 4 if bits == 4 else unsigned
        for byte in range(4):
            lanes[..., byte] = as_bytes[byte::4].reshape(-1, blocks, width).swapaxes(0, 1)
    return packed.view(INT32)


def _unpack_lanes(k: int, columns: int, bits: int, lowest: int, dtype: DType, shape: Shape, packed: Array) -> Array:
    as_bytes = packed.view(UINT8).reshape(*shape, 4).transpose(1, 3, 0, 2).reshape(4 * shape[1], -1)[:, :columns]
    unsigned = np.stack([as_bytes & 15, as_bytes >> 4], 1).reshape(-1, columns) if bits == 4 else as_bytes
    return np.asarray(unsigned[:k] ^ -lowest).view(dtype)
