"""Runs a model at any input shapes. The executor runs its plan, and the compiler adds what the plan lacks."""

import gc
import logging
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from netconv.analysis.signature import input_types
from netconv.analysis.states import starting_shapes
from netconv.base.errors import NetconvError, OutOfMemoryError
from netconv.ir.graph import Model
from netconv.ir.types import static_shape
from netconv.runtime.compiler.compiler import Compiler, Settings
from netconv.runtime.compiler.precision import half_tensors
from netconv.runtime.compiler.selection import Selector
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import device_faults
from netconv.runtime.execution.execution import Execution
from netconv.runtime.execution.executor import Executor
from netconv.runtime.execution.launcher import Meanwhile
from netconv.runtime.execution.range_flags import NO_FINDINGS, Findings
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.on_demand import OnDemandCompiler, SpecializationCache
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.plan.faults import KernelError
from netconv.runtime.plan.program import Plan
from netconv.runtime.plan.specialization import PlannedLayer
from netconv.runtime.sharing import shared_cache

log = logging.getLogger(__name__)


def first_settings(model: Model, selector: Selector, options: RuntimeOptions) -> Settings:
    if model.states and options.precision != "fp32":
        raise NetconvError("A training step runs in float32 only. Leave out --precision.")
    sizes_vary = any(tensor.shape is None or static_shape(tensor.shape[1:]) is None for tensor in model.graph.inputs)
    selector = replace(selector, target=replace(selector.target, sizes_vary=sizes_vary))
    return Settings(selector, half_tensors(model, options.keep_fp32) if options.precision == "fp16" else frozenset())


class Engine:
    """All that belongs to one session. It is not safe for threads, so the session's lock guards it."""

    def __init__(self, compiler: Compiler, device: Device, settings: Settings, options: RuntimeOptions) -> None:
        self.compiler, self.model, self.device, self.options = compiler, compiler.model, device, options
        self.pairs = {} if isinstance(options.state, str) else dict(options.state)  # each state's output, by its input
        self.widened: list[str] = []  # the layers that did not fit half precision, and so have left it
        self.first_overflow: str | None = None  # the first of these whose values were too large
        self.last_run: Execution | None = None
        self._kept_in_float32 = set(options.keep_fp32)  # source layers
        self._noticed: set[str] = set()
        self._settings = settings
        self.on_demand = OnDemandCompiler(compiler, self.pairs, device, options.progress)
        self.on_demand.faults = settings.selector.faults
        # The GPU family needs aligned addresses, and a probe may overwrite any tensor.
        is_probed = bool(settings.probe.watched)
        allows_zero_copy = settings.selector.target.family == "cpu" and not is_probed
        plan = replace(self.on_demand.outline.plan, allows_zero_copy=allows_zero_copy)
        with device_faults("opening the model"):
            self.executor = Executor(plan, device, options.seed)
        self._start_segments(is_shared=not is_probed, isolates=False)

    @property
    def settings(self) -> Settings:
        """The settings that the last run was compiled with."""
        return self._settings_for(isolates=self.isolates)

    def _settings_for(self, *, isolates: bool) -> Settings:
        selector = self._settings.selector
        target = replace(selector.target, isolates=isolates)
        return replace(self._settings, selector=replace(selector, target=target, faults=self.on_demand.faults))

    @property
    def isolates(self) -> bool:
        """Whether the last run had outliers, and so took kernels that do not spread them."""
        return self.executor.segments is self._segments[True]

    @isolates.setter
    def isolates(self, isolates: bool) -> None:
        self.executor.segments = self._segments[isolates]

    def _start_segments(self, *, is_shared: bool, isolates: bool) -> None:
        """Drops all launchers. Inputs with outliers get their own, so that they do not slow the others."""
        self.last_run = None
        self._segments = {
            each: self.new_segment_runner(self._settings_for(isolates=each), is_shared=is_shared)
            for each in (False, True)
        }
        self.isolates = isolates

    def new_segment_runner(self, settings: Settings, *, is_shared: bool = False) -> SegmentRunner:
        """A shared runner takes the specializations that other sessions have compiled with equal settings."""
        if is_shared:
            key = self.compiler, self.device, tuple(self.pairs.items()), settings.half, settings.selector.identity
            specializations = shared_cache(key)
        else:
            specializations = SpecializationCache()
        return self.executor.new_segment_runner(partial(self.on_demand.new_launcher, settings, specializations))

    def plan(self) -> Plan:
        """Returns the plan with the specializations that this session has at present."""
        segments = zip(self.executor.plan.segments, self.executor.segments.launchers, strict=True)
        filled = (
            segment._replace(specializations=tuple(each.specialization for each in launchers))
            for segment, launchers in segments
        )
        return replace(self.executor.plan, segments=tuple(filled))

    def run(self, inputs: Mapping[str, Any], meanwhile: Meanwhile = None) -> dict[str, Any]:
        """Returns the outputs, and advances the state.

        A run that fails or whose results cannot be trusted is repeated with safer specializations, if there are any.
        """
        self.isolates = False
        meanwhile = meanwhile and cache(meanwhile)  # it is called once, however many attempts it takes
        has_freed_memory = False
        while True:
            try:
                with device_faults("running the model"):
                    if (outputs := self._attempt(inputs, meanwhile)) is not None:
                        return outputs
                continue
            except KernelError as error:
                self.on_demand.avoid(error)
            except OutOfMemoryError:
                if has_freed_memory:
                    raise
                has_freed_memory = True
            self._start_segments(is_shared=False, isolates=self.isolates)
            gc.collect()  # the exception's frames may still hold launchers, and so their buffers

    def _attempt(self, inputs: Mapping[str, Any], meanwhile: Meanwhile) -> dict[str, Any] | None:
        """Returns None if the run has to be repeated."""
        attempt = self.executor.attempt(self.with_first_state(inputs), meanwhile)
        if attempt.execution.findings is not NO_FINDINGS and self._avoid(attempt.execution.findings):
            return None
        if self.last_run is None and not any(segment.is_whole for segment in self.on_demand.outline.segments):
            self._check_overrides(attempt.execution)
        self.last_run = attempt.execution
        self.executor.commit(attempt)
        return attempt.outputs

    def _check_overrides(self, execution: Execution) -> None:
        """Checks --kernel and --local-size against all the segments of a run, since a layer may be in several."""
        selector = self.settings.selector
        if selector.kernels or selector.local_sizes:
            layers = [layer.work for each in execution.launchers for layer in self.on_demand.schedules[each].layers]
            selector.check_overrides(layers)
            if idle := selector.idle_override(self.model, layers):
                log.warning(idle)  # and no error, as other data may give the layer work

    def _avoid(self, findings: Findings) -> bool:
        """Makes the next attempt avoid the first problem. Returns False if there is none that it can avoid."""
        if (layer := findings.overflow or findings.underflow) and self._settings.half:
            problem = "overflows" if findings.overflow else "underflows"
            flag = shlex.quote(f"--keep-fp32={layer.name}")
            self._notice(f"Layer {layer.name!r} {problem} half precision, so it runs in float32, as with {flag}.")
            if findings.overflow and self.first_overflow is None:
                self.first_overflow = layer.name
            self._widen(layer)
            return True
        if not (layer := findings.mixing):
            return False
        opening = f"Layer {layer.name!r} has met a NaN, an infinity or an outlier"
        if self.isolates:
            self._notice(f"{opening}, which the kernel that --kernel asks for spreads to nearby outputs.")
            return False
        self._notice(f"{opening}. Such an input runs again, on slower kernels that keep it from nearby outputs.")
        self.isolates = True
        return True

    def _widen(self, layer: PlannedLayer) -> None:
        """Stores this layer's results as float32 from now on, or all results if its names do not achieve that."""
        self._kept_in_float32.update(layer.sources)
        half = half_tensors(self.model, self._kept_in_float32)
        self._settings = replace(self._settings, half=half if half < self._settings.half else frozenset())
        self.widened.append(layer.name)
        self._start_segments(is_shared=False, isolates=self.isolates)

    def _notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            log.warning(text)

    def with_first_state(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the inputs, with zeros for each state that is neither given nor held."""
        held = self.executor.state
        if all(name in inputs or name in held for name in self.pairs):
            return inputs
        if self.model.states:
            self.start_own_state()
            return inputs
        shapes = {name: value.shape for name, value in held.items()}
        shapes |= {name: array.shape for name, array in inputs.items() if isinstance(array, np.ndarray)}
        with self.compiler.lock:
            starts = starting_shapes(self.model, self.pairs, shapes, self.compiler.tensor_shapes)
        types = input_types(self.model)
        return {**inputs, **{name: np.zeros(shape, types[name].dtype) for name, shape in starts.items()}}

    def start_own_state(self) -> None:
        """Gives each state of a training step that has no value yet its initial one."""
        for tensor in self.model.graph.inputs:
            if (own := self.model.states.get(tensor.name)) and tensor.name not in self.executor.state:
                zeros = np.zeros(static_shape(tensor.shape) or (), tensor.dtype)
                self.executor.write_state(tensor.name, zeros if own.initial is None else own.initial)
