"""Gives each storage of a schedule its place in the device's memory."""

import itertools
import threading
from collections.abc import Collection, Hashable, Mapping, MutableMapping, Sequence
from weakref import WeakSet

from netconv.base.errors import DeviceError, OutOfMemoryError
from netconv.ir.sizes.size import identity, size_hint, varies
from netconv.kernels.core.launch import RANGE_FLAGS
from netconv.kernels.core.view import Storage, View
from netconv.runtime.compiler.memory import Need, plan_memory
from netconv.runtime.compiler.schedule import Schedule
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.weights import Uploaded, upload_constants

_ALIGNMENT = 128
_LARGEST_ARENA = 2**31 - 1  # offsets are 32-bit
_LEAST_ROOM = 1 << 14  # bytes, for a size that varies

Place = tuple[cl.Buffer, int]  # and an offset in bytes

_IN_USE: "WeakSet[Allocation]" = WeakSet()
_LOCK = threading.Lock()


class Allocation:
    """`lent` storages lie in memory that is not the plan's own. They get their places before each run."""

    def __init__(
        self, schedule: Schedule, device: Device, shared: MutableMapping[Hashable, Uploaded], lent: Collection[Storage]
    ) -> None:
        self.places: dict[Storage, Place] = {}
        self._device, self._lent = device, lent
        lifetimes = _lifetimes(schedule)
        constants = [storage for storage in lifetimes if storage.contents is not None and not storage.is_table]
        self._weight_bytes = list({storage.key or storage: storage.nbytes for storage in constants}.values())
        others = {*constants, *lent}
        self._lifetimes = {storage: lifetime for storage, lifetime in lifetimes.items() if storage not in others}
        self.tables = [storage for storage in self._lifetimes if storage.is_table]
        self._uploads = {s: upload for s in constants if s.key is not None and (upload := shared.get(s.key))}
        self._lay_out({storage: max(storage.nbytes, _least_room(storage)) for storage in self._lifetimes})
        self._uploads = upload_constants(device, constants, shared)
        self.places |= {storage: (uploaded.buffer, 0) for storage, uploaded in self._uploads.items()}
        with _LOCK:
            _IN_USE.add(self)

    @property
    def activation_bytes(self) -> int:
        return self._arena_bytes + sum(storage.nbytes for storage in self._lent)

    def does_not_fit(self) -> OutOfMemoryError:
        (whole, largest), others = _capacity(self._device), self._held_by_others() >> 20
        held = f", and other plans and sessions hold {others:,} MiB" if others else ""
        return OutOfMemoryError(
            f"The model needs {sum(self._needs) >> 20:,} MiB, {max(self._needs, default=0) >> 20:,} of them in one "
            f"buffer, which does not fit. {self._device} has {whole >> 20:,} MiB, and at most {largest >> 20:,} in one "
            f"buffer{held}. Use a smaller batch or input."
        )

    def _held_by_others(self) -> int:
        """A CPU's memory is the system's, which decides by itself."""
        if self._device.description.is_cpu:
            return 0
        with _LOCK:
            others = [each for each in _IN_USE if each is not self and each._device is self._device]
        weights = {id(upload): upload.buffer.size for each in others for upload in each._uploads.values()}
        counted = set(map(id, self._uploads.values()))
        return sum(each._arena_bytes for each in others) + sum(weights[key] for key in weights.keys() - counted)

    def place(self, view: View) -> Place:
        """Of the view's first element."""
        buffer, start = self.places[view.storage]
        return buffer, start + size_hint(view.offset) * view.dtype.itemsize

    def make_room(self) -> Collection[Storage]:
        """For the present sizes. Returns what has moved. The room doubles, so that a growing size rarely moves any."""
        if all(size_hint(size) <= most for size, most in self._limits):
            return ()
        try:
            self._lay_out({s: max(room, 2 * s.nbytes) if varies(s.size) else room for s, room in self._room.items()})
        except DeviceError:
            self._lay_out({storage: max(storage.nbytes, 1) for storage in self._room})
        return self._room.keys()

    def _lay_out(self, room: Mapping[Storage, int]) -> None:
        needs = [Need(size, *self._lifetimes[storage]) for storage, size in room.items()]
        addresses, sizes = plan_memory(needs, min(self._device.handle.max_mem_alloc_size, _LARGEST_ARENA), _ALIGNMENT)
        self._needs = [*sizes, *self._weight_bytes, *(storage.nbytes for storage in self._lent)]
        whole, largest = _capacity(self._device)
        if sum(self._needs) + self._held_by_others() > whole or max(self._needs, default=0) > largest:
            raise self.does_not_fit()
        arenas = [self._device.allocate(size) for size in sizes]
        self.places |= {storage: (arenas[at.arena], at.offset) for storage, at in zip(room, addresses, strict=True)}
        self._room, self._arena_bytes = room, sum(sizes)
        varying = ((s.size, size // s.dtype.itemsize) for s, size in room.items() if varies(s.size))
        self._limits = list({(identity(size), most): (size, most) for size, most in varying}.values())


def _least_room(storage: Storage) -> int:
    return _LEAST_ROOM if varies(storage.size) else 1


def _lifetimes(schedule: Schedule) -> dict[Storage, tuple[int, int]]:
    """The first and last moment of each storage: the upload is moment 0, and each launch or loop is one more."""
    downloaded = [view for view in schedule.outputs.values() if not view.is_constant]
    uses: list[Sequence[View | int]] = [list(schedule.inputs.values())]
    for loop, tasks in itertools.groupby(schedule.tasks, lambda task: task.loop):
        launches = [launch.arguments for task in tasks for launch in task.launches]
        uses += [list(itertools.chain(*launches))] if loop else launches
    uses.append(downloaded)
    lifetimes: dict[Storage, tuple[int, int]] = {}
    for moment, arguments in enumerate(uses):
        for storage in (argument.storage for argument in arguments if isinstance(argument, View)):
            lifetimes[storage] = (lifetimes.get(storage, (moment,))[0], moment)
    lifetimes.pop(RANGE_FLAGS.storage, None)
    # Inputs and tables live throughout, so that a plan can run again on what it already holds.
    lasting = [*(view.storage for view in schedule.inputs.values()), *(s for s in lifetimes if s.is_table)]
    return lifetimes | dict.fromkeys(lasting, (0, len(uses)))


def _capacity(device: Device) -> tuple[int, int]:
    """In all, and of one buffer."""
    return device.handle.global_mem_size, device.handle.max_mem_alloc_size
