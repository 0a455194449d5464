"""Gets one segment ready to run: picks a launcher whose guards hold, and attaches its buffers."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol, TypeVar

import numpy as np

from netconv.base.arrays import Array, Shape
from netconv.base.errors import NetconvError
from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.launcher import Copy, Launcher, Prefetch
from netconv.runtime.execution.range_flags import OnWarning
from netconv.runtime.execution.values import BufferPool, Item, Value
from netconv.runtime.plan.guard_inputs import RANDOM_KEY, GuardInputs
from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan.specialization import BufferKind, Destination, SegmentInput, SegmentOutput, SizeValues

MOST_SPECIALIZATIONS = 12  # that are kept of each segment

Entry = TypeVar("Entry")


def moved_to_front(entry: Entry, recent: Sequence[Entry]) -> list[Entry]:
    """Returns a new list of a segment's recently used entries, which drops the oldest if there are too many."""
    others = [each for each in recent if each is not entry]
    return [entry, *others[: MOST_SPECIALIZATIONS - 1]]


class LauncherSource(Protocol):
    """A session's is a `CompilingSource` (`runtime/on_demand.py`). A `StandalonePlan` has one that cannot compile."""

    def launcher(self, segment: int, inputs: GuardInputs, recent: Sequence[Launcher]) -> tuple[Launcher, SizeValues]:
        """Returns one of the segment's recent launchers, or else a new one, with its sizes for these inputs."""


@dataclass(slots=True)
class SegmentRun:
    """A launcher with everything attached. The outputs have their elements once `run` has returned."""

    launcher: Launcher
    inputs: Mapping[str, Value]
    capacities: dict[str, Shape] = field(default_factory=dict)  # of the inputs that are appended to
    outputs: dict[str, Item] = field(default_factory=dict)
    probes: dict[str, Array] = field(default_factory=dict)
    writes: list[Copy] = field(default_factory=list)
    reads: list[Copy] = field(default_factory=list)
    callers_buffers: list[int] = field(default_factory=list)  # which must not keep the caller's arrays alive

    def run(self, on_warning: OnWarning, prefetch: Prefetch = None) -> None:
        try:
            self.launcher.run(self.writes, self.reads, on_warning, prefetch)
        finally:
            self.launcher.detach(self.callers_buffers)


class SegmentRunner:
    """Keeps the recent launchers of each segment, and the pools that its inputs and outputs get their buffers from."""

    def __init__(self, plan: Plan, copier: Copier, source: LauncherSource) -> None:
        self._plan, self._copier, self._source = plan, copier, source
        self.launchers: list[list[Launcher]] = [[] for _ in plan.segments]  # the most recently used first
        self._pools: dict[str, BufferPool] = defaultdict(BufferPool)  # by tensor
        self.on_device: Collection[str] = ()  # the tensors for the host that the caller wants on the device instead
        self.preparations = 0  # so far. Each may change the launchers' sizes and buffers.

    def prepare(
        self, segment: int, scope: Mapping[str, Item], random_key: Callable[[], Array], prefer: Launcher | None = None
    ) -> SegmentRun:
        self.preparations += 1
        inputs = {name: _tensor(name, scope[name]) for name in self._plan.segments[segment].inputs}
        copier = self._copier
        guard_inputs = GuardInputs(
            inputs, lambda name: random_key() if name == RANDOM_KEY else copier.array(inputs[name])
        )
        run = SegmentRun(self._launcher(segment, guard_inputs, prefer), inputs)
        for planned_input in run.launcher.specialization.inputs:
            self._attach_input(run, planned_input, inputs[planned_input.name])
        for output in run.launcher.specialization.outputs:
            value = self._output(run, output)
            if output.destination == Destination.PROBE:
                assert value.array is not None
                run.probes[output.name] = value.array
            else:
                run.outputs[output.name] = value
        return run

    def detach_inputs(self) -> None:
        for recent in filter(None, self.launchers):
            recent[0].detach_inputs()

    def _launcher(self, segment: int, guard_inputs: GuardInputs, prefer: Launcher | None) -> Launcher:
        """Returns a launcher that is ready for the inputs' sizes."""
        recent = self.launchers[segment]
        launcher, sizes = self._source.launcher(segment, guard_inputs, [prefer, *recent] if prefer else recent)
        if not recent or recent[0] is not launcher:
            if recent:
                recent[0].detach_inputs()  # or it would keep a buffer that the state has outgrown
            self.launchers[segment] = moved_to_front(launcher, recent)
        launcher.resize(sizes)
        return launcher

    def _attach_input(self, run: SegmentRun, planned: SegmentInput, value: Value) -> None:
        launcher = run.launcher
        if planned.buffer not in launcher.used_buffers and not planned.is_appended_to:
            return
        capacity = tuple([launcher.sizes[extent] for extent in planned.capacity])
        if planned.is_appended_to:
            run.capacities[planned.name] = capacity
            if value.capacity != capacity or value.appended_by != planned.name:
                moved = self._copied(run, value, capacity)
                # The state has outgrown its buffer, or is new. The value itself moves, so that it no longer holds the
                # old buffer, and a repeated run need not copy it again.
                value.place, value.capacity, value.appended_by = moved.place, capacity, planned.name
        elif not value.is_laid_out_for(capacity):
            value = self._copied(run, value, capacity)
        if value.place is None and not self._copier.is_zero_copy:
            assert value.array is not None
            place = self._pools[planned.name].give_buffer(value, launcher.device)
            if value.array.size:
                run.writes.append(Copy(("input", planned.name), place, value.array))
        launcher.attach(planned.buffer, value.place or self._copier.place(value))
        if value.array is not None and self._copier.is_zero_copy:
            run.callers_buffers.append(planned.buffer)

    def _copied(self, run: SegmentRun, value: Value, capacity: Shape) -> Value:
        """Copies the value to another layout. It may be attached under another name too, and still await its upload."""
        if any(write.place is value.place for write in run.writes):
            run.launcher.copy(run.writes, ())
        return self._copier.copied(value, capacity)

    def _output(self, run: SegmentRun, output: SegmentOutput) -> Value:
        """Returns the value that the output will be, with its buffer attached and its read noted."""
        launcher = run.launcher
        shape = tuple([launcher.sizes[extent] for extent in output.shape])
        if output.buffer is None:
            return Value(output.dtype, shape, labels=output.labels)
        if output.aliases is not None:
            return _aliasing(run, output.aliases, output.buffer, shape)
        value = Value(output.dtype, shape, order=output.order, labels=output.labels)
        buffer, start = launcher.specialization.buffers[output.buffer], launcher.sizes[output.offset]
        if buffer.kind in (BufferKind.CONSTANT, BufferKind.SIZES):
            known = buffer.constant.array if buffer.constant else launcher.size_values(output.buffer)
            value.array = known.ravel()[start : start + math.prod(shape)].reshape(shape)
            return value
        if output.destination == Destination.DEVICE or (output.has_own_buffer and output.name in self.on_device):
            launcher.attach(output.buffer, self._pools[output.name].give_buffer(value, launcher.device))
            return value
        value.array = np.empty(shape, output.dtype)
        value.is_for_caller = True
        if output.has_own_buffer and self._copier.is_zero_copy:
            launcher.attach(output.buffer, self._copier.place(value))
            run.callers_buffers.append(output.buffer)
            return value
        if output.has_own_buffer:
            launcher.attach(output.buffer, self._pools[output.name].give_buffer(value, launcher.device))
        if value.array.size:
            memory, offset = launcher.memory.places[output.buffer]
            place = memory, offset + start * output.dtype.itemsize
            run.reads.append(Copy((output.destination, output.name), place, value.array))
        return value


def _aliasing(run: SegmentRun, name: str, buffer: int, shape: Shape) -> Value:
    """Returns the input of that name, or the longer value in its buffer that appending to it makes."""
    before = run.inputs[name]
    if shape == before.shape:
        return before
    place = run.launcher.memory.places[buffer]
    return Value(before.dtype, shape, place=place, capacity=run.capacities[name], appended_by=name)


def _tensor(name: str, item: Item) -> Value:
    if not isinstance(item, Value):
        raise NetconvError(f"{name!r} is a sequence or an optional, but a layer takes it for a tensor.")
    return item
