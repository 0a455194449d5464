"""Turns a bound model into an ordered list of launches."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from netconv.analysis.bound import Binding
from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.sizes.size import found_equal
from netconv.ir.sizes.trace import Trace
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Loop, Problem
from netconv.kernels.core.view import Storage, View
from netconv.kernels.gemm.operands import input_type
from netconv.runtime.compiler.batch_slices import in_batch_slices
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.lowering.segment import NO_PROBE, Kept, Probe, Work, lower_model
from netconv.runtime.compiler.lowering.state_layout import StateViews
from netconv.runtime.compiler.selection import Choice, Selector


@dataclass(frozen=True)
class Task:
    """A problem, the kernel chosen for it, and that kernel's launches."""

    layer: LayerWork
    problem: Problem
    choice: Choice
    launches: Sequence[Launch]
    loop: Loop | None = None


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
    states: Mapping[str, StateViews] = field(default_factory=dict)
    borrowable: Collection[Storage] = ()  # inputs and outputs for which the kernels can use the caller's arrays
    trace: Trace = field(default_factory=Trace)  # of the sizes that vary
    lent: Mapping[str, View] = field(default_factory=dict)  # as in Work
    kept: Mapping[str, Kept] = field(default_factory=dict)


def make_schedule(
    model: Model,
    binding: Binding,
    selector: Selector,
    half: Collection[str] = (),
    probe: Probe = NO_PROBE,
    states: Mapping[str, str] | None = None,
) -> Schedule:
    work = lower_model(
        model, binding, selector.fusion_obstacle, half, probe, states, partial(input_type, selector.target)
    )
    layers = {id(layer): ScheduledLayer(layer) for layer in work.layers}
    if binding.segment.is_whole:  # otherwise a layer may run in several segments
        selector.check_overrides(work.layers)
        if idle := selector.idle_override(model, work.layers):
            raise NetconvError(idle)
    tasks = []
    for layer, problem in in_batch_slices(work, selector.target):
        choice = selector.choose(problem, layer.names)
        tasks.append(Task(layer, problem, choice, choice.launches(problem, selector.target), problem.loop))
        layers[id(layer)].tasks.append(tasks[-1])
    # The GPU family needs aligned addresses, and a probe may overwrite any tensor.
    borrowable = _whole_arrays(work) if selector.target.family == "cpu" and not probe.watched else []
    return Schedule(
        work.inputs, work.outputs, [*layers.values()], tasks, work.states, borrowable, lent=work.lent, kept=work.kept
    )


def _whole_arrays(work: Work) -> list[Storage]:
    """The inputs, and the outputs that fill a storage of their own."""
    states = [view for state in work.states.values() for view in (state.before, state.after)]
    uses = Counter(view.storage for view in (*work.inputs.values(), *work.outputs.values(), *states))
    own = [view for view in work.outputs.values() if uses[view.storage] == 1 and view.storage.contents is None]
    whole = [view for view in own if found_equal(view.size, view.storage.size)]
    return [view.storage for view in (*work.inputs.values(), *whole) if view.size]
