"""Packs the constants that kernels read, once for all specializations and sessions of a model.

The compiler's model then keeps its weights in the packed form alone, and unpacks them if another layout is needed.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from netconv.base.arrays import host_memory
from netconv.ir.node import keep_packed
from netconv.ir.types import SMALL_TENSOR, Array, DType, Shape
from netconv.kernels.core.target import Target, round_up
from netconv.kernels.core.view import Storage
from netconv.runtime.plan.specialization import PackedConstant

_ALIGNMENT = 128  # bytes. A CPU driver then computes in this memory, and keeps no copy.


class ConstantPool:
    """A constant stays for as long as some specialization uses it."""

    def __init__(self) -> None:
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
            for storage, array in zip(block, _in_one_block(block), strict=True):
                packed[keys[storage]] = PackedConstant(array)
                if storage.key is not None:
                    self._packed[keys[storage]] = packed[keys[storage]]
        return {storage: packed[key] for storage, key in keys.items()}


def _replaces_origin(storage: Storage) -> bool:
    return storage.origin is not None and storage.size > SMALL_TENSOR and storage.dtype.kind != "O"


def _in_one_block(storages: Sequence[Storage]) -> Iterator[Array]:
    """Yields the contents of each storage. They share a block of memory, so that small ones have huge pages too."""
    lengths = [round_up(storage.nbytes, _ALIGNMENT) for storage in storages]
    free = host_memory(sum(lengths))
    for storage, length in zip(storages, lengths, strict=True):
        assert storage.contents is not None
        contents = storage.contents()
        if storage.dtype.kind == "O":  # strings, which only the host reads
            yield contents.ravel()
            continue
        packed, free = free[: storage.nbytes].view(storage.dtype), free[length:]
        packed.reshape(contents.shape)[...] = contents
        del contents
        if (weights := storage.origin) and _replaces_origin(storage):
            keep_packed(weights, partial(_unpack, packed, storage.restore, weights.shape, weights.dtype))
        yield packed


def _unpack(packed: Array, restore: Callable[[Array], Array] | None, shape: Shape, dtype: DType) -> Array:
    values = np.ascontiguousarray(restore(packed) if restore else packed, dtype).reshape(shape)
    values.flags.writeable = False  # a change would be lost, or reach the device
    return values
