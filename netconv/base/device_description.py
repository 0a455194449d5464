"""What a driver reports of its device. The compiler needs no more than this, and so no driver."""

from dataclasses import dataclass

from netconv.base.arrays import Shape


@dataclass(frozen=True)
class DeviceDescription:
    vendor: str
    compute_units: int
    vector_width: int
    work_group_multiple: int
    max_work_group_size: int
    max_work_item_sizes: Shape
    local_bytes: int
    local_memory_is_dedicated: bool
    largest_buffer: int
    is_cpu: bool = False
    divides_exactly: bool = True
