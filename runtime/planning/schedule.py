"""Turns a bound model into an ordered list of launches."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Problem
from netconv.kernels.core.view import View
from netconv.model.binding import Binding
from netconv.model.graph import Model
from netconv.runtime.planning.batch_slices import in_batch_slices
from netconv.runtime.planning.layer_work import NO_PROBE, LayerWork, Probe, lower_model
from netconv.runtime.planning.selection import Choice, Selector


@dataclass(frozen=True)
class Task:
    """A problem, the kernel chosen for it, and that kernel's launches."""

    layer: LayerWork
    problem: Problem
    choice: Choice
    launches: Sequence[Launch]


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
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]
    layers: Sequence[ScheduledLayer]
    tasks: Sequence[Task]  # in the order that they run, which is not by layer where the batch runs in slices


def make_schedule(
    model: Model, binding: Binding, selector: Selector, half: Collection[str] = (), probe: Probe = NO_PROBE
) -> Schedule:
    work = lower_model(model, binding, selector.pair_obstacle, half, probe)
    layers = {id(layer): ScheduledLayer(layer) for layer in work.layers}
    selector.check_overrides(work.layers)
    tasks = []
    for layer, problem in in_batch_slices(work, selector.target):
        choice = selector.choose(problem, layer.names)
        tasks.append(Task(layer, problem, choice, choice.launches(problem, selector.target)))
        layers[id(layer)].tasks.append(tasks[-1])
    return Schedule(work.inputs, work.outputs, list(layers.values()), tasks)
