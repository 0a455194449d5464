"""Rounds weights to 8 or 4 bits, with the scales that give the least error.

With the moments of a layer's inputs, each weight's error is made up for by those that are rounded after it, as in
GPTQ (Frantar et al., 2022). That is computed from one Cholesky factor, as in QuIP (Chee et al., 2023).
"""

from dataclasses import dataclass

import numpy as np
from ml_dtypes import int4

from netconv.ir.types import FLOAT32, INT8, Array
from netconv.passes.numerics.moments import Moments

BLOCK = 32
_LIMITS = {8: (-127, 127), 4: (-8, 7)}
# What the largest weight is mapped to, for each scale that is tried. Four bits use all 16 values, as their scale may
# be negative.
_CANDIDATES = {8: (127, 130, 134, 139), 4: (-8, -7, -7.33, -7.67, -8.33, -8.67, -9, -9.5, 7, 7.4)}
_CHUNK = 1 << 16  # weights that are searched at a time, so that they stay in cache
_SAMPLED_ROWS = 1024
_LOST_SHARE = 0.1  # of a column's spread, and of the columns
_PANEL = 64  # columns whose errors are passed on together
_DAMPING = 0.01  # of the typical input's energy, which each input gets on top of its own
_CHANCE = 0.1  # with as many rows as inputs, this share of an input's energy counts as unrelated to the others


@dataclass(frozen=True)
class Rounded:
    """The operands and attributes of a DequantizeLinear."""

    codes: Array
    scales: Array
    axis: int
    block: int = 0

    @property
    def attributes(self) -> dict[str, int]:
        return {"axis": self.axis, "block_size": self.block} if self.block else {"axis": self.axis}

    @property
    def steps(self) -> Array:
        """Each weight's scale, in a shape that broadcasts."""
        if self.block:
            return self.scales.take(np.arange(self.codes.shape[self.axis]) // self.block, self.axis)
        return self.scales.reshape(-1, *[1] * (self.codes.ndim - 1 - self.axis))

    @property
    def values(self) -> Array:
        return np.asarray(self.codes.astype(FLOAT32) * self.steps)


def round_weights(
    weights: Array, channel_axis: int, bits: int, moments: Moments | None = None, least_scales: Array | float = 0
) -> Rounded:
    """Eight bits get a scale for each output channel, and four get one for each block of a channel's inputs."""
    rows = np.moveaxis(weights, channel_axis, 0)  # [channels, inputs, taps...]
    importance = _importance(rows, moments)
    if bits == 8:
        scales = _best_scales(rows.reshape(len(rows), 1, -1), importance.reshape(len(rows), 1, -1), bits).ravel()
        form = Rounded(rows, _nonzero(np.maximum(scales, least_scales)), 0)
    else:
        form = Rounded(rows, _nonzero(_block_scales(rows, importance)), 1, BLOCK)
    if moments is None:
        codes = np.clip(np.rint(rows / form.steps), *_LIMITS[bits])
    else:
        codes = _rounded_against(moments, rows, np.broadcast_to(form.steps, rows.shape), bits)
    codes = np.ascontiguousarray(np.moveaxis(codes.astype(INT8), 0, channel_axis))
    if bits == 8:
        return Rounded(codes, form.scales, channel_axis)
    scales = np.ascontiguousarray(np.moveaxis(form.scales, 0, channel_axis))
    return Rounded(codes.astype(int4), scales, 1 - channel_axis, BLOCK)


def suits_rows_of_bytes(table: Array) -> bool:
    """Tells whether one scale for each row keeps what a table holds. Masks, or columns of other units, would not."""
    rows = table[:: -(-len(table) // _SAMPLED_ROWS)].astype(np.float64)
    steps = _nonzero(np.abs(rows).max(1, keepdims=True) / 127)
    rounded = np.rint(rows / steps) * steps
    vanished = np.count_nonzero(rows) - np.count_nonzero(rounded)
    spreads = np.median(np.abs(rows - np.median(rows, 0)), 0)
    is_blurred = (spreads > 0) & (np.median(np.abs(rounded - rows), 0) > _LOST_SHARE * spreads)
    return bool(vanished <= 2 * _LOST_SHARE * rows.size and is_blurred.mean() <= _LOST_SHARE)


def _nonzero(scales: Array) -> Array:
    return np.where(np.abs(scales) < np.finfo(FLOAT32).tiny, 1, scales).astype(FLOAT32)


def _importance(rows: Array, moments: Moments | None) -> Array:
    """How much each weight's squared error counts."""
    if moments is None:
        return np.broadcast_to(FLOAT32.type(1), rows.shape)
    energy = moments.energy
    relative = energy / np.maximum(energy.mean(1, keepdims=True), np.finfo(FLOAT32).tiny) + _DAMPING
    by_group = np.broadcast_to(relative[:, None], (len(energy), len(rows) // len(energy), energy.shape[1]))
    return by_group.reshape(rows.shape)


def _block_scales(rows: Array, importance: Array) -> Array:
    def blocks(values: Array) -> Array:
        last = np.moveaxis(values, 1, -1)
        if missing := -last.shape[-1] % BLOCK:
            last = np.pad(last, [*[(0, 0)] * (last.ndim - 1), (0, missing)])
        return last.reshape(len(rows), -1, BLOCK)

    scales = _best_scales(blocks(rows), blocks(importance), 4)
    # With the digits of a float16, the runtime can hold them as such, and a decoder then reads a tenth less.
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16).astype(FLOAT32)
    if np.allclose(halves, scales, rtol=2**-10, atol=2**-16 * np.abs(scales).max()):
        scales = halves
    return np.moveaxis(scales.reshape(len(rows), *rows.shape[2:], -1), -1, 1)


def _best_scales(blocks: Array, importance: Array, bits: int) -> Array:
    """Returns the scale of each of [channels, blocks, weights] that gives the least weighted squared error."""
    scales = np.zeros(blocks.shape[:2], FLOAT32)
    count = max(_CHUNK // blocks[0].size, 1)
    for start in range(0, len(blocks), count):
        chunk = slice(start, start + count)
        values = np.ascontiguousarray(blocks[chunk])
        largest = np.take_along_axis(values, np.abs(values).argmax(-1, keepdims=True), -1)
        largest = np.abs(largest) if bits == 8 else largest
        values = values / _nonzero(largest)
        least = np.full(values.shape[:2], np.inf)
        for code in _CANDIDATES[bits]:
            errors = values * code
            errors -= np.clip(np.rint(errors), *_LIMITS[bits])
            error = np.einsum("cbw,cbw->cb", errors * errors, importance[chunk]) / code**2
            scales[chunk] = np.where(error < least, largest[..., 0] / code, scales[chunk])
            least = np.minimum(error, least)
    return scales


def _rounded_against(moments: Moments, rows: Array, steps: Array, bits: int) -> Array:
    groups, k = moments.sums.shape
    weights, steps = (array.reshape(groups, -1, k).swapaxes(1, 2) for array in (rows, steps))  # [groups, K, channels]
    codes = np.empty(weights.shape, INT8)
    for part, products in zip(moments.parts, moments.products, strict=True):
        # The strongest inputs go first, while most weights are left to make up for their errors.
        order = np.argsort(-np.diagonal(products, axis1=1, axis2=2).sum(0), kind="stable")
        columns = part.start + order
        feedback = _feedback(products[:, order][:, :, order], moments.rows)
        codes[:, columns] = _round_in_order(weights[:, columns], steps[:, columns], feedback, bits)
    return codes.swapaxes(1, 2).reshape(rows.shape)


def _feedback(products: Array, rows: int) -> Array:
    """Returns at [group, j, i] the share of the error of weight i that goes to the later weight j."""
    length = products.shape[1]
    hessian = products[:, ::-1, ::-1].astype(np.float64)
    energy = np.diagonal(hessian, axis1=1, axis2=2)
    typical = np.maximum(energy.mean(1, keepdims=True), np.finfo(FLOAT32).tiny)
    damping = _DAMPING * typical + _CHANCE * length / max(rows, 1) * energy
    factor = np.linalg.cholesky(hessian + damping[:, None] * np.eye(length))
    factor /= np.diagonal(factor, axis1=1, axis2=2)[:, None].copy()
    return np.ascontiguousarray(factor[:, ::-1, ::-1].swapaxes(1, 2), FLOAT32)


def _round_in_order(weights: Array, steps: Array, feedback: Array, bits: int) -> Array:
    weights, steps = np.ascontiguousarray(weights), np.ascontiguousarray(steps)
    codes, errors = np.empty(weights.shape, INT8), np.empty_like(weights)
    for start in range(0, weights.shape[1], _PANEL):
        panel = slice(start, start + _PANEL)
        targets = weights[:, panel] + feedback[:, panel, :start] @ errors[:, :start]
        for j in range(start, start + targets.shape[1]):
            target = targets[:, j - start] + (feedback[:, j, None, start:j] @ errors[:, start:j])[:, 0]
            code = np.rint(target / steps[:, j]).clip(*_LIMITS[bits])
            codes[:, j] = code
            errors[:, j] = weights[:, j] - code * steps[:, j]
    return codes
