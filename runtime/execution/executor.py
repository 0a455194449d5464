"""Runs a plan again and again for one caller, and holds what is that caller's own: the state and the count of runs.

A run never changes a value of the state. It appends behind it, or writes the next value to another buffer. So a run
that fails, or that is not committed, loses nothing.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from netconv.base.arrays import Array, Shape
from netconv.base.errors import NetconvError
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import device_faults
from netconv.runtime.execution.allocation import constant_place
from netconv.runtime.execution.building import build_programs
from netconv.runtime.execution.copier import Copier
from netconv.runtime.execution.execution import Execution, Scope
from netconv.runtime.execution.launcher import Launcher, Meanwhile
from netconv.runtime.execution.segments import NewLauncher, SegmentRunner
from netconv.runtime.execution.values import Item, Value, ValueSequence
from netconv.runtime.plan.guard_inputs import GuardInputs
from netconv.runtime.plan.program import Plan, StateLink


class Attempt(NamedTuple):
    """A finished run that has not yet changed the executor."""

    outputs: dict[str, Any]
    state: dict[str, Value]
    execution: Execution


class Executor:
    """It is not safe for threads, but executors of one plan may run at the same time."""

    def __init__(self, plan: Plan, device: Device, seed: int = 0) -> None:
        self.plan = plan
        self.copier = Copier(device, allows_zero_copy=plan.allows_zero_copy)
        self.segments = self.new_segment_runner(partial(_stored_launcher, plan, device))
        self.state: dict[str, Value] = {}  # by input name. It is replaced as a whole, and never changed.
        self.runs = 0  # since the last reset, each with random draws of its own
        self._seed = seed
        self._constants = {name: Value.of(constant.array) for name, constant in plan.constants.items()}
        for name, constant in plan.constants.items():
            if constant.array.dtype.kind != "O":  # strings stay on the host
                self._constants[name].place = constant_place(constant, device)
        self._state_outputs = {link.output for link in plan.states}

    def new_segment_runner(self, new_launcher: NewLauncher) -> SegmentRunner:
        return SegmentRunner(self.plan, self.copier, new_launcher)

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the outputs, without those of the states. A state must be given in the first run."""
        with device_faults("running the plan"):
            attempt = self.attempt(inputs)
        findings = attempt.execution.findings
        if layer := findings.overflow or findings.underflow or findings.mixing:
            raise NetconvError(f"Layer {layer.name!r} has met values that this plan's kernels cannot be trusted with.")
        self.commit(attempt)
        return attempt.outputs

    def attempt(self, inputs: Mapping[str, Any], meanwhile: Meanwhile = None) -> Attempt:
        given = self.scope_of(inputs)
        execution = Execution(self.segments, self.copier, self.random_keys(self.runs + 1), meanwhile)
        results = dict(zip(self.plan.outputs, execution.run(self.plan.main, given), strict=True))
        state = {link.input: self._next_value(link, given, results) for link in self.plan.states}
        return Attempt(self.as_arrays(results), state, execution)

    def commit(self, attempt: Attempt) -> None:
        self.state, self.runs = attempt.state, self.runs + 1

    def reset(self) -> None:
        self.state, self.runs = {}, 0

    def read_state(self, name: str) -> Array:
        return self.copier.new_array(self.state[name])

    def write_state(self, name: str, array: Array) -> None:
        self.state = {**self.state, name: self.copier.as_state(Value.of(array), name)}

    def scope_of(self, inputs: Mapping[str, Any]) -> dict[str, Item]:
        """Returns all that a run starts from. An input is an array, a list of arrays, or None for an empty optional."""
        scope: dict[str, Item] = {**self._constants, **self.state}
        for name, given in inputs.items():
            if isinstance(given, list):
                scope[name] = ValueSequence(map(Value.of, given))
            else:
                scope[name] = None if given is None else Value.of(given)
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

        return {
            name: list(map(array_of, item)) if isinstance(item, ValueSequence) else item and array_of(item)
            for name, item in results.items()
            if name not in self._state_outputs
        }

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


def _stored_launcher(plan: Plan, device: Device, segment: int, inputs: GuardInputs) -> Launcher:
    """Makes a launcher of the first of the plan's own specializations that can run the inputs."""
    for specialization in plan.segments[segment].specializations:
        if (numbers := specialization.numbers(inputs)) is not None:
            failures, _ = build_programs(
                (launch.source for launch in specialization.launches), device, iter, lambda: None
            )
            return Launcher(specialization, device, numbers, failures)
    shapes = ", ".join(f"{name!r} as {list(tensor.shape)}" for name, tensor in inputs.tensors.items())
    raise NetconvError(f"The plan was not compiled for {shapes}.")


def _random_key(seed: int, run: int, iterations: Shape) -> Array:
    """Returns two numbers from 2 up, so that a specialization takes them as it does sizes that vary."""
    digest = hashlib.blake2b(repr((seed, run, iterations)).encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u4").astype(np.int64) % (2**31 - 2) + 2
