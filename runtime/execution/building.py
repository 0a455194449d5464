"""Turns launches into kernel objects, and finds those that the driver does not take."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from netconv.base.errors import NetconvError
from netconv.kernels.core.launch import Launch
from netconv.runtime.compiler.faults import Fault, KernelError
from netconv.runtime.compiler.schedule import Task
from netconv.runtime.device.devices import Device
from netconv.runtime.device.helpers import built_side_by_side
from netconv.runtime.device.opencl import cl
from netconv.runtime.device.programs import build_problem
from netconv.runtime.options import Progress


@contextmanager
def building(
    steps: Sequence[tuple[Task, Launch]], device: Device, progress: Progress, owner: object
) -> Iterator[list[cl.Kernel]]:
    """Helpers may build while the block runs. The list is filled when it ends."""
    unbuilt = list(dict.fromkeys(launch.source for _, launch in steps if launch.source not in device.programs))
    kernels, broken = list[cl.Kernel](), {}
    with built_side_by_side(device, unbuilt) as sources:
        yield kernels
        for _, source in zip(progress(unbuilt) if unbuilt else (), sources, strict=False):
            try:
                device.programs.get(source)
            except cl.Error as error:
                broken[source] = f"failed to build: {build_problem(error, device.handle)}"
    kernels += _kernels(steps, device, broken, owner)


def _kernels(
    steps: Sequence[tuple[Task, Launch]], device: Device, broken: Mapping[str, str], owner: object
) -> list[cl.Kernel]:
    """Raises one error with every fault, so that one new schedule can avoid them all."""
    kernels, faults = [], []
    for task, launch in steps:
        if launch.source in broken:
            variant = task.choice.candidate.variant.name
            faults.append(Fault(task.layer.name, variant, broken[launch.source], task.choice.is_forced))
            continue
        kernels.append(device.programs.kernel(launch.source, launch.name, owner))
        if math.prod(launch.local_size) > 1 and (fault := _size_fault(task, launch, kernels[-1], device)):
            faults.append(fault)
    if faults:
        raise KernelError(faults)
    return kernels


def largest_group(kernel: cl.Kernel, device: Device) -> int:
    """Below the device's own limit, if the kernel needs many registers."""
    return int(kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device.handle))


def _size_fault(task: Task, launch: Launch, kernel: cl.Kernel, device: Device) -> Fault | None:
    most, limits = largest_group(kernel, device), device.description.max_work_item_sizes
    if math.prod(launch.local_size) <= most and all(map(int.__le__, launch.local_size, limits)):
        return None
    if task.choice.is_forced and task.choice.local_size:
        raise NetconvError(
            f"--local-size: layer {task.layer.name!r} takes at most {list(limits)}, and {most} work-items in all."
        )
    reason = f"takes at most {most} work-items in a group"
    return Fault(task.layer.name, task.choice.candidate.name, reason, largest_group=most)
