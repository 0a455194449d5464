"""Runs a plan again and again for one caller, and holds what is that caller's own: the state and the count of runs.

A run never changes a value of the state. It appends behind it, or writes the next value to another buffer. So a run
that fails, or that is not committed, loses nothing.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from netconv.base.arrays import Array, Shape
from netconv.base.errors import NetconvError
from netconv.runtime.device.devices import Device
from netconv.runtime.execution.allocation import constant_place
from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.execution import Execution, Scope
from netconv.runtime.execution.launcher import Prefetch
from netconv.runtime.execution.range_flags import OnWarning
from netconv.runtime.execution.recording import Recording, can_record
from netconv.runtime.execution.reordering import Reorderer
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.execution.values import Item, Value, ValueSequence
from netconv.runtime.plan.plan import Plan, StateLink
from netconv.runtime.plan.specialization import SizeValues

_RUNS_BEFORE_RECORDING = 3  # in a row with the same sizes, since recording takes as long as a run


class Attempt(NamedTuple):
    """A finished run that has not yet changed the executor."""

    outputs: dict[str, Any]
    state: dict[str, Value]
    execution: Execution


class Executor:
    """Runs a plan for one caller. It is not safe for threads, but executors of one plan may run at the same time."""

    def __init__(self, plan: Plan, device: Device, seed: int = 0) -> None:
        self.plan = plan
        self.copier = Copier(device, allows_zero_copy=plan.allows_zero_copy)
        self.state: dict[str, Value] = {}  # by input name. It is replaced as a whole, and never changed.
        self.runs = 0  # since the last reset. Random operators are seeded with this count.
        self.on_device: Collection[str] = ()  # the outputs that runs return as a `Value`, and not as an array
        self.reorderer = Reorderer(self.copier)
        self._seed = seed
        self._constants = {name: Value.of(constant.array) for name, constant in plan.constants.items()}
        for name, constant in plan.constants.items():
            if constant.array.dtype.kind != "O":  # strings stay on the host
                self._constants[name].place = constant_place(constant, device)
        self._state_outputs = {link.output for link in plan.states}
        self._may_record = self.copier.is_zero_copy and plan.main.steps == (0,)
        self._recording: Recording | None = None
        self._last_sizes: SizeValues | None = None
        self._equal_runs = 0

    def attempt(
        self, runner: SegmentRunner, inputs: Mapping[str, Any], on_warning: OnWarning, prefetch: Prefetch = None
    ) -> Attempt:
        """Runs the plan once, with that runner's launchers."""
        self._drop_recording()
        given = self.scope_of(inputs)
        runner.on_device = {self.plan.main.outputs[self.plan.outputs.index(name)] for name in self.on_device}
        execution = Execution(runner, self.copier, self.random_keys(self.runs + 1), on_warning, prefetch)
        results = dict(zip(self.plan.outputs, execution.run(self.plan.main, given), strict=True))
        state = {link.input: self._next_value(link, given, results) for link in self.plan.states}
        return Attempt(self.as_arrays(results), state, execution)

    def commit(self, attempt: Attempt) -> None:
        self.state, self.runs = attempt.state, self.runs + 1

    def note_usual_run(self, runner: SegmentRunner, inputs: Mapping[str, Any]) -> None:
        """Records the attempt that has just ended, if several in a row were alike. It must not be committed yet."""
        if not self._may_record or self.on_device:
            return
        launcher = runner.launchers[0][0]
        self._equal_runs = self._equal_runs + 1 if launcher.sizes is self._last_sizes else 1
        self._last_sizes = launcher.sizes
        if self._equal_runs == _RUNS_BEFORE_RECORDING and can_record(self.plan, launcher, inputs, self.state):
            self._recording = Recording(self.plan, runner, self.copier, inputs, self.state)

    def repeat(self, inputs: Any) -> dict[str, Array] | None:
        """Runs and commits, if these inputs are like those of the recorded run. They then need no other check."""
        if self._recording is None or (result := self._recording.run(inputs, self.state)) is None:
            return None
        outputs, self.state = result
        self.runs += 1
        return outputs

    def _drop_recording(self) -> None:
        if self._recording:
            self._recording, self._last_sizes = None, None

    def reset(self) -> None:
        self.state, self.runs = {}, 0
        self.reorderer = Reorderer(self.copier)  # which frees the buffers that it holds

    def read_state(self, name: str) -> Array:
        return self.copier.new_array(self.state[name])

    def write_state(self, name: str, array: Array) -> None:
        self.state = {**self.state, name: self.copier.as_state(Value.of(array), name)}

    def scope_of(self, inputs: Mapping[str, Any]) -> dict[str, Item]:
        """Returns all that a run starts from. An input is an array, a `Value`, a list of arrays, or None."""
        scope: dict[str, Item] = {**self._constants, **self.state}
        for name, value in self.state.items():
            if value.place is None:  # a recording has left it on the host
                scope[name] = self.copier.as_state(value, name)
        for name, given in inputs.items():
            if isinstance(given, list):
                scope[name] = ValueSequence(map(Value.from_caller, given))
            else:
                scope[name] = given if given is None or isinstance(given, Value) else Value.from_caller(given)
        return scope

    def random_keys(self, run: int) -> Callable[[Shape], Array]:
        """Returns a function that gives this run's random key for the iterations of the enclosing loops."""
        return partial(_random_key, self._seed, run)

    def as_arrays(self, results: Scope) -> dict[str, Any]:
        """Returns the results that are no states, each in an array of its own."""
        returned: set[Value] = set()

        def array_of(value: Value) -> Array:
            if value.is_for_caller and value.array is not None and value not in returned:
                returned.add(value)
                return value.array
            return self.copier.new_array(value)

        arrays: dict[str, Any] = {}
        for name, item in results.items():
            if name in self._state_outputs:
                continue
            if isinstance(item, ValueSequence):
                arrays[name] = [array_of(value) for value in item]
            elif item is not None and name in self.on_device:
                # It may become any model's input, and those are in C order.
                arrays[name] = self.copier.as_state(Value.of(array_of(item)) if item.order else item, name)
            else:
                arrays[name] = None if item is None else array_of(item)
        return arrays

    def _next_value(self, link: StateLink, given: Scope, results: Scope) -> Value:
        value = results.get(link.output)
        if not isinstance(value, Value) or value.shape in link.unchanged_shapes:
            value = given[link.input]
            assert isinstance(value, Value)
        elif link.dims is not None and not _fits(value.shape, link.dims):
            declared = f"{value.dtype}[{', '.join(map(str, link.dims))}]"
            problem = f"the input {link.input!r} is {declared}, and so cannot take {link.output!r}, which is {value}"
            raise NetconvError(f"--state: {problem}.")
        return self.copier.as_state(value, link.input)


def _fits(shape: Shape, dims: Sequence[int | str]) -> bool:
    if len(shape) != len(dims):
        return False
    return all(extent == dim or isinstance(dim, str) for extent, dim in zip(shape, dims, strict=True))


def _random_key(seed: int, run: int, iterations: Shape) -> Array:
    """Returns two numbers, which a size program takes as it does sizes. They avoid 0 and 1, which it specializes."""
    mixed = 0
    for number in (seed, run, *iterations):  # SplitMix64, as in the C runner
        mixed = (mixed + number + 0x9E3779B97F4A7C15) % 2**64
        mixed = (mixed ^ mixed >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        mixed = (mixed ^ mixed >> 27) * 0x94D049BB133111EB % 2**64
        mixed ^= mixed >> 31
    return np.array([half % (2**31 - 2) + 2 for half in divmod(mixed, 2**32)], np.int64)
