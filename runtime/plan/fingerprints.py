"""A few sums that stand for a tensor. runtime/c/netconv_diagnosis.c computes the same.

Each element goes into one of the sums, with a sign, and a hash of its position chooses both. The distance between two
tensors' sums is then close to the Euclidean distance between the tensors, whichever elements differ.
"""

import numpy as np

from netconv.base.arrays import Array

SUMS = 8
_HUGE = 1e30  # masks hold such values, which would drown all others


def tamed(values: Array) -> Array:
    """Returns the elements in C order as float64, with 2 for a NaN, and with its sign for a huge one."""
    wide = values.astype(np.float64).ravel()
    odd = np.flatnonzero(~(np.abs(wide) < _HUGE))
    wide[odd] = np.nan_to_num(np.sign(wide[odd]), nan=2)
    return wide


def sums_of(elements: Array) -> Array:
    """Takes the result of `tamed`."""
    hashes = np.arange(elements.size, dtype=np.uint32) * np.uint32(0x9E3779B1)
    hashes = (hashes ^ (hashes >> 15)) * np.uint32(0x85EBCA6B)
    by_sign = np.bincount(hashes >> 28, elements, 2 * SUMS)
    return by_sign[:SUMS] - by_sign[SUMS:]
