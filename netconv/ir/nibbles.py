"""4-bit integers as files hold them: two in a byte, the first in the low bits. NumPy gives each a byte."""

import math
from functools import partial

import numpy as np
from ml_dtypes import int4, uint4

from netconv.ir.node import Packed
from netconv.ir.types import UINT8, Array, DType, Shape

NIBBLE_TYPES = (np.dtype(int4), np.dtype(uint4))


def paired_size(shape: Shape) -> int:
    return (math.prod(shape) + 1) // 2


def paired(values: Array) -> Array:
    """Returns the bytes that hold the values in C order."""
    halves = np.append(values.view(UINT8) & 15, np.zeros(values.size % 2, UINT8))
    return np.asarray(halves[::2] | halves[1::2] << 4)


def kept_paired(pairs: Array, shape: Shape, dtype: DType) -> Packed:
    """Returns the weights that these bytes hold. They are widened at each use, and so keep their size in memory."""
    return Packed(shape, dtype, partial(_widened, pairs, shape, dtype))


def _widened(pairs: Array, shape: Shape, dtype: DType) -> Array:
    halves = np.empty((pairs.size, 2), UINT8)
    np.bitwise_and(pairs, 15, halves[:, 0])
    np.right_shift(pairs, 4, halves[:, 1])
    halves.flags.writeable = False  # a change would be lost
    return halves.ravel()[: math.prod(shape)].view(dtype).reshape(shape)
