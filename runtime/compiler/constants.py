"""Packs the constants that kernels read, once for all specializations and sessions of a model.

The compiler's model then keeps its weights in the packed form alone, and unpacks them if another layout is needed.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from netconv.base.arrays import host_memory
from netconv.base.heap import LARGE_BYTES, trim_heap
from netconv.ir.node import keep_packed
from netconv.ir.types import SMALL_TENSOR, Array, DType, Shape
from netconv.kernels.core.target import Target, round_up
from netconv.kernels.core.view import Storage
from netconv.runtime.compiler.mapped_tables import is_mapped
from netconv.runtime.plan.specialization import PackedConstant

_ALIGNMENT = 128  # bytes. A CPU driver then computes in this memory, and keeps no copy.
_BYTES_PER_TRIM = 8 << 20  # a block cannot reuse the memory of the weights that it replaces


class ConstantPool:
    """A constant stays for as long as some specialization uses it.

    With `owns_arrays`, no user can change the model's arrays, so a large one that needs no packing is not copied.
    """

    def __init__(self, *, owns_arrays: bool = False) -> None:
        self._owns_arrays = owns_arrays
        self._packed: WeakValueDictionary[Hashable, PackedConstant] = WeakValueDictionary()

    def pack(self, storages: Sequence[Storage], target: Target | None) -> dict[Storage, PackedConstant]:
        """Returns the constant of each storage. Targets share none, since one recipe may pack differently for each."""
        kind = target and replace(target, is_outlier_safe=False)
        keys = {each: each if each.key is None else (kind, each.key, each.dtype, each.size) for each in storages}
        distinct = {key: storage for storage, key in keys.items()}
        packed = {key: constant for key in distinct if (constant := self._packed.get(key))}
        missing = [storage for key, storage in distinct.items() if key not in packed]
        # Those that replace the model's weights get a block of their own, so that the model keeps nothing else alive.
        # They come last, since what derives from them would otherwise have to unpack them.
        for block in ([s for s in missing if not _replaces_origin(s)], [s for s in missing if _replaces_origin(s)]):
            for storage, array in zip(block, _in_one_block(block, owns_arrays=self._owns_arrays), strict=True):
                packed[keys[storage]] = PackedConstant(array)
                if storage.key is not None:
                    self._packed[keys[storage]] = packed[keys[storage]]
        return {storage: packed[key] for storage, key in keys.items()}


def _replaces_origin(storage: Storage) -> bool:
    return storage.origin is not None and storage.size > SMALL_TENSOR and storage.dtype.kind != "O"


def _in_one_block(storages: Sequence[Storage], *, owns_arrays: bool) -> Iterator[Array]:
    """Yields the contents of each storage. They share a block of memory, so that small ones have huge pages too."""
    lengths = [round_up(storage.nbytes, _ALIGNMENT) for storage in storages]
    free = host_memory(sum(lengths))  # what stays unused takes no memory
    untrimmed = 0
    for storage, length in zip(storages, lengths, strict=True):
        assert storage.contents is not None
        contents = storage.contents()
        is_private = owns_arrays or storage.restore is not None or is_mapped(contents)
        is_text = storage.dtype.kind == "O"  # which only the host reads
        if is_text or (is_private and _is_usable_in_place(contents, storage.dtype)):
            packed = contents.ravel()
        else:
            packed, free = free[: storage.nbytes].view(storage.dtype), free[length:]
            packed.reshape(contents.shape)[...] = contents
        del contents
        if (weights := storage.origin) and _replaces_origin(storage):
            keep_packed(weights, partial(_unpack, packed, storage.restore, weights.shape, weights.dtype))
        if (untrimmed := untrimmed + length) > _BYTES_PER_TRIM:
            trim_heap()
            untrimmed = 0
        yield packed


def _is_usable_in_place(contents: Array, dtype: DType) -> bool:
    is_plain = contents.dtype == dtype and contents.flags.c_contiguous and contents.flags.writeable
    return is_plain and contents.nbytes >= LARGE_BYTES and contents.ctypes.data % _ALIGNMENT == 0


def _unpack(packed: Array, restore: Callable[[Array], Array] | None, shape: Shape, dtype: DType) -> Array:
    values = np.ascontiguousarray(restore(packed) if restore else packed, dtype).reshape(shape)
    values.flags.writeable = False  # a change would be lost, or reach the device
    return values
