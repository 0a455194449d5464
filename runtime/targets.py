"""Tells the compiler what it needs to know about a device that is at hand."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

from netconv.kernels.core.target import DotInstructions, Family, Target, target_for
from netconv.runtime.device.devices import Device
from netconv.runtime.dot_instructions import find_dot_instructions


def target_of(device: Device, family: Family | None = None) -> Target:
    """Returns the target of the given kernel family, or else of the device's own."""
    family = family or ("gpu" if device.acts_as_gpu else "cpu")
    return replace(target_for(device.description, family), find_dot_instructions=_finder(device))


@cache
def _finder(device: Device) -> Callable[[Family, int], DotInstructions]:
    return cache(partial(find_dot_instructions, device))
