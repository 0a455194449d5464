"""Puts constants on the device.

Where the device's memory is the host's, the model then keeps its weights there too, and lets its own arrays go.
"""

from collections.abc import Callable, Hashable, Iterator, MutableMapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from netconv.ir.node import keep_packed
from netconv.ir.types import SMALL_TENSOR, Array, Shape
from netconv.kernels.core.target import round_up
from netconv.kernels.core.view import Storage
from netconv.runtime.device.devices import Device, host_memory
from netconv.runtime.device.opencl import cl


@dataclass
class Uploaded:
    """Plans hold these, and a session shares them through weak references."""

    buffer: cl.Buffer


def upload_constants(
    device: Device, constants: Sequence[Storage], shared: MutableMapping[Hashable, Uploaded]
) -> dict[Storage, Uploaded]:
    distinct = {storage.key or storage: storage for storage in constants}
    uploads = {key: uploaded for key in distinct if (uploaded := shared.get(key))}
    missing = [storage for key, storage in distinct.items() if key not in uploads]
    # Apart, so that a model holds on to no memory but that of its own weights.
    # Those come last, since what derives from them would otherwise have to unpack them.
    for storages in ([s for s in missing if not _replaces_origin(s)], [s for s in missing if _replaces_origin(s)]):
        for storage, buffer in zip(storages, _buffers(device, storages), strict=True):
            uploads[storage.key or storage] = uploaded = Uploaded(buffer)
            if storage.key is not None:
                shared[storage.key] = uploaded
    return {storage: uploads[storage.key or storage] for storage in constants}


def _replaces_origin(storage: Storage) -> bool:
    return storage.origin is not None and storage.size > SMALL_TENSOR


def _buffers(device: Device, storages: Sequence[Storage]) -> Iterator[cl.Buffer]:
    """In shared memory they lie in one block, so that small ones have huge pages too."""
    rooms = [round_up(max(storage.nbytes, 1), device.alignment) for storage in storages]
    free = host_memory(sum(rooms)) if device.shares_memory else None
    for storage, room in zip(storages, rooms, strict=True):
        assert storage.contents is not None
        if free is None or not storage.size:
            yield device.allocate(storage.nbytes, storage.contents())
            continue
        placed, free = free[: storage.nbytes].view(storage.dtype), free[room:]
        contents = storage.contents()
        placed.reshape(contents.shape)[...] = contents
        del contents
        if (weights := storage.origin) and _replaces_origin(storage):
            keep_packed(weights, partial(_unpack, placed, storage.restore, weights.shape))
        yield device.borrow(placed)[0]


def _unpack(placed: Array, restore: Callable[[Array], Array] | None, shape: Shape) -> Array:
    values = np.ascontiguousarray(restore(placed) if restore else placed).reshape(shape)
    values.flags.writeable = False  # a change would be lost, or reach the device
    return values
