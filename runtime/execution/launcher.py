"""One specialization, made ready on a device for one caller, so that a run only enqueues copies and launches."""

import logging
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from netconv.base.arrays import Array, Shape
from netconv.runtime.device import clock
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl, is_out_of_memory
from netconv.runtime.execution.allocation import Allocation
from netconv.runtime.execution.arguments import Arguments
from netconv.runtime.execution.building import build_programs, make_kernels
from netconv.runtime.execution.range_flags import OnWarning, RangeFlags
from netconv.runtime.execution.transfers import Transfers
from netconv.runtime.execution.values import Place
from netconv.runtime.plan.failures import KernelError, KernelFailure
from netconv.runtime.plan.specialization import (
    BufferKind,
    Destination,
    PlannedLaunch,
    PlannedLoop,
    SizeValues,
    Specialization,
)

log = logging.getLogger(__name__)

Result = TypeVar("Result")
Prefetch = Callable[[], object] | None  # the host's work while the device computes, such as reading a batch


class Copy(NamedTuple):
    """A transfer between an array and a place on the device. `key` names what is copied."""

    key: Hashable
    place: Place
    array: Array


class Launcher:
    """Holds the kernel objects with their arguments, and the arenas. It is not safe for threads."""

    def __init__(
        self, specialization: Specialization, device: Device, sizes: SizeValues, build_errors: Mapping[str, str]
    ) -> None:
        """The programs of the merged launches, or else of the others, must have been built. `sizes` are the first."""
        self.specialization = specialization
        self.device = device
        self.sizes = sizes  # what each SizeRef stands for at present
        self._is_ready = False  # whether the memory and the arguments are right for them
        self._queue = cl.CommandQueue(device.context)
        self._transfers = Transfers(device, self._queue)
        self.used_buffers = _used_buffers(specialization)
        self.memory = Allocation(specialization, device, sizes, self.used_buffers)
        self._size_buffers = [
            index for index in self.used_buffers if specialization.buffers[index].kind == BufferKind.SIZES
        ]
        self.flags: RangeFlags | None = None
        for index, buffer in enumerate(specialization.buffers):
            if buffer.kind == BufferKind.RANGE_FLAGS:
                self.flags = RangeFlags(specialization, device, self._transfers)
                self.memory.places[index] = self.flags.place
        self._arguments: list[Arguments] = []  # of the merged launches and of the separate ones, once they are needed
        self._separate: Arguments | None = None
        self._merged = self._merged_arguments(build_errors)
        if self._merged is None:
            self.prepare_separate_launches(build_errors)

    def _merged_arguments(self, build_errors: Mapping[str, str]) -> Arguments | None:
        merged = merged_launches(self.specialization, self.device)
        if problem := next(filter(None, (build_errors.get(launch.source) for launch in merged)), None):
            _notice_unmerged(problem)
        if problem or not merged:
            return None
        kernels = [self.device.programs.kernel(launch.source, launch.function, self) for launch in merged]
        return self._new_arguments(merged, (), kernels)

    def prepare_separate_launches(self, build_errors: Mapping[str, str] | None = None) -> Arguments:
        """Where launches are merged, only a profile or a check needs them, and so their programs are built late."""
        if self._separate is None:
            specialization, known = self.specialization, build_errors or {}
            sources = (launch.source for launch in specialization.launches if launch.source not in known)
            errors, _ = build_programs(sources, self.device, iter, while_building=lambda: None)
            kernels = make_kernels(specialization, self.device, {**known, **errors}, owner=self)
            self._separate = self._new_arguments(specialization.launches, specialization.loops, kernels)
        return self._separate

    def _new_arguments(
        self, launches: Sequence[PlannedLaunch], loops: Sequence[PlannedLoop], kernels: Sequence[cl.Kernel]
    ) -> Arguments:
        arguments = Arguments(launches, loops, self.specialization.buffers, kernels, self.memory.places, self.sizes)
        if self._is_ready:
            arguments.resize(self.sizes)
            arguments.point_to(self.memory.places)
        self._arguments.append(arguments)
        return arguments

    def resize(self, sizes: SizeValues) -> None:
        """Gets ready for the sizes that `specialization.evaluate_sizes` has computed."""
        if self._is_ready and sizes == self.sizes:
            return
        was_ready, self._is_ready = self._is_ready, False  # so an interrupted call leaves all to be set again
        self.sizes = sizes
        moved = self.memory.resize(sizes)
        for arguments in self._arguments:
            arguments.resize(sizes)
            arguments.point_to(moved if was_ready else self.memory.places)
        if self._merged and (moved or not was_ready):
            self.memory.write_addresses()
        if self._size_buffers:
            writes = [Copy(index, self.memory.places[index], self.size_values(index)) for index in self._size_buffers]
            enqueue_and_wait(queue := self.queue, lambda events: self.enqueue_writes(queue, writes, events))
        self._is_ready = True

    @property
    def queue(self) -> cl.CommandQueue:
        """The one for a run at the present sizes."""
        return (self.specialization.dispatch.is_brief_at(self.sizes) and self.synchronous_queue) or self._queue

    @cached_property
    def synchronous_queue(self) -> cl.CommandQueue | None:
        return self.device.synchronous_queue()

    def size_values(self, index: int) -> Array:
        """The present contents of a buffer that holds sizes."""
        buffer = self.specialization.buffers[index]
        return np.array([self.sizes[element] for element in buffer.elements], buffer.dtype)

    def attach(self, index: int, place: Place) -> None:
        """Gives an external buffer its memory."""
        places = self.memory.places
        if (old := places.get(index)) is None or old[0] is not place[0]:
            places[index] = place
            try:
                for arguments in self._arguments:
                    arguments.point_to([index])
            except BaseException:
                del places[index]  # or some kernels would keep the old buffer
                raise

    def detach(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.memory.places.pop(index, None)

    def detach_inputs(self) -> None:
        """Lets go of the inputs' buffers. They otherwise stay attached, as a state's is the same in the next run."""
        self.detach([each.buffer for each in self.specialization.inputs])

    def run(
        self, writes: Sequence[Copy], reads: Sequence[Copy], on_warning: OnWarning, prefetch: Prefetch = None
    ) -> None:
        """Enqueues the writes, the launches and the reads, and waits for them."""
        queue, flags = self.queue, self.flags

        def enqueue(events: list[cl.Event]) -> None:
            self.enqueue_writes(queue, writes, events)
            if flags:
                flags.enqueue_clear(queue, events)
            for _ in self.enqueue_launches(queue, may_merge=True):
                pass
            self.enqueue_reads(queue, reads, events)
            if flags:
                flags.enqueue_read(queue, events)
            if prefetch:
                queue.flush()
                prefetch()

        self._complete(queue, enqueue)
        if flags:
            flags.report(on_warning)

    def copy(self, writes: Sequence[Copy], reads: Sequence[Copy]) -> None:
        """Makes the copies of a run without its launches."""

        def enqueue(events: list[cl.Event]) -> None:
            self.enqueue_writes(self._queue, writes, events)
            self.enqueue_reads(self._queue, reads, events)

        self._complete(self._queue, enqueue)

    def _complete(self, queue: cl.CommandQueue, enqueue: Callable[[list[cl.Event]], None]) -> None:
        try:
            enqueue_and_wait(queue, enqueue)
        except cl.Error as error:
            if is_out_of_memory(error):  # some drivers allocate a buffer only when a command needs it
                raise self.memory.does_not_fit() from error
            raise
        self._transfers.deliver()

    def enqueue_writes(self, queue: cl.CommandQueue, writes: Sequence[Copy], events: list[cl.Event]) -> None:
        for write in writes:
            events.append(self._transfers.write(queue, *write))

    def enqueue_reads(self, queue: cl.CommandQueue, reads: Sequence[Copy], events: list[cl.Event]) -> None:
        for read in reads:
            events.append(self._transfers.read(queue, *read))

    def fixed_launches(self) -> list[tuple[cl.Kernel, Shape, Shape]] | None:
        """What a run enqueues at the present sizes, or None if the host sets arguments in between, for a loop."""
        arguments = self._merged or self.prepare_separate_launches()
        return None if arguments.loops else [arguments.launches[number] for number in arguments.in_order()]

    def enqueue_launches(
        self, queue: cl.CommandQueue, before: Callable[[int], object] | None = None, *, may_merge: bool = False
    ) -> Iterator[tuple[int, cl.Event]]:
        """Yields each launch's number and event, and tells `before` the number first. A loop's come repeatedly."""
        arguments = (may_merge and self._merged) or self.prepare_separate_launches()
        launches = arguments.launches
        if self.flags:
            self.flags.note_launches()
        for number in arguments.in_order():
            if before:
                before(number)
            try:
                event = cl.enqueue_nd_range_kernel(queue, *launches[number])
            except cl.Error as error:
                if is_out_of_memory(error):  # no fault of this kernel's
                    raise
                if arguments is self._merged:  # which kernel is at fault shows once they are apart
                    self._merged = None
                    _notice_unmerged(f"failed to launch: {error}")
                    yield from self.enqueue_launches(queue)
                    return
                task = self.specialization.tasks[self.specialization.launches[number].task]
                layer = self.specialization.layer_of(number)
                problem = f"failed to launch: {error}"
                failure = KernelFailure(layer.name, task.kernel, problem, task.is_forced, remedy=task.remedy)
                raise KernelError([failure]) from error
            yield number, event

    @cached_property
    def profiling_queue(self) -> cl.CommandQueue:
        return clock.profiling_queue(self.device)


def merged_launches(specialization: Specialization, device: Device) -> tuple[PlannedLaunch, ...]:
    """Returns them if the device should take them. They find their buffers by the host's addresses."""
    dispatch = specialization.dispatch
    has_more_cores = 0 < dispatch.most_cores < device.description.compute_units
    return dispatch.merged if dispatch.merged and not has_more_cores and device.shares_memory else ()


def _notice_unmerged(problem: str) -> None:
    log.warning(f"Starting the kernels one by one, as with --no-merge-launches, because their merged one {problem}")


def _used_buffers(specialization: Specialization) -> set[int]:
    """The buffers that a kernel takes, or that an output is read from. Only these need memory on the device."""
    used = {buffer for launch in specialization.all_launches for _, buffer in launch.arguments if buffer is not None}
    for output in specialization.outputs:
        if output.buffer is not None and output.destination != Destination.DEVICE:
            is_on_host = specialization.buffers[output.buffer].kind in (BufferKind.CONSTANT, BufferKind.SIZES)
            if not is_on_host:
                used.add(output.buffer)
    return used


def enqueue_and_wait(queue: cl.CommandQueue, enqueue: Callable[[list[cl.Event]], Result]) -> Result:
    """`enqueue` gets a list to keep the events of its copies in, since dropping such an event waits for its copy.

    The wait also happens after Ctrl-C, or kernels would go on writing to memory that Python has freed. A context
    manager could not promise that, because Ctrl-C can land at the start of its `__exit__`.
    """
    events: list[cl.Event] = []
    try:
        return enqueue(events)
    finally:
        queue.finish()
