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
    has_half_arithmetic: bool = False  # cl_khr_fp16
    has_tensor_cores: bool = False  # NVIDIA's, from compute capability 8 on

    @property
    def cpu_lanes(self) -> int:
        """The floats in the vectors that the CPU family computes with. PoCL reports a width of 1 for Arm's NEON."""
        return next((width for width in (16, 8) if self.vector_width >= width), 4)

    @property
    def kind(self) -> str:
        """Says in words what a compiled plan's kernels take for granted. The C runner words it alike."""
        if self.is_cpu:
            return f"a CPU with vectors of {self.cpu_lanes} floats"
        return f"a GPU of {self.vendor.strip()} with {'exact' if self.divides_exactly else 'approximate'} division"
