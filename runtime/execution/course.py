"""One run of a model of several segments. Profiles and tuning can take it again, as they do a plan."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from netconv.analysis.partition.program import Control, Program, Segment
from netconv.ir.graph import Model
from netconv.ir.types import Array, Shape, TensorType
from netconv.runtime.compiler.input_sizes import declared_labels
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.lowering.segment import Probe
from netconv.runtime.compiler.schedule import Schedule, ScheduledLayer, Task
from netconv.runtime.device.devices import Device
from netconv.runtime.execution.control import Interpreter, Scope
from netconv.runtime.execution.plan import Plan
from netconv.runtime.execution.range_flags import NO_FINDINGS
from netconv.runtime.execution.stage_plans import StagePlans
from netconv.runtime.execution.values import Item, Value, ValueSequence


@dataclass(frozen=True)
class Staged:
    """What all courses through a model share."""

    model: Model
    program: Program
    weights: Scope
    device: Device


class Course:
    """`plans` and `key`, which is that of random draws, depend on the turns of the open loops.

    Only one that is `repeatable` remembers its way, since a loop may be long.
    """

    def __init__(
        self,
        staged: Staged,
        plans: Callable[[Shape], StagePlans],
        key: Callable[[Shape], Array],
        probe: Probe,
        *,
        repeatable: bool,
    ) -> None:
        self._staged, self._model, self.device = staged, staged.model, staged.device
        self._plans, self._key, self._probe, self._is_repeatable = plans, key, probe, repeatable
        self._mover = plans(()).mover
        self._given: dict[str, Item] = {}
        self._way: list[Plan] = []
        self._runs = Counter[Plan]()
        self._controls: dict[Control, None] = {}
        self.results: dict[str, Item] = {}
        self.probed: list[tuple[Shape, Mapping[str, Array]]] = []  # what each segment copied out, with its turns
        self.findings = NO_FINDINGS

    def run(self, inputs: Mapping[str, Any], meanwhile: Callable[[], object] | None = None) -> dict[str, Any]:
        self.upload(inputs)
        self.compute(meanwhile)
        return self.download()

    def upload(self, inputs: Mapping[str, Any]) -> None:
        """Each is an array, a list of them, None or a `Value`. The copying waits until a segment needs it."""
        for tensor in self._model.graph.inputs:
            given = inputs.get(tensor.name, self._given.get(tensor.name))  # a state may be left out
            if isinstance(given, list):
                given = ValueSequence(map(Value.of, given))
            elif given is not None and not isinstance(given, Value):
                given = Value.of(given, declared_labels(tensor.shape, given.ndim, first_axis_varies=False))
            self._given[tensor.name] = given

    def compute(self, meanwhile: Callable[[], object] | None = None) -> None:
        waiting = [meanwhile] if meanwhile else []

        def run_plan(plan: Plan, turns: Shape) -> None:
            if copied := plan.run({}, waiting.pop() if waiting else None):
                self.probed.append((turns, copied))
            if plan.findings is not NO_FINDINGS:
                self.findings |= plan.findings

        self._go(run_plan)
        for left in waiting:
            left()

    def download(self, without: Sequence[str] = ()) -> dict[str, Any]:
        copied = self._mover.copied_out
        return {
            name: list(map(copied, item)) if isinstance(item, ValueSequence) else item and copied(item)
            for name, item in self.results.items()
            if name not in without
        }

    def let_arrays_go(self) -> None:
        self._given, self.results = {}, {}

    def for_each_plan(self, action: Callable[[Plan, int], object]) -> None:
        """Runs again, with `action` in place of each plan's own run. It is told where its launches are in `tasks`."""
        starts, count = {}, 0
        for plan in self._runs:
            starts[plan], count = count, count + len(plan.tasks)
        self._go(lambda plan, _: action(plan, starts[plan]))

    def _go(self, run_plan: Callable[[Plan, Shape], object]) -> None:
        is_first, way = not self._runs, iter(self._way[:])

        def run_stage(segment: Segment, scope: Scope, turns: Shape) -> Scope:
            plan, outputs = self._plans(turns).ready(segment, scope, partial(self._key, turns), next(way, None))
            if is_first:
                self._way += [plan] * self._is_repeatable
                self._runs[plan] += 1
            run_plan(plan, turns)
            return outputs

        self.results = {}
        interpreter = Interpreter(self._mover, self._model.opset, run_stage, self._note)
        results = interpreter.run(self._staged.program, self._given, self._staged.weights)
        self.results = dict(zip((tensor.name for tensor in self._model.graph.outputs), results, strict=True))

    def _note(self, control: Control, results: Scope, turns: Shape) -> Scope:
        self._controls.setdefault(control)
        if not self._probe.watched or (any(turns) and not self._probe.in_every_turn):
            return results
        seen = {name: item for name, item in results.items() if name in self._probe.watched and isinstance(item, Value)}
        self.probed.append((turns, {name: self._mover.copied_out(value) for name, value in seen.items()}))
        others = {name: Value.of(array) for name in seen if (array := self._probe.replacements.get(name)) is not None}
        return {**results, **{n: new for n, new in others.items() if TensorType.of(new) == TensorType.of(seen[n])}}

    @property
    def tasks(self) -> list[Task]:
        return [task for plan in self._runs for task in plan.tasks]

    @property
    def activation_bytes(self) -> int:
        return sum(plan.activation_bytes for plan in self._runs)

    @cached_property
    def schedule(self) -> Schedule:
        """Each layer once, with all that it did in any segment and turn."""
        types = {operation.name: operation.op for operation in self._model.operations()}
        layers: dict[str, ScheduledLayer] = {}
        for layer in self._layers():
            own = replace(layer.work, type=types.get(layer.work.name, layer.work.type))
            if (before := layers.get(own.name)) and before.tasks:
                own = replace(before.work, problems=[*before.work.problems, *own.problems])
            elif before and before.work.status == "EXECUTED" and not layer.tasks:
                continue
            layers[own.name] = ScheduledLayer(own, [*(before.tasks if before else ()), *layer.tasks])
        return Schedule({}, {}, list(layers.values()), [task for plan in self._runs for task in plan.schedule.tasks])

    def _layers(self) -> Iterator[ScheduledLayer]:
        for operation in (control.operation for control in self._controls):
            yield ScheduledLayer(LayerWork(operation.name, operation.op, "EXECUTED", "the host directs it"))
        for plan, runs in self._runs.items():
            for layer in plan.schedule.layers:
                yield replace(layer, work=replace(layer.work, problems=[*layer.work.problems] * runs))


Runnable = Plan | Course
