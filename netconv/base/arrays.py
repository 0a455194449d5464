"""The names for arrays and their types that every package shares, and memory for large arrays."""

import mmap
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
HUGE_PAGE = 2 << 20


def host_memory(size: int) -> Array:
    """Returns `size` bytes that start at a page.

    NumPy asks for huge pages where drivers do not. Kernels that stream weights then walk far fewer page tables.
    """
    alignment = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    block = np.empty(size + 2 * alignment, np.uint8)
    return block[-block.ctypes.data % alignment :][:size]
