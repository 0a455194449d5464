"""Runs a model at any input shapes. The executor runs its plan, and the compiler adds what the plan lacks."""

import gc
import logging
import shlex
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple, TypeVar

import numpy as np

from netconv.analysis.selectors import LayerIndex
from netconv.analysis.signature import checked_inputs, input_types
from netconv.analysis.states import starting_shapes, state_pairs
from netconv.base.errors import NetconvError, OutOfMemoryError
from netconv.ir.graph import Model
from netconv.ir.node import Constant, Tensor, stored_values
from netconv.ir.types import labelled, static_shape
from netconv.runtime.checking.checker import is_checked_on
from netconv.runtime.compiler.compiler import Compiler, CompileSettings
from netconv.runtime.compiler.dispatch import merges_by_default
from netconv.runtime.compiler.precision import half_tensors, precision_of
from netconv.runtime.compiler.selection import KernelSelector
from netconv.runtime.compiler.tuning_cache import read_tuned
from netconv.runtime.device.devices import Device, find_device
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.execution.execution import Execution
from netconv.runtime.execution.executor import Executor
from netconv.runtime.execution.launcher import Prefetch
from netconv.runtime.execution.range_flags import Hazard, NumericWarning, RunAgain, outlier_notice
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.on_demand import CompilingSource, OnDemandCompiler, SpecializationCache
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.plan.failures import KernelError
from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan.specialization import PlannedLayer
from netconv.runtime.ports import Port
from netconv.runtime.sharing import shared_cache
from netconv.runtime.targets import target_of

log = logging.getLogger(__name__)


_MOST_CACHED_BYTES = 12 << 20  # of weights. OpenCL does not tell the size of a CPU's last cache.

Choice = TypeVar("Choice")


def open_engine(compiler: Compiler, options: RuntimeOptions) -> "Engine":
    options = resolved_options(compiler.model, options)
    device = find_device(options.device)
    device.refuse_if_forked()
    # A GPU's driver may end long loops, and so a merged launch, even with the CPU family.
    if device.acts_as_gpu or not device.shares_memory:
        options = replace(options, merge_launches=False)
    tuned = read_tuned(device.identity) if options.use_tuning else {}
    selector = KernelSelector(target_of(device, options.kernel_family), options.kernels, options.local_sizes, tuned)
    return Engine(compiler, device, first_settings(compiler.model, selector, options), options)


def resolved_options(model: Model, options: RuntimeOptions) -> RuntimeOptions:
    """Fills in the model's own precision, the source layers that selectors name, and the pairs of `state="auto"`."""
    return replace(
        options,
        precision=precision_of(model, options.precision),
        state=state_pairs(model, options.state),
        keep_fp32=tuple(_by_layer(model, dict.fromkeys(options.keep_fp32), "--keep-fp32")),
        kernels=_by_layer(model, options.kernels, "--kernel"),
        local_sizes=_by_layer(model, options.local_sizes, "--local-size"),
    )


def _by_layer(model: Model, choices: Mapping[str, Choice], option: str) -> dict[str, Choice]:
    index = LayerIndex(model.source_layers.values() if choices else ())
    return {name: choice for selector, choice in choices.items() for name in index.select(selector, option)}


def first_settings(model: Model, selector: KernelSelector, options: RuntimeOptions) -> CompileSettings:
    if model.training_states and options.precision == "fp16":
        raise NetconvError("A training step runs in float32 only. Leave out --precision.")
    sizes_vary = any(tensor.shape is None or static_shape(tensor.shape[1:]) is None for tensor in model.graph.inputs)
    weight_bytes = sum(stored_values(tensor).nbytes for tensor in model.tensors() if isinstance(tensor, Constant))
    target = replace(selector.target, sizes_vary=sizes_vary, has_cached_weights=weight_bytes <= _MOST_CACHED_BYTES)
    selector = replace(selector, target=target)
    half = half_tensors(model, options.keep_fp32) if options.precision == "fp16" else frozenset()
    return CompileSettings(selector, half, merges_launches=options.merge_launches and merges_by_default())


class _Runners(NamedTuple):
    """Launchers, and the settings that they are compiled with. It is replaced as a whole, so the two always agree."""

    settings: CompileSettings
    usual: SegmentRunner
    outlier_safe: SegmentRunner  # for inputs with outliers, so that those do not slow the others


class Engine:
    """All that belongs to one session. It is not safe for threads, so the session's lock guards it."""

    def __init__(self, compiler: Compiler, device: Device, settings: CompileSettings, options: RuntimeOptions) -> None:
        self.compiler, self.model, self.device, self.options = compiler, compiler.model, device, options
        self.pairs = {} if isinstance(options.state, str) else dict(options.state)  # each state's output, by its input
        self.training_states = self.model.training_states
        self.kernel_family: str = settings.selector.target.family
        self.widened: list[str] = []  # the layers that did not fit half precision, and so have left it
        self.first_overflow: str | None = None  # the first of these whose values were too large
        self.last_run: Execution | None = None
        self._kept_in_float32 = set(options.keep_fp32)  # source layers
        self._noticed: set[str] = set()
        self.is_outlier_safe = False  # whether the last run took the kernels that do not spread outliers
        checks_kernels = options.check_kernels and is_checked_on(device)
        self.on_demand = OnDemandCompiler(compiler, self.pairs, device, options.progress, checks_kernels=checks_kernels)
        self.on_demand.failures = settings.selector.failures
        # The GPU family needs aligned addresses, and validation's `Probe` may overwrite any tensor, even an input.
        is_probed = bool(settings.probe.watched)
        allows_zero_copy = settings.selector.target.family == "cpu" and not is_probed
        plan = replace(self.on_demand.skeleton.plan, allows_zero_copy=allows_zero_copy)
        with translate_cl_errors("opening the model"):
            self.executor = Executor(plan, device, options.seed)
        self._runners = self._new_runners(settings, is_shared=not is_probed)

    @property
    def runner(self) -> SegmentRunner:
        """The runner that the last run took."""
        return self._runners.outlier_safe if self.is_outlier_safe else self._runners.usual

    @property
    def settings(self) -> CompileSettings:
        """The settings that the last run was compiled with."""
        return self._adjusted(self._runners.settings, is_outlier_safe=self.is_outlier_safe)

    def _adjusted(self, settings: CompileSettings, *, is_outlier_safe: bool) -> CompileSettings:
        target = replace(settings.selector.target, is_outlier_safe=is_outlier_safe)
        return replace(settings, selector=replace(settings.selector, target=target, failures=self.on_demand.failures))

    def _new_runners(self, settings: CompileSettings, *, is_shared: bool) -> _Runners:
        usual = self.new_segment_runner(self._adjusted(settings, is_outlier_safe=False), is_shared=is_shared)
        outlier_safe = self.new_segment_runner(self._adjusted(settings, is_outlier_safe=True), is_shared=is_shared)
        return _Runners(settings, usual, outlier_safe)

    def _drop_launchers(self, settings: CompileSettings) -> None:
        """From now on the session compiles specializations of its own, with these settings."""
        self.last_run = None
        self._runners = self._new_runners(settings, is_shared=False)

    def stop_merging(self) -> None:
        settings = self._runners.settings
        if settings.merges_launches:
            self._drop_launchers(replace(settings, merges_launches=False))

    def new_segment_runner(self, settings: CompileSettings, *, is_shared: bool = False) -> SegmentRunner:
        """A shared runner takes the specializations that other sessions have compiled with equal settings."""
        if is_shared:
            key = self.compiler, self.device, tuple(self.pairs.items()), settings.half, settings.selector.identity
            specializations = shared_cache((*key, settings.merges_launches, self.on_demand.checks_kernels))
        else:
            specializations = SpecializationCache()
        source = CompilingSource(self.on_demand, settings, specializations)
        return SegmentRunner(self.executor.plan, self.executor.copier, source)

    def ports(self) -> tuple[list[Port], list[Port]]:
        def port(tensor: Tensor) -> Port:
            return Port(tensor.name, tensor.dtype, None if tensor.shape is None else labelled(tensor.shape))

        graph, states = self.model.graph, set(self.pairs.values())
        inputs = [port(tensor) for tensor in graph.inputs if tensor.name not in self.model.training_states]
        return inputs, [port(tensor) for tensor in graph.outputs if tensor.name not in states]

    def checked(self, inputs: Any) -> dict[str, Any]:
        return checked_inputs(self.model, inputs, optional=self.pairs)

    def plan(self) -> Plan:
        """Returns the plan with the specializations that this session has at present."""
        segments = zip(self.executor.plan.segments, self.runner.launchers, strict=True)
        filled = (
            segment._replace(specializations=tuple(each.specialization for each in launchers))
            for segment, launchers in segments
        )
        return replace(self.executor.plan, segments=tuple(filled))

    def run(self, inputs: Mapping[str, Any], prefetch: Prefetch = None) -> dict[str, Any]:
        """Returns the outputs, and advances the state.

        A run that fails or whose results cannot be trusted is repeated with safer specializations, if there are any.
        """
        self.is_outlier_safe = False
        if prefetch:
            prefetch = cache(prefetch)  # so it is called once, however many attempts it takes
        has_freed_memory = False
        while True:
            try:
                with translate_cl_errors("running the model"):
                    return self._attempt(inputs, prefetch)
            except RunAgain:
                continue
            except KernelError as error:
                self.on_demand.avoid(error)
            except OutOfMemoryError:
                if has_freed_memory:
                    raise
                has_freed_memory = True
            self._drop_launchers(self._runners.settings)
            gc.collect()  # the exception's frames may still hold launchers, and so their buffers

    def reset(self) -> None:
        self.executor.reset()
        for runner in (self._runners.usual, self._runners.outlier_safe):
            runner.detach_inputs()

    def _attempt(self, inputs: Mapping[str, Any], prefetch: Prefetch) -> dict[str, Any]:
        inputs = self.with_first_state(inputs)
        attempt = self.executor.attempt(self.runner, inputs, self._on_warning, prefetch)
        if self.last_run is None and not any(segment.is_whole for segment in self.on_demand.skeleton.segments):
            self._check_overrides(attempt.execution)
        self.last_run = attempt.execution
        if not self.is_outlier_safe and not prefetch:
            self.executor.note_usual_run(self.runner, inputs)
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

    def _on_warning(self, warning: NumericWarning) -> None:
        """Ends the attempt if another can avoid the hazard, before a later segment uses the doubtful values."""
        hazard, layer = warning.hazard, warning.layer
        if hazard == Hazard.OUTLIER:
            self._notice(outlier_notice(layer, runs_again=not self.is_outlier_safe))
            if self.is_outlier_safe:
                return
            self.is_outlier_safe = True
            raise RunAgain
        if self._runners.settings.half:
            problem = "overflows" if hazard == Hazard.OVERFLOW else "underflows"
            flag = shlex.quote(f"--keep-fp32={layer.name}")
            self._notice(f"Layer {layer.name!r} {problem} half precision, so it runs in float32, as with {flag}.")
            if hazard == Hazard.OVERFLOW and self.first_overflow is None:
                self.first_overflow = layer.name
            self._widen(layer)
            raise RunAgain

    def _widen(self, layer: PlannedLayer) -> None:
        """Stores this layer's results as float32 from now on, or all results if its names do not achieve that."""
        settings = self._runners.settings
        self._kept_in_float32.update(layer.sources)
        half = half_tensors(self.model, self._kept_in_float32)
        self._drop_launchers(replace(settings, half=half if half < settings.half else frozenset()))
        self.widened.append(layer.name)

    def _notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            log.warning(text)

    def with_first_state(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Returns the inputs, with zeros for each state that is neither given nor held."""
        held = self.executor.state
        if all(name in inputs or name in held for name in self.pairs):
            return inputs
        if self.model.training_states:
            self.start_training_states()
            return inputs
        shapes = {name: value.shape for name, value in held.items()}
        shapes |= {name: array.shape for name, array in inputs.items() if isinstance(array, np.ndarray)}
        with self.compiler.lock:
            starts = starting_shapes(self.model, self.pairs, shapes, self.compiler.tensor_shapes)
        types = input_types(self.model)
        return {**inputs, **{name: np.zeros(shape, types[name].dtype) for name, shape in starts.items()}}

    def start_training_states(self) -> None:
        """Gives each state of a training step that has no value yet its initial one."""
        for tensor in self.model.graph.inputs:
            if (own := self.model.training_states.get(tensor.name)) and tensor.name not in self.executor.state:
                zeros = np.zeros(static_shape(tensor.shape) or (), tensor.dtype)
                self.executor.write_state(tensor.name, zeros if own.initial is None else own.initial)
