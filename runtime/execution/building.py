"""Builds a specialization's programs, makes its kernel objects, and finds those that the driver does not take."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import TypeVar

from netconv.base.errors import NetconvError
from netconv.runtime.device.devices import Device
from netconv.runtime.device.helpers import built_side_by_side
from netconv.runtime.device.opencl import cl
from netconv.runtime.device.programs import build_problem
from netconv.runtime.options import Progress
from netconv.runtime.plan.faults import Fault, KernelError
from netconv.runtime.plan.specialization import Specialization

Result = TypeVar("Result")


def build_programs(
    sources: Iterable[str], device: Device, progress: Progress, meanwhile: Callable[[], Result]
) -> tuple[dict[str, str], Result]:
    """Calls `meanwhile` while child processes start building. Returns the reason for each failure, and its result."""
    unbuilt = [source for source in dict.fromkeys(sources) if source not in device.programs]
    failures = {}
    with built_side_by_side(device, unbuilt) as in_order:
        result = meanwhile()
        for _, source in zip(progress(unbuilt) if unbuilt else (), in_order, strict=False):
            try:
                device.programs.get(source)
            except cl.Error as error:
                failures[source] = f"failed to build: {build_problem(error, device.handle)}"
    return failures, result


def make_kernels(
    specialization: Specialization, device: Device, failures: Mapping[str, str], owner: object
) -> list[cl.Kernel]:
    """Returns a kernel for each launch. One error names every fault, so that all can be avoided at once."""
    kernels, faults = [], []
    for number, launch in enumerate(specialization.launches):
        if launch.source in failures:
            task = specialization.tasks[launch.task]
            any_tile = task.kernel.partition(":")[0]
            faults.append(
                Fault(specialization.layer_of(number).name, any_tile, failures[launch.source], task.is_forced)
            )
            continue
        kernels.append(device.programs.kernel(launch.source, launch.function, owner))
        if math.prod(launch.local_size) > 1 and (fault := _size_fault(specialization, number, kernels[-1], device)):
            faults.append(fault)
    if faults:
        raise KernelError(faults)
    return kernels


def largest_group(kernel: cl.Kernel, device: Device) -> int:
    """The kernel's largest work-group, which is below the device's if the kernel needs many registers."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle))


def _size_fault(specialization: Specialization, number: int, kernel: cl.Kernel, device: Device) -> Fault | None:
    launch, layer = specialization.launches[number], specialization.layer_of(number)
    most, limits = largest_group(kernel, device), device.description.max_work_item_sizes
    if math.prod(launch.local_size) <= most and all(map(int.__le__, launch.local_size, limits)):
        return None
    task = specialization.tasks[launch.task]
    if task.has_forced_local_size:
        raise NetconvError(
            f"--local-size: layer {layer.name!r} takes at most {list(limits)}, and {most} work-items in all."
        )
    return Fault(layer.name, task.kernel, f"takes at most {most} work-items in a group", largest_group=most)
