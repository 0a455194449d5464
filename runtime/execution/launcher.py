"""One specialization, made ready on a device for one caller, so that a run only enqueues copies and launches."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np

from netconv.base.arrays import Array
from netconv.runtime.device import clock
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl, is_out_of_memory
from netconv.runtime.execution.allocation import Allocation
from netconv.runtime.execution.arguments import Arguments
from netconv.runtime.execution.building import make_kernels
from netconv.runtime.execution.range_flags import OnWarning, RangeFlags
from netconv.runtime.execution.transfers import Transfers
from netconv.runtime.execution.values import Place
from netconv.runtime.plan.failures import KernelError, KernelFailure
from netconv.runtime.plan.specialization import BufferKind, Destination, SizeValues, Specialization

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
        """The specialization's programs must have been built. `sizes` are those of its first run."""
        self.specialization = specialization
        self.device = device
        self.sizes = sizes  # what each SizeRef stands for at present
        self._is_ready = False  # whether the memory and the arguments are right for them
        self._queue = cl.CommandQueue(device.context)
        self._transfers = Transfers(device, self._queue)
        kernels = make_kernels(specialization, device, build_errors, owner=self)
        self.used_buffers = _used_buffers(specialization)
        self.memory = Allocation(specialization, device, sizes, self.used_buffers)
        self._size_buffers = [
            index for index in self.used_buffers if specialization.buffers[index].kind == BufferKind.SIZES
        ]
        self._flags: RangeFlags | None = None
        for index, buffer in enumerate(specialization.buffers):
            if buffer.kind == BufferKind.RANGE_FLAGS:
                self._flags = RangeFlags(specialization, device, self._transfers)
                self.memory.places[index] = self._flags.place
        self._arguments = Arguments(specialization, kernels, self.memory.places, sizes)

    def resize(self, sizes: SizeValues) -> None:
        """Gets ready for the sizes that `specialization.evaluate_sizes` has computed."""
        if self._is_ready and sizes == self.sizes:
            return
        was_ready, self._is_ready = self._is_ready, False  # so an interrupted call leaves all to be set again
        self.sizes = sizes
        moved = self.memory.resize(sizes)
        self._arguments.resize(sizes)
        self._arguments.point_to(moved if was_ready else self.memory.places)
        if self._size_buffers:
            writes = [Copy(index, self.memory.places[index], self.size_values(index)) for index in self._size_buffers]
            enqueue_and_wait(self._queue, lambda events: self.enqueue_writes(self._queue, writes, events))
        self._is_ready = True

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
                self._arguments.point_to([index])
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
        queue, flags = self._queue, self._flags

        def enqueue(events: list[cl.Event]) -> None:
            self.enqueue_writes(queue, writes, events)
            if flags:
                flags.enqueue_clear(queue, events)
            for _ in self.enqueue_launches(queue):
                pass
            self.enqueue_reads(queue, reads, events)
            if flags:
                flags.enqueue_read(queue, events)
            if prefetch:
                queue.flush()
                prefetch()

        self._complete(enqueue)
        if flags:
            flags.report(on_warning)

    def copy(self, writes: Sequence[Copy], reads: Sequence[Copy]) -> None:
        """Makes the copies of a run without its launches."""

        def enqueue(events: list[cl.Event]) -> None:
            self.enqueue_writes(self._queue, writes, events)
            self.enqueue_reads(self._queue, reads, events)

        self._complete(enqueue)

    def _complete(self, enqueue: Callable[[list[cl.Event]], None]) -> None:
        try:
            enqueue_and_wait(self._queue, enqueue)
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

    def enqueue_launches(
        self, queue: cl.CommandQueue, before: Callable[[int], object] | None = None
    ) -> Iterator[tuple[int, cl.Event]]:
        """Yields each launch's number and event, and tells `before` the number first. A loop's come repeatedly."""
        launches = self._arguments.launches
        if self._flags:
            self._flags.note_launches()
        for number in self._arguments.in_order():
            if before:
                before(number)
            try:
                event = cl.enqueue_nd_range_kernel(queue, *launches[number])
            except cl.Error as error:
                if is_out_of_memory(error):  # no fault of this kernel's
                    raise
                task = self.specialization.tasks[self.specialization.launches[number].task]
                layer = self.specialization.layer_of(number)
                problem = f"failed to launch: {error}"
                failure = KernelFailure(layer.name, task.kernel, problem, task.is_forced, remedy=task.remedy)
                raise KernelError([failure]) from error
            yield number, event

    @cached_property
    def profiling_queue(self) -> cl.CommandQueue:
        return clock.profiling_queue(self.device)


def _used_buffers(specialization: Specialization) -> set[int]:
    """The buffers that a kernel takes, or that an output is read from. Only these need memory on the device."""
    used = {buffer for launch in specialization.launches for _, buffer in launch.arguments if buffer is not None}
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
