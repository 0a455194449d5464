"""Keeps the recent plans of each segment, and lends a plan the memory of its inputs and outputs."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from netconv.analysis.binding import RANDOM_KEY
from netconv.analysis.bound import BoundTensor, Origin
from netconv.analysis.partition.program import Segment
from netconv.base.errors import NetconvError
from netconv.ir.sizes.size import size_hint
from netconv.ir.sizes.trace import Counted, Trace
from netconv.ir.types import Array, Shape
from netconv.kernels.core.view import View
from netconv.runtime.compiler.input_sizes import InputFacts
from netconv.runtime.execution.plan import MOST_PLANS, Plan
from netconv.runtime.execution.values import BufferPool, Item, Mover, Value

Planner = Callable[[Segment, InputFacts, Callable[[Trace], Sequence[BoundTensor]]], Plan]


@dataclass(frozen=True)
class _Output:
    name: str
    view: View
    order: Shape
    labels: Sequence[Hashable]
    pool: BufferPool


@dataclass
class _History:
    plans: dict[Plan, list[_Output]] = field(default_factory=dict)  # the most recently used first
    pools: dict[str, BufferPool] = field(default_factory=lambda: defaultdict(BufferPool))
    first_shapes: dict[str, Shape] = field(default_factory=dict)
    changed: set[tuple[str, int]] = field(default_factory=set)  # the inputs' axes that have had several sizes


class StagePlans:
    def __init__(self, planner: Planner, mover: Mover) -> None:
        self._planner, self.mover = planner, mover
        self._stages: dict[Segment, _History] = defaultdict(_History)

    def ready(
        self, segment: Segment, scope: Mapping[str, Item], key: Callable[[], Array], tried_first: Plan | None = None
    ) -> tuple[Plan, dict[str, Item]]:
        """A plan that only has to run, and the values that it will then have written."""
        history, inputs = self._stages[segment], {name: _tensor(name, scope[name]) for name in segment.inputs}
        layouts = {name: _layout(value) for name, value in inputs.items()}
        facts = InputFacts(layouts, lambda name: key() if name == RANDOM_KEY else self.mover.array(inputs[name]))
        known = [tried_first] if tried_first else history.plans
        plan = next((plan for plan in known if plan.resize(facts)), None)
        if plan is None:
            plan = self._planner(segment, facts, partial(_traced, inputs, history))
        if next(iter(history.plans), None) is not plan:
            recent = [plan, *(other for other in history.plans if other is not plan)][:MOST_PLANS]
            history.plans = {p: history.plans.get(p) or _outputs(p, history.pools) for p in recent}
        for name, view in plan.schedule.lent.items():
            if plan.uses(view.storage):
                plan.lend(view.storage, *self.mover.place(inputs[name]))
        return plan, {output.name: _lend(plan, output) for output in history.plans[plan]}


def _tensor(name: str, item: Item) -> Value:
    if not isinstance(item, Value):
        raise NetconvError(f"{name!r} is a sequence or an optional, but a layer takes it for a tensor.")
    return item


def _layout(value: Value) -> Shape:
    return *value.shape, *value.order, len(value.shape)


def _traced(inputs: Mapping[str, Value], history: _History, trace: Trace) -> list[BoundTensor]:
    """A size varies if it did in the segment before, or once it has been seen to change, as in a loop that appends."""
    tensors = []
    for name, value in inputs.items():
        first = history.first_shapes.setdefault(name, value.shape)
        labels = [*value.labels] or [None] * len(value.shape)
        for axis, (before, now) in enumerate(zip(first, value.shape, strict=False)):
            if before != now:
                history.changed.add((name, axis))
            if (name, axis) in history.changed and labels[axis] is None:
                labels[axis] = Counted(before)
        shape = trace.given(name, _layout(value), labels + [None] * (len(value.order) + 1))[: len(value.shape)]
        tensors.append(BoundTensor(name, value.dtype, shape, Origin.DATA, order=value.order or None))
    return tensors


def _outputs(plan: Plan, pools: Mapping[str, BufferPool]) -> list[_Output]:
    label_of = plan.schedule.trace.label_of
    return [
        _Output(name, view, order, [*map(label_of, view.shape)], pools[name])
        for name, (view, order) in plan.schedule.kept.items()
    ]


def _lend(plan: Plan, output: _Output) -> Value:
    view = output.view
    if view.storage.contents is not None:
        return Value.of(view.values(), output.labels)
    value = Value(view.dtype, tuple(map(size_hint, view.shape)), order=output.order, labels=output.labels)
    if plan.uses(view.storage) or not value.nbytes:
        plan.lend(view.storage, output.pool.give_buffer(value, plan.device))
    return value
