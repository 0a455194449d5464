"""Runs a plan that holds its own specializations, as a compiled one does. It needs no compiler."""

import gc
import logging
import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from netconv.base.errors import DeviceError, NetconvError, OutOfMemoryError, abridged
from netconv.base.progress import Progress
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.execution.building import build_programs
from netconv.runtime.execution.execution import Execution
from netconv.runtime.execution.executor import Executor
from netconv.runtime.execution.launcher import Launcher, Prefetch, merged_launches
from netconv.runtime.execution.range_flags import Hazard, NumericWarning, RunAgain, outlier_notice
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.plan.failures import KernelError
from netconv.runtime.plan.guard_inputs import GuardInputs
from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan.specialization import PackedConstant, SizeValues, Specialization

log = logging.getLogger(__name__)


class NotCompiledError(NetconvError):
    """No specialization serves these inputs of a segment."""

    def __init__(self, message: str, segment: int, inputs: GuardInputs, is_safe: bool) -> None:
        super().__init__(message)
        self.segment, self.inputs, self.is_safe = segment, inputs, is_safe

    def __reduce__(self) -> tuple[Any, ...]:
        """A worker process sends on only the message."""
        return NetconvError, self.args


class StoredSpecializations:
    """Takes the first specialization whose guards hold, so that a result never depends on the runs before it."""

    def __init__(
        self, plan: Plan, device: Device, binaries: Mapping[str, PackedConstant], progress: Progress, *, is_safe: bool
    ) -> None:
        self._plan, self._device, self._binaries, self._progress = plan, device, binaries, progress
        self._is_safe = is_safe

    def launcher(self, segment: int, inputs: GuardInputs, recent: Sequence[Launcher]) -> tuple[Launcher, SizeValues]:
        stored = self._plan.segments[segment]
        for specialization in stored.specializations:
            if self._is_safe and specialization.has_fallback:
                continue
            if (sizes := specialization.evaluate_sizes(inputs)) is not None:
                known = next((each for each in recent if each.specialization is specialization), None)
                return known or self._new_launcher(specialization, sizes), sizes
        shapes = abridged(f"{name.partition(chr(0))[0]!r} as {list(t.shape)}" for name, t in inputs.tensors.items())
        raise NotCompiledError(
            f"The plan was not compiled for {shapes}. {stored.gap}".strip(), segment, inputs, self._is_safe
        )

    def _new_launcher(self, specialization: Specialization, sizes: SizeValues) -> Launcher:
        merged = merged_launches(specialization, self._device)
        sources = dict.fromkeys(launch.source for launch in merged or specialization.launches)
        for source in sources:
            if binary := self._binaries.get(source):
                self._device.programs.adopt(source, binary.array.tobytes())
        build_errors, _ = build_programs(sources, self._device, self._progress, while_building=lambda: None)
        return Launcher(specialization, self._device, sizes, build_errors)


class StandalonePlan:
    """Runs the plan for one caller, and repeats a run that cannot be trusted on the plan's safe specializations."""

    def __init__(
        self,
        plan: Plan,
        device: Device,
        seed: int = 0,
        binaries: Mapping[str, PackedConstant] | None = None,
        progress: Progress = iter,
    ) -> None:
        self.device = device
        self.executor = Executor(plan, device, seed)
        self.widened: list[str] = []  # the layers whose values did not fit half precision in some run
        self.last_run: Execution | None = None
        self._is_safe = False  # whether the last run took the safe specializations
        self._noticed: set[str] = set()
        self._sources = [
            StoredSpecializations(plan, device, binaries or {}, progress, is_safe=s) for s in (False, True)
        ]
        self._drop_launchers()

    def _drop_launchers(self) -> None:
        self.last_run = None
        self.usual, self.safe = (SegmentRunner(self.executor.plan, self.executor.copier, s) for s in self._sources)

    @property
    def runner(self) -> SegmentRunner:
        """The runner that the last run took."""
        return self.safe if self._is_safe else self.usual

    def plan(self) -> Plan:
        return self.executor.plan

    def run(self, inputs: Mapping[str, Any], prefetch: Prefetch = None) -> dict[str, Any]:
        """Returns the outputs, without those of the states. A state must be given in the first run."""
        self._is_safe = False
        has_freed_memory = False
        while True:
            try:
                with translate_cl_errors("running the plan"):
                    return self._attempt(inputs, prefetch)
            except RunAgain:
                self._is_safe = True
                continue
            except KernelError as error:
                raise DeviceError(f"{str(error).rstrip('.')}. {error.failures[0].remedy}".strip()) from error
            except OutOfMemoryError:
                if has_freed_memory:
                    raise
                has_freed_memory = True
            self._drop_launchers()
            gc.collect()  # the exception's frames may still hold launchers, and so their buffers

    def _attempt(self, inputs: Mapping[str, Any], prefetch: Prefetch) -> dict[str, Any]:
        attempt = self.executor.attempt(self.runner, inputs, self._on_warning, prefetch)
        self.last_run = attempt.execution
        if not self._is_safe and not prefetch:
            self.executor.note_usual_run(self.runner, inputs)
        self.executor.commit(attempt)
        return attempt.outputs

    def reset(self) -> None:
        self.executor.reset()
        for runner in (self.usual, self.safe):
            runner.detach_inputs()

    def _on_warning(self, warning: NumericWarning) -> None:
        hazard, layer = warning.hazard, warning.layer
        if hazard == Hazard.OUTLIER:
            self._notice(outlier_notice(layer, runs_again=warning.has_fallback))
        elif warning.has_fallback:
            flag = shlex.quote(f"--keep-fp32={layer.name}")
            self._notice(
                f"Layer {layer.name!r} {'overflows' if hazard == Hazard.OVERFLOW else 'underflows'} half precision. "
                f"Such an input runs again, with float32 results. To save that time, compile with {flag}."
            )
            if layer.name not in self.widened:
                self.widened.append(layer.name)
        if warning.has_fallback:
            raise RunAgain

    def _notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            log.warning(text)
