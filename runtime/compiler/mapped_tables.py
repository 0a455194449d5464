"""Moves large embedding tables to mapped files, so that only the rows that are looked up take memory.

The model's own file is not mapped, since it may be overwritten while a session is open. The copy has no name, so
nothing can change it, and it goes with the process however that ends.
"""

import contextlib
import mmap
import os
import tempfile

import numpy as np

from netconv.analysis.tables import untied_tables
from netconv.base.cache_folder import made_cache_folder
from netconv.base.heap import LARGE_BYTES
from netconv.ir.graph import Model
from netconv.ir.half import half_values, store_as_half
from netconv.ir.node import Constant, stored_values
from netconv.ir.types import Array

_PIECE = 1 << 16  # Linux caches a file in pieces as large as they were written in, and maps a whole one at a time


def map_tables(model: Model) -> None:
    if os.environ.get("NETCONV_MAP_TABLES") == "0":
        return
    names = untied_tables(model)
    for table in (tensor for tensor in model.tensors() if isinstance(tensor, Constant) and tensor.name in names):
        if (half := half_values(table)) is not None:
            store_as_half(table, _mapped(half))
        elif isinstance(values := stored_values(table), np.ndarray):
            table.values = _mapped(values)


def is_mapped(values: Array) -> bool:
    return isinstance(values.base, _TableFile)


class _TableFile(mmap.mmap):
    """Tells a table's copy from any file that a user has mapped."""


def _mapped(values: Array) -> Array:
    """Returns the values as they are if they are few, or if the cache folder is full or read-only."""
    if values.nbytes >= LARGE_BYTES and not values.dtype.hasobject and not is_mapped(values):
        with contextlib.suppress(OSError), tempfile.TemporaryFile(dir=made_cache_folder()) as file:
            content = values.ravel().view(np.uint8).data
            file.writelines(content[start : start + _PIECE] for start in range(0, len(content), _PIECE))
            file.flush()
            return np.ndarray(values.shape, values.dtype, _TableFile(file.fileno(), 0, access=mmap.ACCESS_COPY))
    return values
