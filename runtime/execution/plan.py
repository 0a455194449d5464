"""A schedule made ready on a device, so that a run only enqueues copies and launches."""

from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from functools import cached_property, partial
from typing import TypeVar

import numpy as np

from netconv.ir.sizes.size import size_hint
from netconv.ir.sizes.trace import Facts
from netconv.ir.types import Array, Shape
from netconv.kernels.core.launch import RANGE_FLAGS
from netconv.kernels.core.view import Storage, View
from netconv.runtime.compiler.faults import Fault, KernelError
from netconv.runtime.compiler.schedule import Schedule
from netconv.runtime.device import clock
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl, is_out_of_memory
from netconv.runtime.execution.allocation import Allocation, Place
from netconv.runtime.execution.arguments import Arguments
from netconv.runtime.execution.building import building
from netconv.runtime.execution.range_flags import NO_FINDINGS, RangeFlags
from netconv.runtime.execution.transfers import Transfers
from netconv.runtime.execution.weights import Uploaded
from netconv.runtime.options import RuntimeOptions

MOST_PLANS = 12  # that are kept, of a model or of each of its segments

Result = TypeVar("Result")


class Plan:
    def __init__(
        self, schedule: Schedule, device: Device, shared: MutableMapping[Hashable, Uploaded], options: RuntimeOptions
    ) -> None:
        self.schedule = schedule
        self.device = device
        self._queue = cl.CommandQueue(device.context)
        self._transfers = Transfers(device, self._queue)
        steps = [(task, launch) for task in schedule.tasks for launch in task.launches]
        states = {view.storage for state in schedule.states.values() for view in (state.before, state.after)}
        between = {view.storage for view in schedule.lent.values()}
        between |= {view.storage for view, _ in schedule.kept.values() if view.storage.contents is None}
        self._borrowed = set(schedule.borrowable if device.shares_memory else ())
        inputs = {view.storage for view in schedule.inputs.values()}
        self._written = {n: v for n, v in schedule.outputs.items() if v.storage in self._borrowed - inputs}
        with building(steps, device, options.progress, owner=self) as kernels:
            self.memory = Allocation(schedule, device, shared, self._borrowed | states | between)
        self._results: dict[str, Array] | None = None if self._borrowed else {}  # the outputs that kernels write
        self.tasks = [task for task, _ in steps]  # one for each launch
        are_used = any(argument is RANGE_FLAGS for _, launch in steps for argument in launch.arguments)
        self._flags = RangeFlags(device, self._transfers, self.tasks, are_used=are_used)
        self.findings = NO_FINDINGS  # of the last run
        self._arguments = Arguments(kernels, schedule.tasks, self.memory, self._flags.buffer)
        self._arguments.point_to(self.memory.places)
        self._sizes: list[object] | None = None  # that the memory and the arguments are for
        self._follow_sizes()

    @property
    def launches(self) -> list[tuple[cl.Kernel, Shape, Shape]]:
        assert self._results is not None, "upload the inputs first"
        return self._arguments.launches

    def resize(self, facts: Facts) -> bool:
        """Whether the plan serves these input sizes. If so, it is now ready for them."""
        if not self.schedule.trace.move_to(facts):
            return False
        if self._sizes != self.schedule.trace.values:
            self._follow_sizes()
        return True

    def _follow_sizes(self) -> None:
        is_whole, self._sizes = self._sizes is not None, None  # an interrupted call leaves all to be set again
        moved = self.memory.make_room()
        self._arguments.point_to(moved if is_whole else self.memory.places)
        self._arguments.resize()
        enqueue_and_wait(self._queue, self._enqueue_tables)
        self._sizes = self.schedule.trace.values

    def _enqueue_tables(self, copies: list[cl.Event]) -> None:
        for table in self.memory.tables:
            assert table.contents is not None
            self._enqueue_write(self._queue, table, self.memory.places[table], table.contents(), copies)

    def uses(self, storage: Storage) -> bool:
        return self._arguments.uses(storage)

    def lend(self, storage: Storage, buffer: cl.Buffer, offset: int = 0) -> None:
        if (place := self.memory.places.get(storage)) is None or place[0] is not buffer:
            self.memory.places[storage] = buffer, offset
            try:
                self._arguments.point_to([storage])
            except BaseException:
                del self.memory.places[storage]  # or some kernels would keep the old buffer
                raise

    def let_arrays_go(self) -> None:
        for storage in self._borrowed:
            self.memory.places.pop(storage, None)
        self._results = None if self._borrowed else {}

    def run(self, inputs: Mapping[str, Array], meanwhile: Callable[[], object] | None = None) -> dict[str, Array]:
        """`meanwhile` is called while the device computes."""

        def enqueue(copies: list[cl.Event]) -> dict[str, Array]:
            self.enqueue_upload(self._queue, inputs, copies)
            self._flags.enqueue_clear(self._queue, copies)
            self._enqueue_launches()
            outputs = self.enqueue_outputs(self._queue, copies)
            self._flags.enqueue_read(self._queue, copies)
            if meanwhile:
                self._queue.flush()
                meanwhile()
            return outputs

        outputs = self._outputs_of(enqueue)
        self.findings = self._flags.findings()
        return outputs

    def _outputs_of(self, enqueue: Callable[[list[cl.Event]], dict[str, Array]]) -> dict[str, Array]:
        try:
            outputs = enqueue_and_wait(self._queue, enqueue)
        except cl.Error as error:
            if is_out_of_memory(error):  # some drivers allocate a buffer only when a command needs it
                raise self.memory.does_not_fit() from error
            raise
        self._transfers.deliver()
        return outputs

    def for_each_plan(self, action: Callable[["Plan", int], object]) -> None:
        """As a `Course` has it."""
        action(self, 0)

    @property
    def activation_bytes(self) -> int:
        return self.memory.activation_bytes

    # The three segments of a run, for timing each alone.

    def upload(self, inputs: Mapping[str, Array]) -> None:
        enqueue_and_wait(self._queue, partial(self.enqueue_upload, self._queue, inputs))

    def compute(self) -> None:
        enqueue_and_wait(self._queue, lambda _: self._enqueue_launches())

    def download(self) -> dict[str, Array]:
        return self._outputs_of(partial(self.enqueue_outputs, self._queue))

    def enqueue_upload(self, queue: cl.CommandQueue, inputs: Mapping[str, Array], copies: list[cl.Event]) -> None:
        """A device that shares the host's memory reads the arrays themselves, and writes into new ones."""
        self._results = None
        for name, view in self.schedule.inputs.items():
            if view.storage in self._borrowed:
                array = inputs[name]
                is_plain = array.flags.aligned and array.flags.c_contiguous
                self.lend(view.storage, *self.device.borrow(array if is_plain else array.copy()))
            else:
                self._enqueue_write(queue, ("input", name), self.memory.place(view), inputs[name], copies)
        results = {}
        for name, view in self._written.items():
            results[name] = np.empty(tuple(map(size_hint, view.shape)), view.dtype)
            self.lend(view.storage, *self.device.borrow(results[name]))
        self._results = results

    def _enqueue_write(
        self, queue: cl.CommandQueue, key: Hashable, place: Place, array: Array, copies: list[cl.Event]
    ) -> None:
        if array.size:
            copies.append(self._transfers.write(queue, key, place, array))

    def _enqueue_launches(self) -> None:
        for _ in self.enqueue_launches(self._queue):
            pass

    def enqueue_launches(self, queue: cl.CommandQueue) -> Iterator[tuple[int, cl.Event]]:
        """Each with its number. Those of a loop come once for each turn."""
        launches = self.launches
        self._flags.note_launches()
        for number in self._arguments.in_order():
            try:
                event = cl.enqueue_nd_range_kernel(queue, *launches[number])
            except cl.Error as error:
                if is_out_of_memory(error):  # no fault of this kernel's
                    raise
                task, reason = self.tasks[number], f"failed to launch: {error}"
                fault = Fault(task.layer.name, task.choice.candidate.name, reason, task.choice.is_forced)
                raise KernelError([fault]) from error
            yield number, event

    def enqueue_outputs(self, queue: cl.CommandQueue, copies: list[cl.Event]) -> dict[str, Array]:
        results = self._results or {}
        return {
            name: results[name] if name in results else self._enqueue_download(queue, name, view, copies)
            for name, view in self.schedule.outputs.items()
        }

    def _enqueue_download(self, queue: cl.CommandQueue, name: str, view: View, copies: list[cl.Event]) -> Array:
        if view.is_constant:
            return view.values().copy()
        array = np.empty(tuple(map(size_hint, view.shape)), view.dtype)
        if array.size:
            copies.append(self._transfers.read(queue, ("output", name), self.memory.place(view), array))
        return array

    @cached_property
    def profiling_queue(self) -> cl.CommandQueue:
        return clock.profiling_queue(self.device)


def enqueue_and_wait(queue: cl.CommandQueue, enqueue: Callable[[list[cl.Event]], Result]) -> Result:
    """`enqueue` gets a list to keep the events of its copies in, since dropping such an event waits for its copy.

    The wait also happens after Ctrl-C, or kernels would go on writing to memory that Python has freed. A context
    manager could not promise that, because Ctrl-C can land at the start of its `__exit__`.
    """
    copies: list[cl.Event] = []
    try:
        return enqueue(copies)
    finally:
        queue.finish()
