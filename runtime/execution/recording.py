"""Repeats a run whose sizes have not changed, with as little work on the host as can be.

Checking a run's sizes and attaching its buffers takes longer than a tiny model takes to compute. So a recording leaves
arrays of its own attached, and only copies to and from them. It gives up on anything unusual, and since it has then
changed nothing, an ordinary run can take over.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from netconv.base.arrays import Array
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.launcher import Launcher
from netconv.runtime.execution.range_flags import NumericWarning, RunAgain
from netconv.runtime.execution.segments import SegmentRun, SegmentRunner
from netconv.runtime.execution.values import Value
from netconv.runtime.plan.guard_inputs import RANDOM_KEY, split_key
from netconv.runtime.plan.plan import Plan

_MOST_BYTES = 2 << 20  # of the inputs, outputs and states together. Copying more takes longer than attaching it.


def can_record(plan: Plan, launcher: Launcher, inputs: Mapping[str, Any], state: Mapping[str, Value]) -> bool:
    """The plan's only step must be the segment that this launcher has just run, on these inputs."""
    specialization, sizes, given = launcher.specialization, launcher.sizes, {**state, **inputs}
    if not all(type(array) is ndarray and not array.dtype.hasobject for array in inputs.values()):
        return False
    for planned in specialization.inputs:
        if planned.name not in given or planned.is_appended_to:
            return False
        if planned.capacity and tuple(sizes[extent] for extent in planned.capacity) != given[planned.name].shape:
            return False
    outputs = {output.name: output for output in specialization.outputs}
    output_bytes = sum(math.prod(sizes[n] for n in each.shape) * each.dtype.itemsize for each in outputs.values())
    return (
        sum(each.nbytes for each in given.values()) + output_bytes <= _MOST_BYTES
        and all(name in outputs and not outputs[name].order for name in plan.main.outputs)
        and all(link.output in plan.outputs and not link.unchanged_shapes for link in plan.states)
        and not any(RANDOM_KEY in key for key in specialization.size_program.keys)
        and launcher.fixed_launches() is not None
    )


class Recording:
    """It holds until its runner prepares another run."""

    def __init__(
        self, plan: Plan, runner: SegmentRunner, copier: Copier, inputs: Mapping[str, Array], state: Mapping[str, Value]
    ) -> None:
        held = {name: copier.array(value) for name, value in state.items() if name not in inputs}
        own = {name: array.copy() for name, array in {**held, **inputs}.items()}
        self._inputs = [(name, own[name], array.shape, array.dtype) for name, array in inputs.items()]
        self._held = [(name, own[name], array.shape) for name, array in held.items()]
        self._only_input = next(iter(inputs)) if len(inputs) == 1 and inputs.keys().isdisjoint(plan.pairs) else None
        self._truths = [array.view(np.uint8) for array in own.values() if array.dtype.kind == "b"]
        self._normalize_truths()

        run = runner.prepare(0, {name: Value.of(array) for name, array in own.items()}, lambda: np.empty(0))
        launcher = run.launcher
        asked = map(split_key, launcher.specialization.size_program.keys)
        self._guarded = [(own[name], own[name].tobytes()) for name, part in asked if part == "elements"]
        results = _results(run, copier)
        arrays = {name: results[own] for name, own in zip(plan.outputs, plan.main.outputs, strict=True)}
        self._places = dict(launcher.memory.places)  # the buffers must live as long as the kernels point to them
        self._outputs = [(name, array) for name, array in arrays.items() if name not in plan.pairs.values()]
        self._next_state = [(link.input, arrays[link.output]) for link in plan.states]

        self._runner, self._preparations, self._copier = runner, runner.preparations, copier
        self._flags = launcher.flags
        self._queue, self._launches = launcher.queue, launcher.fixed_launches() or ()
        self._must_wait = self._queue is not launcher.synchronous_queue

    def run(self, inputs: Any, state: dict[str, Value]) -> tuple[dict[str, Array], dict[str, Value]] | None:
        """Returns the outputs and the next state, or None if it takes an ordinary run. The inputs may be anything."""
        if type(inputs) is not dict:
            inputs = {self._only_input: inputs}
        if len(inputs) != len(self._inputs) or self._runner.preparations != self._preparations:
            return None
        for name, own, shape, dtype in self._inputs:
            given = inputs.get(name)
            if type(given) is not ndarray or given.shape != shape or given.dtype != dtype:
                return None
            own[...] = given
        for name, own, shape in self._held:
            if (value := state.get(name)) is None or value.shape != shape:
                return None
            own[...] = self._copier.array(value)
        if self._truths:
            self._normalize_truths()
        for own, elements in self._guarded:
            if own.tobytes() != elements:
                return None

        queue, flags = self._queue, self._flags
        try:
            if flags:
                flags.enqueue_clear(queue, [])
                flags.note_launches()
            try:
                for kernel, global_size, local_size in self._launches:
                    cl.enqueue_nd_range_kernel(queue, kernel, global_size, local_size)
            finally:
                if self._must_wait:
                    queue.finish()
            if flags:
                flags.report(_run_again)
        except (cl.Error, RunAgain):
            return None

        outputs, state = {}, {}
        for name, own in self._outputs:  # a comprehension would be one more call
            outputs[name] = own.copy()
        for name, own in self._next_state:
            state[name] = Value(own.dtype, own.shape, own.copy())
        return outputs, state

    def _normalize_truths(self) -> None:
        """As `Value.from_caller` does."""
        for truths in self._truths:
            np.minimum(truths, 1, out=truths)


def _results(run: SegmentRun, copier: Copier) -> dict[str, Array]:
    """Returns the array in which the kernels leave each output, after attaching one to each that has a buffer."""
    launcher, results = run.launcher, {}
    for output in sorted(launcher.specialization.outputs, key=lambda each: not each.has_own_buffer):
        value = run.outputs[output.name]
        assert isinstance(value, Value)
        if output.buffer is None:
            continue
        if output.has_own_buffer:
            results[output.name] = np.empty(value.shape, value.dtype)
            launcher.attach(output.buffer, copier.place(Value.of(results[output.name])))
        elif any(read.array is value.array for read in run.reads):  # a part of some other buffer
            start = launcher.sizes[output.offset] * value.dtype.itemsize
            results[output.name] = ndarray(value.shape, value.dtype, launcher.memory.host_bytes(output.buffer), start)
        else:  # an input, or a constant
            results[output.name] = copier.array(value)
    return results


def _run_again(warning: NumericWarning) -> None:
    raise RunAgain
