"""Packs constant weights on the host, in the order in which a tile reads them."""

from functools import partial

import numpy as np

from netconv.base.heap import empty_weights
from netconv.ir.types import Array, DType, Shape
from netconv.kernels.core.target import ceil_div
from netconv.kernels.core.view import View


def pack_weights(weights: View, panel: int, dtype: DType | None = None) -> View:
    """Rearranges [group, channel, K...] as [group, block, K, panel], where a panel is a block's channels.

    A `dtype` must hold the weights exactly.
    """
    groups, channels = weights.shape[:2]
    blocks = ceil_div(channels, panel)
    k = weights.size // (groups * channels)

    def pack(values: Array) -> Array:
        packed = empty_weights((groups, blocks, *values.shape[2:], panel), values.dtype)
        packed[:, -1] = 0  # the channels may not fill it
        for block in range(blocks):
            part = values[:, block * panel : (block + 1) * panel]
            packed[:, block, ..., : part.shape[1]] = np.moveaxis(part, 1, -1)
        return packed

    undo = partial(_unpack, tuple(map(int, weights.shape)), panel, weights.dtype)
    return weights.rearrange(("panels", panel), (groups, blocks, k, panel), pack, undo, dtype)


def _unpack(shape: Shape, panel: int, dtype: DType, packed: Array) -> Array:
    by_channel = np.moveaxis(packed.reshape(shape[0], -1, *shape[2:], panel), -1, 2)
    return by_channel.reshape(shape[0], -1, *shape[2:])[:, : shape[1]].astype(dtype, copy=False)
