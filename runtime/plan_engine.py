"""Runs a compiled plan for a session. It loads neither the compiler nor onnx, so that a process starts quickly."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from netconv.base.arrays import Array
from netconv.base.errors import NetconvError, abridged, suggestion
from netconv.base.given_inputs import by_name
from netconv.runtime.device.devices import Device, find_device, require_devices
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.execution.launcher import Prefetch
from netconv.runtime.execution.standalone import StandalonePlan
from netconv.runtime.options import FLAGGED, RuntimeOptions
from netconv.runtime.plan.compiled import CompiledPlan, PlanDevice, Sample
from netconv.runtime.plan.files import read_plan
from netconv.runtime.plan.origin import PlanOrigin
from netconv.runtime.plan.signature import PlannedInput, Signature
from netconv.runtime.ports import Port

_MOST_LISTED = 8


def open_plan(path: Path, options: RuntimeOptions) -> "PlanEngine":
    compiled = read_plan(path)
    try:
        options = plan_options(compiled, options)
        device = device_for(compiled.device, options.device)
    except NetconvError as error:
        raise type(error)(f"{path}: {error}") from error
    device.refuse_if_forked()
    return PlanEngine(compiled, device, options)


def plan_options(compiled: CompiledPlan, given: RuntimeOptions) -> RuntimeOptions:
    """Returns the options that the plan was compiled with. One that asks for something else is an error."""
    origin = PlanOrigin.from_text(compiled.origin)
    fixed = RuntimeOptions.from_keywords(
        **origin.options, device=given.device, seed=given.seed, progress=given.progress
    )
    fixed = replace(fixed, precision=fixed.precision or "fp32")
    if given.state == "auto" and fixed.state:
        given = replace(given, state=fixed.state)
    if given.kernel_family == origin.kernel_family:
        given = replace(given, kernel_family=fixed.kernel_family)
    for name, (_, flag) in FLAGGED.items():
        if getattr(given, name) not in (getattr(fixed, name), getattr(RuntimeOptions(), name), []):
            raise NetconvError(f"{flag.name} cannot change a plan. Give it to `netconv compile`.")
    return fixed


def device_for(planned: PlanDevice, wanted: int | str | None) -> Device:
    """Returns the wanted device if it can run the plan. The default is the very one that the plan was compiled on."""
    devices = require_devices() if wanted is None else (find_device(wanted),)
    same = [device for device in devices if device.exact_identity == planned.identity]
    alike = same or [device for device in devices if device.description.kind == planned.kind]
    way_out = "Compile it on this device, or with --target and what `netconv-run --describe` prints here."
    if not alike:
        found = f"{devices[0]} is {devices[0].description.kind}"
        raise NetconvError(f"the plan was compiled for {planned.kind}, and {found}. {way_out}")
    if planned.needs_identity and not same:
        raise NetconvError(
            f"the plan's integer kernels were written for the driver and the processor of {planned.name}, and "
            f"{alike[0]} has others. {way_out}"
        )
    return alike[0]


def sample_inputs(signature: Signature, sample: Sample) -> dict[str, Array]:
    return {
        planned.name: np.resize(given.pattern.array, math.prod(given.shape)).reshape(given.shape)
        for planned, given in zip(signature.inputs, sample.inputs, strict=True)
    }


class PlanEngine(StandalonePlan):
    """All that belongs to one session of a compiled plan. It adds the signature's checks, and the first state."""

    def __init__(self, compiled: CompiledPlan, device: Device, options: RuntimeOptions) -> None:
        binaries = compiled.binaries if device.exact_identity == compiled.device.identity else {}
        with translate_cl_errors("opening the plan"):
            super().__init__(compiled.plan, device, options.seed, binaries, options.progress)
        self.compiled, self.options = compiled, options
        self.pairs = compiled.plan.pairs
        self.training_states: Mapping[str, Any] = {}
        self.kernel_family = PlanOrigin.from_text(compiled.origin).kernel_family
        self._signature = compiled.signature
        self._inputs = {planned.name: planned for planned in compiled.signature.inputs}
        for sample in compiled.samples:
            if sample.warms_up:
                self.run(sample_inputs(self._signature, sample))
                self.reset()

    def ports(self) -> tuple[list[Port], list[Port]]:
        inputs = [Port(name, self._inputs[name].dtype, dims) for name, dims in self._signature.input_dims().items()]
        outputs = [
            Port(name, dtype, None if dims is None else tuple(None if each == "" else each for each in dims))
            for name, dtype, dims in self._signature.outputs
            if name not in self.pairs.values()
        ]
        return inputs, outputs

    def checked(self, inputs: Any) -> dict[str, Array]:
        """Returns the inputs as C-ordered arrays by name, if they have the plan's types."""
        needed = [name for name in self._inputs if name not in self.pairs]
        named = by_name(inputs, needed, self._input_error)
        for name in named:
            if name not in self._inputs:
                raise self._input_error(f"There is no input {name!r}.{suggestion(str(name), self._inputs)}")
        for name in needed:
            if name not in named:
                raise self._input_error(f"The input {name!r} is missing.")
        return {name: self._array(self._inputs[name], given) for name, given in named.items()}

    def _array(self, planned: PlannedInput, given: Any) -> Array:
        try:
            array = np.asarray(given, order="C")
        except (TypeError, ValueError) as error:
            problem = f"The input {planned.name!r} is a {type(given).__name__} that makes no array."
            raise self._input_error(problem) from error
        differs = any(0 <= axis != extent for axis, extent in zip(planned.axes, array.shape, strict=False))
        if array.dtype != planned.dtype or array.ndim != len(planned.axes) or differs:
            raise self._input_error(f"The input {planned.name!r} is {array.dtype}{list(array.shape)}.")
        return array

    def _input_error(self, problem: str) -> NetconvError:
        expected = (f"{planned.name!r} {self._signature.type_text(planned)}" for planned in self._signature.inputs)
        return NetconvError(f"{problem} The plan expects {abridged(expected, _MOST_LISTED) or 'no input'}.")

    def run(self, inputs: Mapping[str, Any], prefetch: Prefetch = None) -> dict[str, Any]:
        return super().run(self.with_first_state(inputs), cache(prefetch) if prefetch else None)

    def with_first_state(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Checks the sizes, and returns the inputs with zeros for each state that is neither given nor held."""
        shapes = {name: given.shape for name, given in {**self.executor.state, **inputs}.items()}
        try:
            sizes = self._signature.sizes_in(shapes)
        except NetconvError as error:
            if self.executor.state.keys() <= inputs.keys():
                raise
            raise NetconvError(f"{error} If the state of the last run does not fit these inputs, reset it.") from error
        zeros = {}
        for planned in (planned for planned in self._signature.inputs if planned.name not in shapes):
            if planned.first_axes is None:
                raise self._input_error(f"The state {planned.name!r} has no value yet. Give it as an input once.")
            zeros[planned.name] = np.zeros(self._signature.shape_of(planned.first_axes, sizes), planned.dtype)
        if zeros:
            self._signature.sizes_in(shapes | {name: array.shape for name, array in zeros.items()})
        return {**inputs, **zeros}
