"""A schedule made ready on a device: memory allocated, kernels built and their arguments set."""

import struct
import time
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from netconv.kernels.core.launch import LOST, OVERFLOWED, RANGE_FLAGS, Launch
from netconv.kernels.core.view import Storage, View
from netconv.model.errors import DeviceError, NetconvError
from netconv.model.types import INT32, Array
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.building import Progress, build_kernels
from netconv.runtime.planning.faults import Fault, KernelError
from netconv.runtime.planning.memory import Need, plan_memory
from netconv.runtime.planning.schedule import Schedule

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


@dataclass(frozen=True)
class Span:
    track: str
    name: str
    start: float  # seconds, on the clock of `time.perf_counter`
    end: float
    kernel: str = ""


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
        steps = [(task, launch) for task in schedule.tasks for launch in task.launches]
        self._allocate([launch for _, launch in steps], shared)
        # Flags for each launch, where any narrows what it stores.
        self._no_flags = np.zeros(len(steps) * any(RANGE_FLAGS in each.arguments for _, each in steps), INT32)
        self._range_flags = device.allocate(self._no_flags.nbytes, self._no_flags)
        # The first layer whose values were too large for half, and too small, in the last run.
        self.first_overflow: str | None = None
        self.first_underflow: str | None = None
        self.tasks = [task for task, _ in steps]  # one for each launch
        kernels = build_kernels(steps, device, progress, owner=self)
        for number, (kernel, (_, launch)) in enumerate(zip(kernels, steps, strict=True)):
            self._set_arguments(kernel, launch, number)
        self._launches = [
            (kernel, launch.global_size, launch.local_size) for kernel, (_, launch) in zip(kernels, steps, strict=True)
        ]

    def _allocate(self, launches: Sequence[Launch], shared: MutableMapping[Hashable, Uploaded]) -> None:
        outputs = [view for view in self.schedule.outputs.values() if not view.is_constant]
        outputs += [view for view, _ in self._checks]
        uses = [list(self.schedule.inputs.values()), *(launch.arguments for launch in launches), outputs]
        lifetimes: dict[Storage, tuple[int, int]] = {}
        for moment, arguments in enumerate(uses):
            for storage in (argument.storage for argument in arguments if isinstance(argument, View)):
                lifetimes[storage] = (lifetimes.get(storage, (moment,))[0], moment)
        lifetimes.pop(RANGE_FLAGS.storage, None)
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

    def _set_arguments(self, kernel: cl.Kernel, launch: Launch, number: int) -> None:
        values: list[cl.Buffer | int] = []
        for argument in launch.arguments:
            if argument is RANGE_FLAGS:
                values += [self._range_flags, number]
            elif isinstance(argument, View):
                buffer, offset = self._place(argument)
                values += [buffer, offset // argument.dtype.itemsize]
            else:
                values.append(argument)
        for index, value in enumerate(values):
            kernel.set_arg(index, struct.pack("i", value) if isinstance(value, int) else value)

    def _place(self, view: View) -> tuple[cl.Buffer, int]:
        buffer, start = self._places[view.storage]
        return buffer, start + view.offset * view.dtype.itemsize

    def run(self, inputs: Mapping[str, Array], meanwhile: Callable[[], object] | None = None) -> dict[str, Array]:
        """`meanwhile` is called while the device computes."""
        flags = self._no_flags.copy()
        with self._finishing() as copies:
            self._enqueue_upload(inputs, copies)
            if flags.size:
                copies.append(cl.enqueue_copy(self._queue, self._range_flags, self._no_flags, is_blocking=False))
            self._enqueue_launches()
            outputs = self._enqueue_outputs(copies)
            verdicts = [(self._enqueue_download(view, copies), problem) for view, problem in self._checks]
            if flags.size:
                copies.append(cl.enqueue_copy(self._queue, flags, self._range_flags, is_blocking=False))
            if meanwhile:
                self._queue.flush()
                meanwhile()
        if flags.size:
            self.first_overflow, self.first_underflow = (
                self.tasks[hits.argmax()].layer.name if hits.any() else None
                for hits in (flags & OVERFLOWED, flags == LOST)
            )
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
        for task, launch in zip(self.tasks, self._launches, strict=True):
            try:
                cl.enqueue_nd_range_kernel(self._queue, *launch)
            except cl.Error as error:
                choice, reason = task.choice, f"failed to launch: {error}"
                raise KernelError([Fault(task.layer.name, choice.candidate.name, reason, choice.is_forced)]) from error

    def _enqueue_outputs(self, copies: list[cl.Event]) -> dict[str, Array]:
        return {name: self._enqueue_download(view, copies) for name, view in self.schedule.outputs.items()}

    def _enqueue_download(self, view: View, copies: list[cl.Event]) -> Array:
        array = view.values().copy() if view.is_constant else np.empty(view.shape, view.dtype)
        if view.size and not view.is_constant:
            buffer, offset = self._place(view)
            copies.append(cl.enqueue_copy(self._queue, array, buffer, src_offset=offset, is_blocking=False))
        return array

    @cached_property
    def _profiling_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)

    def timeline(self, inputs: Mapping[str, Array], meanwhile: Callable[[], object]) -> list[Span]:
        """Runs, and tells when each copy and launch did."""
        usual, self._queue = self._queue, self._profiling_queue
        try:
            with self._finishing() as events:
                started = time.perf_counter()
                self._enqueue_upload(inputs, events)
                labels = [("upload", "upload", "")] * len(events)
                events += [cl.enqueue_nd_range_kernel(self._queue, *launch) for launch in self._launches]
                labels += [("kernel", task.layer.name, task.choice.candidate.name) for task in self.tasks]
                self._enqueue_outputs(events)
                labels += [("download", "download", "")] * (len(events) - len(labels))
                self._queue.flush()
                meanwhile()
        finally:
            self._queue = usual
        zero = started - min((event.profile.queued for event in events), default=0) / 1e9
        return [
            Span(track, name, zero + event.profile.start / 1e9, zero + event.profile.end / 1e9, kernel)
            for event, (track, name, kernel) in zip(events, labels, strict=True)
        ]

    def profile(self) -> list[LaunchTime]:
        """Runs again on the last inputs, and times each launch of the schedule."""
        queue, timed = self._profiling_queue, []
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
