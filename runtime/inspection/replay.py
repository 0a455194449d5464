"""A run that can be repeated, as a whole or in parts, without advancing the state."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from netconv.ir.types import Array, Shape
from netconv.runtime.checking.alone import standalone_of
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.schedule import Schedule, ScheduledLayer, Task
from netconv.runtime.device.devices import Device
from netconv.runtime.execution.execution import Execution, Scope
from netconv.runtime.execution.executor import Executor
from netconv.runtime.execution.launcher import Launcher
from netconv.runtime.execution.range_flags import ignore_warning
from netconv.runtime.execution.segments import SegmentRun, SegmentRunner

ScheduleOf = Callable[[Launcher], Schedule]


class _Directed(Execution):
    """An execution that hands each prepared segment to a function, and prefers the launchers of an earlier one."""

    def __init__(
        self, executor: Executor, runner: SegmentRunner, earlier: list[Launcher], act: Callable[[SegmentRun], object]
    ) -> None:
        super().__init__(runner, executor.copier, executor.random_keys(executor.runs))
        self._earlier, self._act = iter(earlier), act
        self.order: list[Launcher] = []

    def run_segment(self, segment: int, scope: Scope, iterations: Shape) -> Scope:
        run = self._runner.prepare(segment, scope, partial(self._random_key, iterations), next(self._earlier, None))
        self.launchers[run.launcher] += 1
        self.order.append(run.launcher)
        self._act(run)
        return run.outputs


class Replay:
    """It runs once when it is made, and from then on takes the same launchers. Its inputs must keep their shapes."""

    def __init__(
        self,
        executor: Executor,
        runner: SegmentRunner,
        inputs: Mapping[str, Any],
        schedule_of: ScheduleOf | None,
        layer_types: Mapping[str, str],
    ) -> None:
        self.device = executor.copier.device
        self._executor, self._runner = executor, runner
        self._schedule_of, self._layer_types = schedule_of, layer_types
        self._order: list[Launcher] = []
        self._results: Scope = {}
        self._unread: list[SegmentRun] = []  # the segments that have outputs for the host
        self.set_inputs(inputs)
        self._first = self._execute(self._compute_segment)
        self._order = self._first.order

    @classmethod
    def of_schedule(cls, schedule: Schedule, device: Device, inputs: Mapping[str, Array]) -> "Replay":
        """Runs a schedule that belongs to no model."""
        standalone = standalone_of(schedule, device)
        return cls(standalone.executor, standalone.runner, inputs, lambda _: schedule, {})

    def set_inputs(self, inputs: Mapping[str, Any]) -> None:
        self._scope = self._executor.scope_of(inputs)

    # The three parts of a run, for timing each alone.

    def upload(self, inputs: Mapping[str, Any]) -> None:
        """Sets the inputs, and brings those of the first segment to the device."""
        self.set_inputs(inputs)
        first = next(iter(self._executor.plan.main.steps), None)
        if isinstance(first, int):
            random_key = partial(self._executor.random_keys(self._executor.runs), ())
            run = self._runner.prepare(first, self._scope, random_key, self._order[0])
            run.launcher.copy(run.writes, ())

    def compute(self) -> None:
        self._execute(self._compute_segment)

    def download(self) -> dict[str, Any]:
        for run in self._unread:
            run.launcher.copy((), run.reads)
        return self._executor.as_arrays(self._results)

    def _compute_segment(self, run: SegmentRun) -> None:
        run.launcher.run(run.writes, (), ignore_warning)
        if run.reads:
            self._unread.append(run)

    def for_each_segment(self, action: Callable[[SegmentRun, int], object]) -> None:
        """Runs again, and leaves the launching to `action`. That is told where the segment starts in `tasks`."""
        starts, count = {}, 0
        for launcher in self._first.launchers:
            launcher.prepare_separate_launches()
            starts[launcher] = count
            count += len(launcher.specialization.launches)
        self._execute(lambda run: action(run, starts[run.launcher]))

    def _execute(self, act: Callable[[SegmentRun], object]) -> _Directed:
        self._results, self._unread = {}, []
        plan, execution = self._executor.plan, _Directed(self._executor, self._runner, self._order, act)
        self._results = dict(zip(plan.outputs, execution.run(plan.main, self._scope), strict=True))
        return execution

    @property
    def launchers(self) -> list[Launcher]:
        """In the order that `for_each_segment` counts their launches."""
        return list(self._first.launchers)

    @cached_property
    def tasks(self) -> list[Task]:
        """The task of each launch."""
        return [task for task in self.schedule.tasks for _ in task.launches]

    @cached_property
    def schedule(self) -> Schedule:
        assert self._schedule_of is not None
        return whole_schedule(self._first, self._schedule_of, self._layer_types)

    @property
    def activation_bytes(self) -> int:
        return sum(launcher.memory.activation_bytes for launcher in self._first.launchers)


def whole_schedule(execution: Execution, schedule_of: ScheduleOf, layer_types: Mapping[str, str]) -> Schedule:
    """Lists each layer once, with all that it did in any segment and iteration, at the sizes of its latest run."""
    layers: dict[str, ScheduledLayer] = {}
    for layer in _layers(execution, schedule_of):
        work = replace(layer.work, type=layer_types.get(layer.work.name, layer.work.type))
        before = layers.get(work.name)
        if before and before.tasks:
            work = replace(before.work, problems=[*before.work.problems, *work.problems])
        elif before and before.work.status == "EXECUTED" and not layer.tasks:
            continue
        layers[work.name] = ScheduledLayer(work, [*(before.tasks if before else ()), *layer.tasks])
    tasks = [task for launcher in execution.launchers for task in schedule_of(launcher).tasks]
    return Schedule({}, [], list(layers.values()), tasks)


def _layers(execution: Execution, schedule_of: ScheduleOf) -> Iterator[ScheduledLayer]:
    for step in execution.controls:
        yield ScheduledLayer(LayerWork(step.name, step.op, "EXECUTED", "the host directs it"))
    for launcher, runs in execution.launchers.items():
        schedule = schedule_of(launcher)
        if schedule.trace:  # its sizes show these values from now on
            schedule.trace.values = launcher.sizes[: len(schedule.trace.values)]
        for layer in schedule.layers:
            yield replace(layer, work=replace(layer.work, problems=[*layer.work.problems] * runs))
