"""Builds a specialization's programs, makes its kernel objects, and finds those that the driver does not take."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from netconv.base.errors import NetconvError
from netconv.base.progress import Progress
from netconv.runtime.device.devices import Device
from netconv.runtime.device.helpers import built_side_by_side
from netconv.runtime.device.opencl import cl
from netconv.runtime.device.programs import build_problem
from netconv.runtime.plan.failures import KernelError, KernelFailure
from netconv.runtime.plan.specialization import Specialization

Result = TypeVar("Result")


def build_programs(
    sources: Iterable[str], device: Device, progress: Progress, while_building: Callable[[], Result]
) -> tuple[dict[str, str], Result]:
    """Returns the error of each program that fails, and the result of calling `while_building` meanwhile."""
    unbuilt = [source for source in dict.fromkeys(sources) if source not in device.programs]
    build_errors = {}
    with built_side_by_side(device, unbuilt) as in_order:
        result = while_building()
        for _, source in zip(progress(unbuilt) if unbuilt else (), in_order, strict=False):
            try:
                device.programs.get(source)
            except cl.Error as error:
                build_errors[source] = f"failed to build: {build_problem(error, device.handle)}"
    return build_errors, result


def make_kernels(
    specialization: Specialization, device: Device, build_errors: Mapping[str, str], owner: object
) -> list[cl.Kernel]:
    """Returns a kernel for each launch. One error names every failure, so that all can be avoided at once."""
    kernels, failures = [], []
    for number, launch in enumerate(specialization.launches):
        if launch.source in build_errors:
            task = specialization.tasks[launch.task]
            any_tile = task.kernel.partition(":")[0]
            layer, problem = specialization.layer_of(number), build_errors[launch.source]
            failures.append(KernelFailure(layer.name, any_tile, problem, task.is_forced, remedy=task.remedy))
            continue
        kernels.append(device.programs.kernel(launch.source, launch.function, owner))
        if math.prod(launch.local_size) > 1 and (failure := _size_failure(specialization, number, kernels[-1], device)):
            failures.append(failure)
    if failures:
        raise KernelError(failures)
    return kernels


def largest_group(kernel: cl.Kernel, device: Device) -> int:
    """The kernel's largest work-group, which is below the device's if the kernel needs many registers."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle))


def _size_failure(
    specialization: Specialization, number: int, kernel: cl.Kernel, device: Device
) -> KernelFailure | None:
    launch, layer = specialization.launches[number], specialization.layer_of(number)
    most, limits = largest_group(kernel, device), device.description.max_work_item_sizes
    if math.prod(launch.local_size) <= most and all(map(int.__le__, launch.local_size, limits)):
        return None
    task = specialization.tasks[launch.task]
    if task.has_forced_local_size:
        raise NetconvError(
            f"--local-size: layer {layer.name!r} takes at most {list(limits)}, and {most} work-items in all."
        )
    problem = f"takes at most {most} work-items in a group"
    return KernelFailure(layer.name, task.kernel, problem, largest_group=most, remedy=task.remedy)
