"""Gives each buffer of a specialization its place in the device's memory."""

import threading
from collections.abc import Collection, Mapping
from weakref import WeakKeyDictionary, WeakSet

import numpy as np

from netconv.base.arrays import Array
from netconv.base.errors import DeviceError, OutOfMemoryError
from netconv.runtime.device.devices import Device
from netconv.runtime.execution.values import Place
from netconv.runtime.plan.memory import LiveRange, plan_memory
from netconv.runtime.plan.specialization import BufferKind, PackedConstant, SizeValues, Specialization, is_register

_ALIGNMENT = 128
_LARGEST_ARENA = 2**31 - 1  # offsets are 32-bit
_LEAST_BYTES = 1 << 14  # for a size that varies
_IN_ARENAS = BufferKind.TEMPORARY, BufferKind.SIZES, BufferKind.ADDRESSES

_IN_USE: "WeakSet[Allocation]" = WeakSet()
_UPLOADED: WeakKeyDictionary[PackedConstant, dict[Device, Place]] = WeakKeyDictionary()
_LOCK = threading.Lock()


def constant_place(constant: PackedConstant, device: Device) -> Place:
    """Returns where the constant lies on the device. All executors share that one copy."""
    with _LOCK:
        places = _UPLOADED.setdefault(constant, {})
        if device not in places:
            array = constant.array
            if device.shares_memory and array.size and array.ctypes.data % device.alignment == 0:
                places[device] = device.zero_copy(array)
            else:
                places[device] = device.allocate(array.nbytes, array, on_host=device.shares_memory), 0
        return places[device]


class Allocation:
    """The arenas of one launcher. `places` also holds the constants, and the external buffers that are attached."""

    def __init__(
        self, specialization: Specialization, device: Device, sizes: SizeValues, used: Collection[int]
    ) -> None:
        self.places: dict[int, Place] = {}
        self._device = device
        self._buffers = specialization.buffers
        self._sizes = sizes
        kinds = {index: specialization.buffers[index].kind for index in sorted(used)}
        self._external = [index for index, kind in kinds.items() if kind == BufferKind.EXTERNAL]
        constants = {index: constant for index in kinds if (constant := specialization.buffers[index].constant)}
        self._constants = set(constants.values())
        in_arenas = [index for index, kind in kinds.items() if kind in _IN_ARENAS]
        least = {index: _LEAST_BYTES if self._varies(index) else 1 for index in in_arenas}
        self._lay_out({index: max(self._bytes(index), least[index]) for index in in_arenas})
        self.places |= {index: constant_place(constant, device) for index, constant in constants.items()}
        with _LOCK:
            _IN_USE.add(self)

    def _bytes(self, index: int) -> int:
        size: int = self._sizes[self._buffers[index].size]
        return size * self._buffers[index].dtype.itemsize

    def _varies(self, index: int) -> bool:
        return is_register(self._buffers[index].size)

    @property
    def activation_bytes(self) -> int:
        return self._arena_bytes + sum(map(self._bytes, self._external))

    def resize(self, sizes: SizeValues) -> Collection[int]:
        """Makes the buffers large enough, and returns those that have moved. Their sizes double, so that is rare."""
        self._sizes = sizes
        if all(sizes[size] <= most for size, most in self._limits):
            return ()
        old = self._reserved
        try:
            self._lay_out({i: max(size, 2 * self._bytes(i)) if self._varies(i) else size for i, size in old.items()})
        except DeviceError:
            self._lay_out({index: max(self._bytes(index), 1) for index in old})
        return old.keys()

    def write_addresses(self) -> None:
        """Fills the tables of addresses, after the buffers have moved. The device must share the host's memory."""
        for index, buffer in enumerate(self._buffers):
            if buffer.kind == BufferKind.ADDRESSES:
                listed = (self.host_bytes(self._sizes[element]) for element in buffer.elements)
                table = np.array([each.ctypes.data for each in listed], buffer.dtype)
                self.host_bytes(index)[: table.nbytes] = table.view(np.uint8)

    def host_bytes(self, index: int) -> Array:
        """The shared memory from a buffer's start onwards."""
        memory, start = self.places[index]
        return np.asarray(memory.hostbuf)[start:]

    def _lay_out(self, reserved: Mapping[int, int]) -> None:
        buffers = [self._buffers[index] for index in reserved]
        live_ranges = [
            LiveRange(size, each.first_use, each.last_use)
            for each, size in zip(buffers, reserved.values(), strict=True)
        ]
        addresses, arena_sizes = plan_memory(
            live_ranges, min(self._device.handle.max_mem_alloc_size, _LARGEST_ARENA), _ALIGNMENT
        )
        self._needs = [
            *arena_sizes,
            *(each.array.nbytes for each in self._constants),
            *map(self._bytes, self._external),
        ]
        whole, largest = _device_memory(self._device)
        if sum(self._needs) + self._held_by_others() > whole or max(self._needs, default=0) > largest:
            raise self.does_not_fit()
        arenas = [self._device.allocate(size, on_host=self._device.shares_memory) for size in arena_sizes]
        self.places |= {index: (arenas[at.arena], at.offset) for index, at in zip(reserved, addresses, strict=True)}
        self._reserved = reserved
        self._arena_bytes = sum(arena_sizes)
        self._limits = {
            (buffer.size, size // buffer.dtype.itemsize)
            for buffer, size in zip(buffers, reserved.values(), strict=True)
            if is_register(buffer.size)
        }

    def does_not_fit(self) -> OutOfMemoryError:
        whole, largest = _device_memory(self._device)
        others = self._held_by_others() >> 20
        held = f", and other plans and sessions hold {others:,} MiB" if others else ""
        return OutOfMemoryError(
            f"The model needs {sum(self._needs) >> 20:,} MiB, {max(self._needs, default=0) >> 20:,} of them in one "
            f"buffer, which does not fit. {self._device} has {whole >> 20:,} MiB, and at most {largest >> 20:,} in one "
            f"buffer{held}. Use a smaller batch or input."
        )

    def _held_by_others(self) -> int:
        """The bytes that other launchers hold. None count on a CPU, whose memory the system hands out."""
        if self._device.description.is_cpu:
            return 0
        with _LOCK:
            others = [each for each in _IN_USE if each is not self and each._device is self._device]
        constants = {constant for each in others for constant in each._constants} - self._constants
        return sum(each.activation_bytes for each in others) + sum(constant.array.nbytes for constant in constants)


def _device_memory(device: Device) -> tuple[int, int]:
    """The bytes that the device has in all, and the most that one buffer may have."""
    return device.handle.global_mem_size, device.handle.max_mem_alloc_size
