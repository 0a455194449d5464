"""Lists the programs that netconv would build for a GPU that is not at hand."""

from dataclasses import replace
from functools import lru_cache
from unittest import mock

import netconv
from netconv.analysis.binding import Binder
from netconv.base.errors import DeviceError
from netconv.kernels.core.target import DotInstructions, target_for
from netconv.runtime import on_demand
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.schedule import make_schedule
from netconv.runtime.compiler.selection import KernelSelector
from netconv.runtime.device.devices import find_device
from netconv.runtime.engine import first_settings
from netconv.runtime.options import RuntimeOptions
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.workflow import convert_with
from netconv.workflows.validation.device_check import CASES, check_kernels
from tests.support.public_models import model_path
from tests.support.quantized_models import static_path
from tests.support.trained_models import trainable_path

_BATCHES, _TOKENS = (1, 16), 128


def default_programs(network, description):
    """The network's sources, at a small and a large batch and in each precision. Each maps to its kernel's name."""
    model, target = _converted(network), target_for(description, "gpu")
    if "NVIDIA" in description.vendor:
        target = replace(target, find_dot_instructions=lambda family, lanes: DotInstructions("dp4a"))
    programs = {}
    for precision in ("fp32",) if model.training_states else ("fp32", "fp16"):
        settings = first_settings(model, KernelSelector(target), RuntimeOptions(precision=precision))
        for batch in _BATCHES:
            shapes = {tensor.name: _shape(tensor, batch) for tensor in model.graph.inputs}
            binding = Binder(model, LOWERINGS).bind(shapes)
            programs |= _programs(make_schedule(model, binding, settings.selector, settings.half))
    return programs


def checked_programs(description):
    """The sources of every variant, with what `netconv devices --check` runs. Nothing is built."""
    programs = {}

    def listing(schedule, device):
        programs.update(_programs(schedule))
        raise DeviceError("listed")

    device = find_device()
    # Each schedule passes through `check_float64` if the device has no float64.
    posing = mock.patch.dict(vars(device), description=description, has_float64=False)
    with posing, mock.patch.object(on_demand, "check_float64", listing):
        for case in CASES:
            list(check_kernels(device, case, "gpu"))
    return programs


@lru_cache(1)
def _converted(network):
    name, _, form = network.partition(" ")
    if form == "training":
        return convert_with(trainable_path(name), ConvertOptions(train=True), is_for_onnx=False)
    return netconv.convert(static_path(name) if form == "QDQ" else model_path(name))


def _shape(tensor, batch):
    return tuple(
        size if isinstance(size, int) else _TOKENS if axis else batch for axis, size in enumerate(tensor.shape)
    )


def _programs(schedule):
    return {
        launch.source: f"{launch.name} of {task.choice.candidate.name}"
        for task in schedule.tasks
        for launch in task.launches
    }
