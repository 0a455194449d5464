"""The device that a plan is compiled for: one that is at hand, or one that `netconv-run --describe` has described."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, PositiveInt

from netconv.base.device_description import DeviceDescription
from netconv.base.errors import NetconvError
from netconv.formats.files import blaming, read_json
from netconv.kernels.core.target import DotInstructions, Family, Target, portable_dot_instructions, target_for
from netconv.runtime.device.devices import Device, find_device, list_devices
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.plan.compiled import PlanDevice
from netconv.runtime.targets import target_of


class _Described(BaseModel, strict=True):
    """What `netconv-run --describe` prints."""

    format: Literal["netconv device"]
    version: Literal[1]
    name: str
    identity: str
    vendor: str
    is_cpu: bool
    compute_units: PositiveInt
    vector_width: PositiveInt
    work_group_multiple: PositiveInt
    max_work_group_size: PositiveInt
    max_work_item_sizes: list[PositiveInt]
    local_bytes: int
    local_memory_is_dedicated: bool
    largest_buffer: PositiveInt
    divides_exactly: bool
    has_half_arithmetic: bool = False
    has_tensor_cores: bool = False
    has_float64: bool


@dataclass
class TargetDevice:
    planned: PlanDevice
    target: Target
    has_float64: bool
    device: Device | None  # the device itself, if it is at hand

    def __post_init__(self) -> None:
        find = self.target.find_dot_instructions
        self.target = replace(self.target, find_dot_instructions=self._noting(find))

    def _noting(self, find: Callable[[Family, int], DotInstructions]) -> Callable[[Family, int], DotInstructions]:
        def noting(family: Family, lanes: int) -> DotInstructions:
            if (found := find(family, lanes)) != portable_dot_instructions(family, lanes):
                self.planned = self.planned._replace(needs_identity=True)
            return found

        return noting


def target_device(described: Path | None, options: RuntimeOptions) -> TargetDevice:
    """A description of a device that is at hand stands for that device."""
    if described is None:
        return _at_hand(find_device(options.device), options.kernel_family)
    with blaming(described):
        content = read_json(described)
        if not isinstance(content, dict) or content.get("format") != "netconv device":
            raise NetconvError("--target takes what `netconv-run --describe` prints on the device.")
        given = _Described.model_validate(content)
        if len(given.max_work_item_sizes) < 3:
            raise NetconvError("max_work_item_sizes needs three numbers.")
    fields = given.model_dump(include=set(DeviceDescription.__annotations__))
    fields["max_work_item_sizes"] = tuple(given.max_work_item_sizes)
    description = DeviceDescription(**fields)
    for device in list_devices():
        if (device.exact_identity, device.description) == (given.identity, description):
            return _at_hand(device, options.kernel_family)
    target = target_for(description, options.kernel_family or ("cpu" if given.is_cpu else "gpu"))
    return TargetDevice(
        PlanDevice(given.name, description.kind, given.identity, False, ""), target, given.has_float64, None
    )


def _at_hand(device: Device, family: Family | None) -> TargetDevice:
    device.refuse_if_forked()
    planned = PlanDevice(str(device), device.description.kind, device.exact_identity, False, device.unlisted_library)
    return TargetDevice(planned, target_of(device, family), device.has_float64, device)
