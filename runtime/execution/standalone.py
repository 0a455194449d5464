"""Runs a plan that holds its own specializations, as one that was read from bytes does. It needs no compiler."""

from collections.abc import Mapping
from typing import Any, NoReturn

from netconv.base.errors import NetconvError
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.execution.building import build_programs
from netconv.runtime.execution.executor import Executor
from netconv.runtime.execution.launcher import Launcher
from netconv.runtime.execution.range_flags import NumericWarning
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.plan.guard_inputs import GuardInputs
from netconv.runtime.plan.plan import Plan


class StandalonePlan:
    """Takes the place of a session's engine, but can neither compile for new sizes nor repeat a run more safely."""

    def __init__(self, plan: Plan, device: Device, seed: int = 0) -> None:
        self.executor = Executor(plan, device, seed)
        self.runner = SegmentRunner(plan, self.executor.copier, _StoredSpecializations(plan, device))

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the outputs, without those of the states. A state must be given in the first run."""
        with translate_cl_errors("running the plan"):
            attempt = self.executor.attempt(self.runner, inputs, _refuse)
        self.executor.commit(attempt)
        return attempt.outputs


class _StoredSpecializations:
    def __init__(self, plan: Plan, device: Device) -> None:
        self._plan, self._device = plan, device

    def new_launcher(self, segment: int, inputs: GuardInputs) -> Launcher:
        """Makes a launcher of the first of the plan's specializations that can run the inputs."""
        for specialization in self._plan.segments[segment].specializations:
            if (sizes := specialization.evaluate_sizes(inputs)) is not None:
                sources = (launch.source for launch in specialization.launches)
                build_errors, _ = build_programs(sources, self._device, iter, while_building=lambda: None)
                return Launcher(specialization, self._device, sizes, build_errors)
        shapes = ", ".join(f"{name!r} as {list(tensor.shape)}" for name, tensor in inputs.tensors.items())
        raise NetconvError(f"The plan was not compiled for {shapes}.")


def _refuse(warning: NumericWarning) -> NoReturn:
    raise NetconvError(f"Layer {warning.layer.name!r} has met values that this plan's kernels cannot be trusted with.")
