"""The scale against which each value's error is measured. Outliers, such as masked logits, set only their own."""

import numpy as np

from netconv.ir.types import Array

# Two groups of values are apart if the larger starts at this many times the end of the smaller.
_GAP = 16
# The k smallest values lie below a gap of g by chance once in g**k tensors. Such a gap counts if that is this rare.
_RARELY = 4096
# Masks start at -1e4. Values below this may be pixel coordinates, beside scores whose errors are absolute.
_MASK_SIZE = 4096
_TIMES_THE_MEDIAN = 64
# Fewer values than this can all be small by chance, as one class's logit is.
_ENOUGH_VALUES = 8


def value_scales(sizes: Array) -> Array:
    """The scale of each of these absolute values. In most tensors it is the largest of them, for all alike.

    Values that lie below a wide gap get the largest of their own group. Values far above a group's median count only
    for themselves. No scale falls below 1 that way, since functions such as Sigmoid have absolute errors, unless all
    values but the masks are smaller.
    """
    if (largest := sizes.max(initial=0)) <= 1:
        return np.broadcast_to(largest, sizes.shape)
    ordered = np.unique(sizes[sizes > 0])  # a mask counts once, however much it covers
    counts_below = np.arange(1, len(ordered))
    starts = counts_below[ordered[1:] / np.maximum(_GAP, _RARELY ** (1 / counts_below)) > ordered[:-1]]
    groups = np.split(ordered, starts)
    unmasked = [group for group in groups if group[0] < _MASK_SIZE]
    unit = min(1.0, unmasked[-1][-1]) if unmasked else 1.0
    tops = np.array([max(group[-1], unit) for group in groups])
    limits = np.array([_TIMES_THE_MEDIAN * max(group[len(group) // 2], unit) for group in groups])
    numbers = np.searchsorted(ordered[starts], sizes, side="right")
    scales = np.minimum(tops[numbers], np.maximum(sizes, limits[numbers]))
    return np.asarray(scales if unmasked else np.where(sizes > 0, scales, unit))


def ordinary_scale(values: Array) -> float:
    """The scale of those values that are not outliers."""
    sizes = np.abs(values[np.isfinite(values)], dtype=np.float64)
    return float(value_scales(sizes).min()) if sizes.size else 0.0


def channel_shares(shares: Array, least: float) -> Array:
    """For each value, the share of its scale that its channel or its row reaches, whichever is less.

    `shares` are the absolute values over their scales. No result is below `least`.
    """
    result = np.ones((1,) * shares.ndim)
    for axis in {0, 1, shares.ndim - 1} & {*range(shares.ndim)}:
        tops = shares.max(tuple(other for other in range(shares.ndim) if other != axis), keepdims=True)
        if shares.size < _ENOUGH_VALUES * tops.size:
            tops = _shared_tops(tops)
        result = np.minimum(result, tops)
    return np.asarray(np.maximum(result, least))


def _shared_tops(tops: Array) -> Array:
    """Short channels share the largest value, unless a good part of them lie below a wide gap."""
    ordered: Array = np.sort(tops, axis=None)
    gaps = np.flatnonzero(ordered[1:] > _GAP * ordered[:-1])
    if not gaps.size or (gaps[-1] + 1) * _ENOUGH_VALUES < tops.size:
        return np.asarray(ordered[-1])
    return np.asarray(np.where(tops <= ordered[gaps[-1]], ordered[gaps[-1]], ordered[-1]))
