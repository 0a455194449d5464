"""The host's memory for weights: arrays that a device can compute in, and giving back what is freed."""

import ctypes
import math
import sys

import numpy as np

from netconv.base.arrays import Array, DType, Shape, host_memory

LARGE_BYTES = 16 << 20  # of one array of weights, from which on a second copy shows in a process's peak
_MALLOC_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def empty_weights(shape: Shape, dtype: DType) -> Array:
    """Returns an array to be filled. A large one starts at a page, so that a session need not copy it."""
    size = math.prod(shape) * dtype.itemsize
    return host_memory(size).view(dtype).reshape(shape) if size >= LARGE_BYTES else np.empty(shape, dtype)


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MiB, which most weights are, until it is asked for them."""
    if _MALLOC_TRIM:
        _MALLOC_TRIM(ctypes.c_size_t(0))
