"""Branches and loops, on shapes alone. These are all the control steps that a compiled plan can hold."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np

from netconv.base.arrays import Array
from netconv.runtime.coverage.cases import Cases
from netconv.runtime.coverage.columns import Column
from netconv.runtime.coverage.tensors import Outline, Outlines, Scope, merged, together, within
from netconv.runtime.plan.plan import Block, ControlStep

Results = tuple[Array, list[Outlines]]  # the cases that get through, and the outputs

_MOST_ITERATIONS = 1 << 12  # that are assumed of a loop that only the data ends
_IN_TURN = 3  # the first iterations, which are gone through one by one


class Walker(Protocol):
    cases: Cases

    def body(self, block: Block, scope: Scope, arguments: Sequence[Outlines], cases: Array) -> Results: ...

    def number(self, outlines: Outlines, most: int) -> Column: ...


def _identity(walk: Walker, step: ControlStep, scope: Scope, cases: Array) -> Results:
    return cases, [scope[step.inputs[0]]]


def _if(walk: Walker, step: ControlStep, scope: Scope, cases: Array) -> Results:
    is_taken = np.not_equal(walk.number(scope[step.inputs[0]], 1), 0)
    first, first_outputs = walk.body(step.bodies["then_branch"], scope, [], cases & is_taken)
    second, second_outputs = walk.body(step.bodies["else_branch"], scope, [], cases & ~is_taken)
    pairs = zip(first_outputs, second_outputs, strict=True)
    return first | second, [merged([*within(a, first), *within(b, second)]) for a, b in pairs]


def _loop(walk: Walker, step: ControlStep, scope: Scope, cases: Array) -> Results:
    body = step.bodies["body"]
    limit, condition, *carried = (*step.inputs, "", "")[: max(2, len(step.inputs))]
    most = walk.number(scope[limit], _MOST_ITERATIONS) if limit else _MOST_ITERATIONS
    most = np.clip(most, 0, _MOST_ITERATIONS**2)
    if condition:
        most = most * np.not_equal(walk.number(scope[condition], 1), 0)
    # The body's condition may end it after any iteration.
    early = walk.cases.draw(np.minimum(most, 1), np.minimum(most, _MOST_ITERATIONS))
    count = np.where(walk.cases.draw(0, 1) * (most < _MOST_ITERATIONS**2), most, early)

    def counters(iteration: Column) -> list[Outlines]:
        ranks, given = (*body.parameter_ranks, 0, 0), ((np.int64, iteration), (np.bool_, True))
        return [
            [Outline(cases, np.dtype(kind), (1,) * rank, elements={0: value})]
            for rank, (kind, value) in zip(ranks, given, strict=False)
        ]

    def run(iteration: Column, values: list[Outlines], active: Array) -> Results:
        passed, outputs = walk.body(body, scope, [*counters(iteration), *values], active)
        return passed, outputs[1:]

    cases, values, parts = _iterate(walk, run, count, [scope[name] for name in carried], cases)
    first = 1 + len(carried)
    stacked = [_stacked(body, first + n, parts[n:], count, cases, 0) for n in range(len(body.outputs) - first)]
    return cases, [*values, *stacked]


def _scan(walk: Walker, step: ControlStep, scope: Scope, cases: Array) -> Results:
    def attribute(name: str, position: int) -> int:
        return (*step.attributes.get(name, ())[position:], 0)[0]

    body = step.bodies["body"]
    kept = len(step.inputs) - attribute("num_scan_inputs", 0)
    count: Column = 0
    slices: list[Outlines] = []
    for position, name in enumerate(step.inputs[kept:]):
        slices.append([])
        for whole in scope[name]:
            axis = attribute("scan_input_axes", position) % len(whole.shape)
            count = np.where(whole.cases, whole.shape[axis], count)
            slices[-1].append(Outline(whole.cases, whole.dtype, (*whole.shape[:axis], *whole.shape[axis + 1 :])))

    def run(iteration: Column, values: list[Outlines], active: Array) -> Results:
        return walk.body(body, scope, [*values, *slices], active)

    cases, values, parts = _iterate(walk, run, count, [scope[name] for name in step.inputs[:kept]], cases)
    stacked = [
        _stacked(body, kept + n, parts[n:], count, cases, attribute("scan_output_axes", n))
        for n in range(len(body.outputs) - kept)
    ]
    return cases, [*values, *stacked]


def _iterate(
    walk: Walker,
    run: Callable[[Column, list[Outlines], Array], Results],
    count: Column,
    values: list[Outlines],
    cases: Array,
) -> tuple[Array, list[Outlines], list[Outlines]]:
    """Goes through the first iterations, a random later one and the last. A carried size is taken to grow evenly.

    Returns the cases that get through, the carried values, and the body's further outputs in the first iteration.
    """
    later = walk.cases.draw(_IN_TURN, np.maximum(count - 2, _IN_TURN))
    before = values
    parts: list[Outlines] = []
    done: Column = np.zeros(cases.shape, np.int64)  # how many iterations the values have been through
    for iteration in (*range(_IN_TURN), later, count - 1):
        active = cases & (done <= iteration) & (iteration < count)
        if not active.any():
            continue
        skipped = iteration - done
        given = [_extrapolated(old, new, skipped, active) for old, new in zip(before, values, strict=True)]
        passed, outputs = run(iteration, given, active)
        cases = cases & ~(active & ~passed)
        parts = parts or [within(each, passed) for each in outputs[len(values) :]]
        before = given
        values = [
            merged([*within(old, cases & ~active), *within(new, passed)])
            for old, new in zip(values, outputs, strict=False)
        ]
        done = np.where(active, iteration + 1, done)
    return cases, values, parts


def _extrapolated(before: Outlines, now: Outlines, iterations: Column, cases: Array) -> Outlines:
    """Returns the value after so many further iterations like the one that led from `before` to `now`."""
    if not (cases & (iterations > 0)).any():
        return now
    outlines = []
    for common, (old, new) in together([before, now], cases):
        pairs = zip(old.shape if len(old.shape) == len(new.shape) else new.shape, new.shape, strict=True)
        shape = tuple(b if np.all(a == b) else np.maximum(b + (b - a) * iterations, 0) for a, b in pairs)
        outlines.append(replace(new, cases=common, shape=shape, elements={}))
    return merged(outlines)


def _stacked(body: Block, position: int, parts: Sequence[Outlines], count: Column, cases: Array, axis: int) -> Outlines:
    """Stacks the first of the parts, which is the body's output at that position."""
    dtype, shape = body.output_types[position]
    outlines = [Outline(cases & (count == 0), dtype, shape), *within(parts[0] if parts else [], cases & (count > 0))]
    extent = count if np.ndim(count) else int(count)
    stacked = []
    for each in outlines:
        at = axis % (len(each.shape) + 1)
        stacked.append(Outline(each.cases, each.dtype, (*each.shape[:at], extent, *each.shape[at:])))
    return merged(stacked)


CONTROLS: dict[str, Callable[[Walker, ControlStep, Scope, Array], Results]] = {
    "Identity": _identity,
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
