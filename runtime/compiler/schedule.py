"""Turns a bound segment into an ordered list of launches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from netconv.analysis.bound import Binding
from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.sizes.size import size_hint
from netconv.ir.sizes.trace import Trace
from netconv.ir.types import Shape
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Problem
from netconv.kernels.core.view import Storage, View
from netconv.runtime.compiler.batch_slices import in_batch_slices
from netconv.runtime.compiler.dispatch import Dispatch
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.lowering.segment import NO_PROBE, OutputView, Probe, lower_segment
from netconv.runtime.compiler.selection import Choice, KernelSelector


@dataclass(frozen=True)
class Task:
    """A problem, the kernel chosen for it, and that kernel's launches."""

    layer: LayerWork
    problem: Problem
    choice: Choice
    launches: Sequence[Launch]
    output_size: int = 1  # in elements. The launches are skipped at sizes where it is 0.
    batch_slice: int = 0  # how many items of the batch it takes, or 0 for all


@dataclass(frozen=True)
class ScheduledLayer:
    work: LayerWork
    tasks: list[Task] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        return [launch for task in self.tasks for launch in task.launches]

    @property
    def kernel(self) -> str:
        return " + ".join(dict.fromkeys(task.choice.candidate.name for task in self.tasks))

    @property
    def reason(self) -> str:
        return "; ".join(dict.fromkeys(filter(None, [self.work.reason, *(task.choice.note for task in self.tasks)])))


@dataclass(frozen=True)
class Schedule:
    """A segment's launches with all that the compiler knows about them. `tables.py` makes plain data of it."""

    inputs: Mapping[str, View]
    outputs: Sequence[tuple[str, OutputView]]
    layers: Sequence[ScheduledLayer]
    tasks: Sequence[Task]  # in the order that they run, which is not by layer where the batch runs in slices
    # `Work` in lowering/segment.py describes the next three.
    capacities: Mapping[str, Shape] = field(default_factory=dict)
    appended: Collection[str] = ()
    storage_reasons: Mapping[Storage, str] = field(default_factory=dict)
    trace: Trace | None = None  # of the sizes that vary. Without one, each size counts with its present value.
    dispatch: Dispatch = field(default_factory=Dispatch)

    @property
    def external_storages(self) -> set[Storage]:
        """Those of the inputs and outputs, which get their memory anew in each run."""
        outputs = (result.view for _, result in self.outputs if result.has_own_storage)
        return {view.storage for view in (*self.inputs.values(), *outputs)}

    @classmethod
    def of_tasks(cls, tasks: Sequence[Task], inputs: Mapping[str, View], outputs: Mapping[str, View]) -> Self:
        """Makes a schedule of tasks that come from no model. Each input must fill its storage."""
        return cls(inputs, [(name, OutputView(view)) for name, view in outputs.items()], [], tasks)


def make_schedule(
    model: Model,
    binding: Binding,
    selector: KernelSelector,
    half: Collection[str] = (),
    probe: Probe = NO_PROBE,
    capacities: Mapping[str, Shape] | None = None,
) -> Schedule:
    work = lower_segment(model, binding, selector.fusion_obstacle, half, probe, capacities, selector.target)
    layers = {id(layer): ScheduledLayer(layer) for layer in work.layers}
    # Otherwise a layer may run in several segments, and the engine checks after a run. A probe may split groups.
    if binding.segment.is_whole and not probe.watched:
        selector.check_overrides(work.layers)
        if idle := selector.idle_override(model, work.layers):
            raise NetconvError(idle)
    whole_problems = {id(problem) for layer in work.layers for problem in layer.problems}
    tasks = []
    for layer, problem in in_batch_slices(work, selector.target):
        choice = selector.choose(problem, layer.names)
        launches = choice.launches(problem, selector.target)
        batch_slice = 0 if id(problem) in whole_problems else size_hint(problem.output.view.shape[0])
        tasks.append(Task(layer, problem, choice, launches, problem.output.view.size, batch_slice))
        layers[id(layer)].tasks.append(tasks[-1])
    return Schedule(
        work.inputs, work.outputs, [*layers.values()], tasks, work.capacities, work.appended, work.storage_reasons
    )
