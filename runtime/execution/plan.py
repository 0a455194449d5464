"""A schedule made ready on a device, so that a run only enqueues copies and launches."""

import struct
from collections.abc import Callable, Hashable, Iterator, Mapping, MutableMapping
from contextlib import contextmanager
from functools import cached_property

import numpy as np

from netconv.kernels.core.launch import LOST, OVERFLOWED, RANGE_FLAGS, Launch
from netconv.kernels.core.view import View
from netconv.model.errors import NetconvError
from netconv.model.types import INT32, Array
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.allocation import Allocation, Uploaded
from netconv.runtime.execution.building import build_kernels
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.planning.faults import Fault, KernelError
from netconv.runtime.planning.schedule import Schedule


class Plan:
    def __init__(
        self, schedule: Schedule, device: Device, shared: MutableMapping[Hashable, Uploaded], options: RuntimeOptions
    ) -> None:
        self.schedule = schedule
        self.device = device
        self._queue = cl.CommandQueue(device.context)
        self._checks = [
            (view, f"Layer {layer.work.name!r} ({layer.work.type}): {problem}")
            for layer in schedule.layers
            for view, problem in layer.work.checks
        ]
        steps = [(task, launch) for task in schedule.tasks for launch in task.launches]
        self.memory = Allocation(schedule, device, shared)
        # Flags for each launch, where any narrows what it stores.
        self._no_flags = np.zeros(len(steps) * any(RANGE_FLAGS in launch.arguments for _, launch in steps), INT32)
        self._range_flags = device.allocate(self._no_flags.nbytes, self._no_flags)
        # The first layer whose values were too large for half, and too small, in the last run.
        self.first_overflow: str | None = None
        self.first_underflow: str | None = None
        self.tasks = [task for task, _ in steps]  # one for each launch
        kernels = build_kernels(steps, device, options.progress, owner=self)
        for number, (kernel, (_, launch)) in enumerate(zip(kernels, steps, strict=True)):
            self._set_arguments(kernel, launch, number)
        self.launches = [
            (kernel, launch.global_size, launch.local_size) for kernel, (_, launch) in zip(kernels, steps, strict=True)
        ]

    def _set_arguments(self, kernel: cl.Kernel, launch: Launch, number: int) -> None:
        values: list[cl.Buffer | int] = []
        for argument in launch.arguments:
            if argument is RANGE_FLAGS:
                values += [self._range_flags, number]
            elif isinstance(argument, View):
                buffer, offset = self.memory.place(argument)
                values += [buffer, offset // argument.dtype.itemsize]
            else:
                values.append(argument)
        for index, value in enumerate(values):
            kernel.set_arg(index, struct.pack("i", value) if isinstance(value, int) else value)

    def run(self, inputs: Mapping[str, Array], meanwhile: Callable[[], object] | None = None) -> dict[str, Array]:
        """`meanwhile` is called while the device computes."""
        flags = self._no_flags.copy()
        with finishing(self._queue) as copies:
            self.enqueue_upload(self._queue, inputs, copies)
            if flags.size:
                copies.append(cl.enqueue_copy(self._queue, self._range_flags, self._no_flags, is_blocking=False))
            self._enqueue_launches()
            outputs = self.enqueue_outputs(self._queue, copies)
            verdicts = [(self._enqueue_download(self._queue, view, copies), problem) for view, problem in self._checks]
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
        with finishing(self._queue) as copies:
            self.enqueue_upload(self._queue, inputs, copies)

    def compute(self) -> None:
        with finishing(self._queue):
            self._enqueue_launches()

    def download(self) -> dict[str, Array]:
        with finishing(self._queue) as copies:
            return self.enqueue_outputs(self._queue, copies)

    def enqueue_upload(self, queue: cl.CommandQueue, inputs: Mapping[str, Array], copies: list[cl.Event]) -> None:
        for name, view in self.schedule.inputs.items():
            if view.size:
                buffer, offset = self.memory.place(view)
                array = np.ascontiguousarray(inputs[name])
                copies.append(cl.enqueue_copy(queue, buffer, array, dst_offset=offset, is_blocking=False))

    def _enqueue_launches(self) -> None:
        for task, launch in zip(self.tasks, self.launches, strict=True):
            try:
                cl.enqueue_nd_range_kernel(self._queue, *launch)
            except cl.Error as error:
                choice, reason = task.choice, f"failed to launch: {error}"
                raise KernelError([Fault(task.layer.name, choice.candidate.name, reason, choice.is_forced)]) from error

    def enqueue_outputs(self, queue: cl.CommandQueue, copies: list[cl.Event]) -> dict[str, Array]:
        return {name: self._enqueue_download(queue, view, copies) for name, view in self.schedule.outputs.items()}

    def _enqueue_download(self, queue: cl.CommandQueue, view: View, copies: list[cl.Event]) -> Array:
        array = view.values().copy() if view.is_constant else np.empty(view.shape, view.dtype)
        if view.size and not view.is_constant:
            buffer, offset = self.memory.place(view)
            copies.append(cl.enqueue_copy(queue, array, buffer, src_offset=offset, is_blocking=False))
        return array

    @cached_property
    def profiling_queue(self) -> cl.CommandQueue:
        return cl.CommandQueue(self.device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)


@contextmanager
def finishing(queue: cl.CommandQueue) -> Iterator[list[cl.Event]]:
    """Keeps the events of copies, each of which would wait for its copy if it were dropped.

    It also waits after Ctrl-C, or kernels would go on writing to memory that Python has freed.
    """
    copies: list[cl.Event] = []
    try:
        yield copies
    finally:
        queue.finish()
