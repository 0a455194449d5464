"""Copies between arrays and a device's memory that do not make the host wait.

A GPU's driver copies pageable memory before its call returns, and a read then waits for all kernels. So there the
copies go through pinned memory, which a buffer of the host gives once it is mapped.
"""

from collections.abc import Hashable
from typing import Any

import numpy as np

from netconv.base.arrays import Array
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl, raw
from netconv.runtime.execution.values import Place

_MOST_PINNED = 256 << 20  # bytes for one array, since the system cannot swap them out


class Transfers:
    """A `key` names what is copied. The queue must finish before that is copied again."""

    def __init__(self, device: Device, queue: cl.CommandQueue) -> None:
        self._device, self._queue = device, queue
        self._pinned: dict[Hashable, Array] = {}
        self._awaited: dict[Hashable, tuple[Array, Array]] = {}

    def write(self, queue: cl.CommandQueue, key: Hashable, place: Place, array: Array) -> cl.Event:
        if (staged := self._staging(key, array)) is not None:
            staged[...] = array
        source = np.ascontiguousarray(array) if staged is None else staged
        return cl.enqueue_copy(queue, place[0], raw(source), dst_offset=place[1], is_blocking=False)

    def read(self, queue: cl.CommandQueue, key: Hashable, place: Place, array: Array) -> cl.Event:
        """Enqueues a read. The array has its values once the queue has finished and `deliver` is called."""
        if (staged := self._staging(key, array)) is not None:
            self._awaited[key] = array, staged
        target = array if staged is None else staged
        return cl.enqueue_copy(queue, raw(target), place[0], src_offset=place[1], is_blocking=False)

    def deliver(self) -> None:
        while self._awaited:
            _, (array, staged) = self._awaited.popitem()
            array[...] = staged

    def _staging(self, key: Hashable, array: Array) -> Array | None:
        if self._device.description.is_cpu or array.nbytes > _MOST_PINNED:
            return None
        if key not in self._pinned or self._pinned[key].size < array.nbytes:
            has_grown = key in self._pinned
            size = min(2 * array.nbytes, _MOST_PINNED) if has_grown else array.nbytes
            buffer = cl.Buffer(self._device.context, cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR, size)
            access: Any = cl.map_flags.READ | cl.map_flags.WRITE
            self._pinned[key], _ = cl.enqueue_map_buffer(self._queue, buffer, access, 0, (size,), np.dtype(np.uint8))
        return self._pinned[key][: array.nbytes].view(array.dtype).reshape(array.shape)
