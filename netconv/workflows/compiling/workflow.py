"""Compiles a model into a plan: covers its ranges of sizes, builds the programs, and tries the result."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from netconv.base.errors import DeviceError, NetconvError, UnsupportedError, abridged
from netconv.data.folders import folder_of
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.graph import Model
from netconv.ir.types import STORABLE_TYPES, Array, type_name
from netconv.kernels.registry import VARIANTS
from netconv.runtime.checking.checker import is_checked_on, wrong_kernels
from netconv.runtime.compiler.compiler import Compiler
from netconv.runtime.compiler.selection import KernelSelector
from netconv.runtime.compiler.support import check_float64
from netconv.runtime.compiler.tuning_cache import read_tuned
from netconv.runtime.coverage.control import CONTROLS
from netconv.runtime.coverage.covering import Coverage, cover
from netconv.runtime.coverage.data_values import LARGEST_DRAW
from netconv.runtime.coverage.specializer import Refusal, Specializer
from netconv.runtime.device.devices import Device, find_device, list_devices
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.engine import first_settings, resolved_options
from netconv.runtime.execution.building import build_programs, make_kernels
from netconv.runtime.execution.standalone import NotCompiledError, StandalonePlan
from netconv.runtime.on_demand import with_failures
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.plan.compiled import CompiledPlan
from netconv.runtime.plan.failures import KernelError, KernelFailure
from netconv.runtime.plan.guard_inputs import GuardInputs
from netconv.runtime.plan.plan import Block, control_steps
from netconv.runtime.plan.signature import MOST_AXES, Signature
from netconv.runtime.plan.specialization import PackedConstant
from netconv.runtime.plan_engine import PlanEngine
from netconv.runtime.sharing import compiler_for
from netconv.workflows.compiling.confirming import agrees_with_reference
from netconv.workflows.compiling.plan_models import stand_in_for
from netconv.workflows.compiling.ranges import batch_places, given_ranges, with_batch
from netconv.workflows.compiling.samples import planned_samples, with_fingerprints
from netconv.workflows.compiling.signature import signature_of
from netconv.workflows.compiling.targets import TargetDevice, target_device

log = logging.getLogger(__name__)

_RUNNER_TYPES = {*STORABLE_TYPES, "bfloat16"}


@dataclass(frozen=True, kw_only=True)
class CompileRequest:
    input_shape: Mapping[str, Any] = field(default_factory=dict)  # sizes and ranges, as `size_range` takes them
    batch: Any = None
    target: Path | None = None
    runtime: RuntimeOptions = field(default_factory=RuntimeOptions)
    sample: InputRequest = field(default_factory=InputRequest)
    check: bool = True
    on_stage: Callable[[str], object] = lambda text: None


def compile_model(model: Model, request: CompileRequest) -> tuple[CompiledPlan, Coverage, str]:
    """Returns the plan, what it covers, and its kernels' family."""
    if model.training_states:
        raise UnsupportedError("A training step cannot be compiled into a plan. Compile the trained model.")
    device = target_device(request.target, request.runtime)
    ranges = given_ranges(model, request.input_shape, request.batch)
    batched = batch_places(model, request.input_shape) if request.batch is not None else []
    compiler = compiler_for(model := with_batch(model, ranges))
    options = resolved_options(model, request.runtime)
    assert not isinstance(options.state, str)
    with compiler.lock:
        _check_controls(compiler.skeleton(options.state).plan.main)
        signature = signature_of(compiler, ranges, options.state, request.input_shape.keys(), batched)
        given = _given_sample(signature, replace(request.sample, states=options.state))
        specializer, coverage = _covered(compiler, signature, device, options, given, request.on_stage)
    if coverage.unbounded:
        log.warning(
            f"Sizes depend on the values in {abridged(map(repr, coverage.unbounded))}. The plan is made for values "
            f"from 0 to {LARGEST_DRAW:,}, and refuses any other that needs kernels of its own."
        )
    compiled = CompiledPlan(device.planned, signature, specializer.plan())
    if device.device:
        compiled = replace(compiled, binaries=_binaries(compiled, device.device))
    if request.check and (obstacle := _why_not_run_here(compiled, options)):
        log.warning(f"{obstacle}, so the plan was not run, and has no sample for --check.")
    elif request.check:
        request.on_stage("Taking fingerprints of the layers")
        engine = PlanEngine(compiled, device.device or find_device(options.device), options)
        samples = planned_samples(model, signature, specializer, coverage, given)
        compiled = with_fingerprints(compiled, engine, specializer, samples)
        if compiled.samples:
            request.on_stage("Validating the plan")
            compiled = replace(
                compiled, is_validated=agrees_with_reference(model, compiled, engine, device.target.family)
            )
    return compiled, coverage, device.target.family


def _why_not_run_here(compiled: CompiledPlan, options: RuntimeOptions) -> str | None:
    if not list_devices():
        return "There is no OpenCL device here"
    in_half = {variant.name for variant in VARIANTS if variant.multiplies_half}
    specializations = (each for segment in compiled.plan.segments for each in segment.specializations)
    needs_half = any(task.kernel.partition(":")[0] in in_half for each in specializations for task in each.tasks)
    device = find_device(options.device)
    return f"{device} has no half arithmetic" if needs_half and not device.description.has_half_arithmetic else None


def _check_controls(main: Block) -> None:
    if refused := [f"{step.name!r} ({step.op})" for step in control_steps(main) if step.op not in CONTROLS]:
        raise UnsupportedError(
            f"A plan cannot hold sequences or optionals, which these layers use: {abridged(refused)}. "
            "A Session of the model itself runs them."
        )


def _given_sample(signature: Signature, request: InputRequest) -> dict[str, Array] | None:
    if not request.is_given:
        return None
    if folder := folder_of(request):
        raise NetconvError(f"--input takes the files of one sample here, and {folder} is a folder.")
    _, arrays = gather_inputs(stand_in_for(signature), request)
    sizes = signature.sizes_in({name: array.shape for name, array in arrays.items()})
    for name, dtype, axes, first_axes in signature.inputs:
        if name not in arrays:
            arrays[name] = np.zeros(signature.shape_of(axes if first_axes is None else first_axes, sizes), dtype)
    return arrays


def _covered(
    compiler: Compiler,
    signature: Signature,
    device: TargetDevice,
    options: RuntimeOptions,
    sample: Mapping[str, Array] | None,
    on_stage: Callable[[str], object],
) -> tuple[Specializer, Coverage]:
    """Covers the ranges again and again, until the driver takes all kernels and none is wrong, if it is at hand."""

    def on_compile(segment: int, inputs: GuardInputs) -> None:
        shapes = abridged((str(list(tensor.shape)) for tensor in inputs.tensors.values()), 3)
        on_stage(f"Planning segment {segment} for {shapes or 'no input'}")

    assert not isinstance(options.state, str)
    tuned = read_tuned(device.device.identity) if device.device and options.use_tuning else {}
    settings = first_settings(
        compiler.model, KernelSelector(device.target, options.kernels, options.local_sizes, tuned), options
    )
    sizes_vary = any(
        axis < 0 and len(signature.dimensions[~axis].sizes) > 1 for p in signature.inputs for axis in p.axes[1:]
    )
    target = replace(settings.selector.target, sizes_vary=sizes_vary)
    preferred = signature.sizes_in({name: array.shape for name, array in (sample or {}).items()})
    failures: Mapping[str, Sequence[KernelFailure]] = {}
    while True:
        settings = replace(settings, selector=replace(settings.selector, target=target, failures=failures))
        specializer = Specializer(compiler, options.state, signature, settings, on_compile)
        coverage = cover(specializer, signature, preferred)
        if sample is not None and specializer.is_sampled and list_devices():
            _cover_sample(specializer, sample, device.device or find_device(options.device))
        _check_guesses(specializer, coverage)
        _check_schedules(compiler.model, specializer, device)
        if device.device is None:
            return specializer, coverage
        on_stage("Building the programs")
        refused = _refused_kernels(specializer, device.device, options)
        if not refused and options.check_kernels and is_checked_on(device.device):
            on_stage("Checking the kernels")
            tasks = (task for schedule in specializer.schedules.values() for task in schedule.tasks)
            refused = wrong_kernels(tasks, device.device, target, compiler.constants)
        if not refused:
            return specializer, coverage
        failures = with_failures(failures, KernelError(refused))


def _cover_sample(specializer: Specializer, sample: Mapping[str, Array], device: Device) -> None:
    """Runs the user's own input, and compiles whatever it needs that no random case has led to."""
    while True:
        try:
            StandalonePlan(specializer.plan(), device).run(sample)
        except NotCompiledError as missing:
            added = specializer.add(missing.segment, missing.inputs, is_safe=missing.is_safe)
            if isinstance(added, Refusal):
                raise added.error from None
        except DeviceError:  # a kernel that the driver refuses, which building the programs deals with
            return
        else:
            return


def _check_guesses(specializer: Specializer, coverage: Coverage) -> None:
    """A segment that has refused every guess at the data's values has no kernels for the real ones either."""
    for number, segment in enumerate(specializer.segments):
        if coverage.unbounded and segment.refusals and not segment.specializations:
            raise UnsupportedError(
                f"The sizes of {specializer.layers_of(number)} depend on the values in "
                f"{abridged(map(repr, coverage.unbounded))}, and none that were tried fit. Give an --input that runs "
                "these layers, or run a Session of the model itself."
            )


def _check_schedules(model: Model, specializer: Specializer, device: TargetDevice) -> None:
    selector = specializer.usual_settings.selector
    if selector.kernels or selector.local_sizes:  # a layer may be in several segments
        usual = (schedule for each, schedule in specializer.schedules.items() if each not in specializer.safe)
        layers = [layer.work for schedule in usual for layer in schedule.layers]
        selector.check_overrides(layers)
        if idle := selector.idle_override(model, layers):
            raise NetconvError(idle)
    for specialization, schedule in specializer.schedules.items():
        if not device.has_float64:
            check_float64(schedule, device.planned.name)
        for output in specialization.outputs:
            if len(output.shape) > MOST_AXES or type_name(output.dtype) not in _RUNNER_TYPES:
                kind = f"{type_name(output.dtype)} of {len(output.shape)} axes"
                raise UnsupportedError(f"A plan cannot hold {output.name!r}, which is {kind}. Run the model itself.")


def _refused_kernels(specializer: Specializer, device: Device, options: RuntimeOptions) -> list[KernelFailure]:
    sources = (launch.source for each in specializer.schedules for launch in each.all_launches)
    refused: list[KernelFailure] = []
    with translate_cl_errors("building the programs"):
        build_errors, _ = build_programs(sources, device, options.progress, while_building=lambda: None)
        for specialization in specializer.schedules:
            try:
                make_kernels(specialization, device, build_errors, owner=set())  # which goes at once, and frees them
            except KernelError as error:
                refused += error.failures
    merged = (launch.source for each in specializer.schedules for launch in each.dispatch.merged)
    if not refused and (problem := next(filter(None, map(build_errors.get, merged)), None)):
        raise DeviceError(f"A merged launch {problem.rstrip('.')}. Compile with --no-merge-launches.")
    return refused


def _binaries(compiled: CompiledPlan, device: Device) -> dict[str, PackedConstant]:
    sources = compiled.sources()
    with translate_cl_errors("reading the programs"):
        return {source: PackedConstant(np.frombuffer(device.programs.binary(source), np.uint8)) for source in sources}
