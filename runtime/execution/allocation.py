"""Gives each storage of a schedule its place in the device's memory, and uploads the constants."""

from collections.abc import Hashable, MutableMapping, Sequence
from dataclasses import dataclass

from netconv.kernels.core.launch import RANGE_FLAGS
from netconv.kernels.core.view import Storage, View
from netconv.model.errors import DeviceError
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.planning.memory import Need, plan_memory
from netconv.runtime.planning.schedule import Schedule

_ALIGNMENT = 128
_LARGEST_ARENA = 2**31 - 1  # offsets are 32-bit


@dataclass
class Uploaded:
    """Plans hold these, and a session shares them through weak references."""

    buffer: cl.Buffer


class Allocation:
    def __init__(self, schedule: Schedule, device: Device, shared: MutableMapping[Hashable, Uploaded]) -> None:
        self._places: dict[Storage, tuple[cl.Buffer, int]] = {}  # offsets in bytes
        self._uploads: list[Uploaded] = []
        lifetimes = _lifetimes(schedule)
        computed = [storage for storage in lifetimes if storage.contents is None]
        constants = [storage for storage in lifetimes if storage.contents is not None]

        needs = [Need(max(storage.nbytes, 1), *lifetimes[storage]) for storage in computed]
        addresses, sizes = plan_memory(needs, min(device.handle.max_mem_alloc_size, _LARGEST_ARENA), _ALIGNMENT)
        self.activation_bytes = sum(sizes)
        weights = {storage.key or storage: storage.nbytes for storage in constants}
        _check_fit(device, [*sizes, *weights.values()])
        arenas = [device.allocate(size) for size in sizes]
        for storage, address in zip(computed, addresses, strict=True):
            self._places[storage] = arenas[address.arena], address.offset
        for storage in constants:
            uploaded = shared.get(storage.key) or _upload(device, storage)
            if storage.key is not None:
                shared[storage.key] = uploaded
            self._uploads.append(uploaded)
            self._places[storage] = uploaded.buffer, 0

    def place(self, view: View) -> tuple[cl.Buffer, int]:
        """The buffer, and the offset in bytes of the view's first element."""
        buffer, start = self._places[view.storage]
        return buffer, start + view.offset * view.dtype.itemsize


def _lifetimes(schedule: Schedule) -> dict[Storage, tuple[int, int]]:
    """The first and last moment of each storage: the upload is moment 0, and each launch is one more."""
    downloaded = [view for view in schedule.outputs.values() if not view.is_constant]
    downloaded += [view for layer in schedule.layers for view, _ in layer.work.checks]
    launches = (launch for task in schedule.tasks for launch in task.launches)
    uses = [list(schedule.inputs.values()), *(launch.arguments for launch in launches), downloaded]
    lifetimes: dict[Storage, tuple[int, int]] = {}
    for moment, arguments in enumerate(uses):
        for storage in (argument.storage for argument in arguments if isinstance(argument, View)):
            lifetimes[storage] = (lifetimes.get(storage, (moment,))[0], moment)
    lifetimes.pop(RANGE_FLAGS.storage, None)
    # Inputs live throughout, so that a plan can run again on what it already holds.
    return lifetimes | {view.storage: (0, len(uses)) for view in schedule.inputs.values()}


def _upload(device: Device, storage: Storage) -> Uploaded:
    assert storage.contents is not None
    return Uploaded(device.allocate(storage.nbytes, storage.contents()))


def _check_fit(device: Device, sizes: Sequence[int]) -> None:
    largest, whole = device.handle.max_mem_alloc_size, device.handle.global_mem_size
    if sum(sizes) > whole or max(sizes, default=0) > largest:
        raise DeviceError(
            f"The model needs {sum(sizes) >> 20:,} MiB, {max(sizes) >> 20:,} of them in one buffer. {device} has "
            f"{whole >> 20:,} MiB, and at most {largest >> 20:,} in one buffer. Use a smaller batch or input."
        )
