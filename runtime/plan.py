"""A schedule made ready on a device: memory allocated, kernels built and their arguments set."""

import math
import struct
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from netconv.kernels.launch import Launch
from netconv.kernels.view import Storage, View
from netconv.model.errors import DeviceError, NetconvError
from netconv.model.types import Array
from netconv.runtime.devices import Device
from netconv.runtime.memory import Need, plan_memory
from netconv.runtime.opencl import cl
from netconv.runtime.schedule import Schedule

# Wraps the sources that have to be built, for instance in a progress bar.
Progress = Callable[[Sequence[str]], Iterable[str]]

_ALIGNMENT = 128
_LARGEST_ARENA = 2**31 - 1  # offsets are 32-bit


@dataclass
class Uploaded:
    """Plans hold these, and a session shares them through weak references."""

    buffer: cl.Buffer


@dataclass(frozen=True)
class LaunchTime:
    device_ms: float
    host_ms: float


class Plan:
    def __init__(
        self, schedule: Schedule, device: Device, shared: MutableMapping[Hashable, Uploaded], progress: Progress
    ) -> None:
        self.schedule = schedule
        self.device = device
        self._queue = cl.CommandQueue(device.context)
        self._places: dict[Storage, tuple[cl.Buffer, int]] = {}  # offsets in bytes
        self._uploads: list[Uploaded] = []
        self._checks = [
            (view, f"Layer {layer.work.name!r} ({layer.work.type}): {problem}")
            for layer in schedule.layers
            for view, problem in layer.work.checks
        ]
        launches = [launch for task in schedule.tasks for launch in task.launches]
        self._allocate(launches, shared)
        unbuilt = [
            source for source in dict.fromkeys(each.source for each in launches) if source not in device.programs
        ]
        for source in progress(unbuilt) if unbuilt else ():
            device.programs.get(source)
        self._launches = [
            (self._kernel(launch, task.layer.name), launch.global_size, launch.local_size)
            for task in schedule.tasks
            for launch in task.launches
        ]

    def _allocate(self, launches: Sequence[Launch], shared: MutableMapping[Hashable, Uploaded]) -> None:
        outputs = [view for view in self.schedule.outputs.values() if not view.is_constant]
        outputs += [view for view, _ in self._checks]
        uses = [list(self.schedule.inputs.values()), *(launch.arguments for launch in launches), outputs]
        lifetimes: dict[Storage, tuple[int, int]] = {}
        for moment, arguments in enumerate(uses):
            for storage in (argument.storage for argument in arguments if isinstance(argument, View)):
                lifetimes[storage] = (lifetimes.get(storage, (moment,))[0], moment)
        # Inputs live throughout, so that a plan can run again on what it already holds.
        lifetimes |= {view.storage: (0, len(uses)) for view in self.schedule.inputs.values()}
        computed = [storage for storage in lifetimes if storage.contents is None]
        constants = [storage for storage in lifetimes if storage.contents is not None]

        handle = self.device.handle
        needs = [Need(max(storage.nbytes, 1), *lifetimes[storage]) for storage in computed]
        addresses, sizes = plan_memory(needs, min(handle.max_mem_alloc_size, _LARGEST_ARENA), _ALIGNMENT)
        self.activation_bytes = sum(sizes)
        weights = {storage.key or storage: storage.nbytes for storage in constants}
        _check_fit(self.device, [*sizes, *weights.values()])
        arenas = [self.device.allocate(size) for size in sizes]
        for storage, address in zip(computed, addresses, strict=True):
            self._places[storage] = arenas[address.arena], address.offset
        for storage in constants:
            uploaded = shared.get(storage.key) or self._upload_constant(storage)
            if storage.key is not None:
                shared[storage.key] = uploaded
            self._uploads.append(uploaded)
            self._places[storage] = uploaded.buffer, 0

    def _upload_constant(self, storage: Storage) -> Uploaded:
        assert storage.contents is not None
        return Uploaded(self.device.allocate(storage.nbytes, storage.contents()))

    def _kernel(self, launch: Launch, layer: str) -> cl.Kernel:
        kernel = cl.Kernel(self.device.programs.get(launch.source), launch.name)
        if launch.local_size is not None and math.prod(launch.local_size) > 1:
            handle = self.device.handle
            most = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, handle)
            limits = handle.max_work_item_sizes
            if math.prod(launch.local_size) > most or any(map(int.__gt__, launch.local_size, limits)):
                raise NetconvError(
                    f"--local-size: layer {layer!r} takes at most {limits}, and {most} work-items in all."
                )
        values: list[cl.Buffer | int] = []
        for argument in launch.arguments:
            if isinstance(argument, View):
                buffer, offset = self._place(argument)
                values += [buffer, offset // argument.dtype.itemsize]
            else:
                values.append(argument)
        for index, value in enumerate(values):
            kernel.set_arg(index, struct.pack("i", value) if isinstance(value, int) else value)
        return kernel

    def _place(self, view: View) -> tuple[cl.Buffer, int]:
        buffer, start = self._places[view.storage]
        return buffer, start + view.offset * view.dtype.itemsize

    def run(self, inputs: Mapping[str, Array], meanwhile: Callable[[], object] | None = None) -> dict[str, Array]:
        """`meanwhile` is called while the device computes."""
        with self._finishing() as copies:
            self._enqueue_upload(inputs, copies)
            self._enqueue_launches()
            outputs = self._enqueue_outputs(copies)
            verdicts = [(self._enqueue_download(view, copies), problem) for view, problem in self._checks]
            if meanwhile:
                self._queue.flush()
                meanwhile()
        for verdict, problem in verdicts:
            if verdict < 0:
                raise NetconvError(problem)
        return outputs

    # The three stages of a run, for timing each alone.

    def upload(self, inputs: Mapping[str, Array]) -> None:
        with self._finishing() as copies:
            self._enqueue_upload(inputs, copies)

    def compute(self) -> None:
        with self._finishing():
            self._enqueue_launches()

    def download(self) -> dict[str, Array]:
        with self._finishing() as copies:
            return self._enqueue_outputs(copies)

    @contextmanager
    def _finishing(self) -> Iterator[list[cl.Event]]:
        """Keeps the events of copies, each of which would wait for its copy if it were dropped.

        It also waits after Ctrl-C, or kernels would go on writing to memory that Python has freed.
        """
        copies: list[cl.Event] = []
        try:
            yield copies
        finally:
            self._queue.finish()

    def _enqueue_upload(self, inputs: Mapping[str, Array], copies: list[cl.Event]) -> None:
        for name, view in self.schedule.inputs.items():
            if view.size:
                buffer, offset = self._place(view)
                array = np.ascontiguousarray(inputs[name])
                copies.append(cl.enqueue_copy(self._queue, buffer, array, dst_offset=offset, is_blocking=False))

    def _enqueue_launches(self) -> None:
        for launch in self._launches:
            cl.enqueue_nd_range_kernel(self._queue, *launch)

    def _enqueue_outputs(self, copies: list[cl.Event]) -> dict[str, Array]:
        return {name: self._enqueue_download(view, copies) for name, view in self.schedule.outputs.items()}

    def _enqueue_download(self, view: View, copies: list[cl.Event]) -> Array:
        array = view.values().copy() if view.is_constant else np.empty(view.shape, view.dtype)
        if view.size and not view.is_constant:
            buffer, offset = self._place(view)
            copies.append(cl.enqueue_copy(self._queue, array, buffer, src_offset=offset, is_blocking=False))
        return array

    def profile(self) -> list[LaunchTime]:
        """Runs again on the last inputs, and times each launch of the schedule."""
        queue = cl.CommandQueue(self.device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)
        timed = []
        for launch in self._launches:
            started = time.perf_counter()
            event = cl.enqueue_nd_range_kernel(queue, *launch)
            timed.append((event, time.perf_counter() - started))
        queue.finish()
        return [LaunchTime((event.profile.end - event.profile.start) / 1e6, host * 1e3) for event, host in timed]


def _check_fit(device: Device, sizes: Sequence[int]) -> None:
    largest, whole = device.handle.max_mem_alloc_size, device.handle.global_mem_size
    if sum(sizes) > whole or max(sizes, default=0) > largest:
        raise DeviceError(
            f"The model needs {sum(sizes) >> 20:,} MiB, {max(sizes) >> 20:,} of them in one buffer. {device} has "
            f"{whole >> 20:,} MiB, and at most {largest >> 20:,} in one buffer. Use a smaller batch or input."
        )
