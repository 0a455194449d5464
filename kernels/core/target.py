"""What kernel variants know about a device."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from netconv.base.device_description import DeviceDescription
from netconv.ir.sizes.size import for_speed, is_less, maximum, minimum, select, size_hint
from netconv.ir.types import Shape
from netconv.kernels.core.cpu_costs import CpuCosts

Family = Literal["cpu", "gpu"]

# Larger work-groups gain nothing, and kernels size their local memory for this many.
LARGEST_GROUP = 256
_USUAL_GROUP = 128
_LEAST_CPU_PART, _LEAST_GPU_PART = 8192, 64  # elements of a row that are worth another launch

# A rough GPU, in cycles. Only the proportions matter. They are fitted to float32 products on an NVIDIA H200.
_CYCLES_PER_INSTRUCTION = 2.0  # for each `busy_items` work-items
_LATENCY_CYCLES = 0.5  # that an instruction adds, which no other work-item hides when the device fills and drains
_LEAST_OCCUPANCY = 0.2  # fewer work-items than this share of `busy_items` finish no sooner
_CACHED_LOAD, _SLOW_CACHED_LOAD = 5, 32  # the second is for GPUs whose local memory is much faster than their caches
_MEMORY_LATENCY = 800
_LAUNCH_CYCLES = 12_000  # about 7 microseconds, which is what enqueuing one takes the host
HALF_MULTIPLY_COST = 0.6  # two in each instruction, and the additions in float32 after each run of them
_BUSY_ITEMS_PER_BYTE = 12  # memory moves a byte a cycle for this many work-items


@dataclass(frozen=True)
class DotInstructions:
    """The names, in dot_instructions.cl, of a device's dot-product instructions for packed bytes and shorts."""

    of_bytes: str | None = None  # None where pairs of shorts are faster
    of_shorts: str = "shorts"


def portable_dot_instructions(family: Family, lanes: int) -> DotInstructions:
    """The forms in plain OpenCL C, which every device can run."""
    return DotInstructions("bytes" if family == "gpu" else None)


@dataclass(frozen=True)
class Target:
    family: Family
    lanes: int  # floats in the vectors that kernels compute with
    cores: int
    sizes_vary: bool = False  # then tiles must not depend on the image size, or each size would build programs
    cpu_compiler: bool = False  # the driver compiles with Clang for a CPU, so kernels may use Clang's extensions
    cpu_costs: CpuCosts = field(default=CpuCosts(), repr=False)
    has_cached_weights: bool = field(default=False, repr=False)  # so few that they stay in a CPU's cache between runs
    # The rest is for the GPU family.
    simd_width: int = 1
    largest_group: int = 1
    group_extents: Shape = (1, 1, 1)
    local_bytes: int = 0
    prefers_local_memory: bool = False
    busy_items: int = 1  # work-items that keep the whole device computing
    largest_buffer: int = 2**31 - 1
    divides_exactly: bool = field(default=True, repr=False)
    multiplies_half: bool = field(default=False, repr=False)
    has_tensor_cores: bool = field(default=False, repr=False)
    has_few_registers: bool = field(default=False, repr=False)  # at most 128 for a work-item, against about 256
    # Set for an input with outliers. No output may then be computed from values outside its own window and group.
    is_outlier_safe: bool = field(default=False, repr=False)
    # Finding the instructions takes seconds the first time, so it is put off until a model needs them.
    find_dot_instructions: Callable[[Family, int], DotInstructions] = field(
        default=portable_dot_instructions, repr=False, compare=False
    )

    @property
    def dot_instructions(self) -> DotInstructions:
        return self.find_dot_instructions(self.family, self.lanes)

    @property
    def load_cost(self) -> float:
        """Estimates a GPU's load of a vector that is in its cache, in multiply-adds."""
        return _SLOW_CACHED_LOAD if self.prefers_local_memory else _CACHED_LOAD

    @property
    def registers(self) -> int:
        """The number of vector registers. OpenCL does not report it: AVX-512 has 32, and the rest at least 16."""
        return 32 if self.lanes == 16 else 16

    def share(self, count: int, work_each: int = 1, others: int = 1) -> int:
        """Returns how many of `count` units one work-item takes, when `others` such ranges run beside it.

        A GPU gets a work-item for each unit. A CPU gets a few for each core, each with enough work to repay its
        dispatch.
        """
        if self.family == "gpu":
            return 1
        pieces = ceil_div(8 * self.cores, others)
        return maximum(1, minimum(count, maximum(ceil_div(count, pieces), ceil_div(4096, work_each))))

    def workers(self, chunks: int) -> int:
        """Returns the number of work-items for a kernel in which each has scratch of its own, so they should be few."""
        return select(is_less(chunks, 8 * self.cores), self.cores, 2 * self.cores)

    def parts(self, width: int, rows: int = 1) -> int:
        """Returns into how many parts to cut each row, so that the device is not left idle. It is a power of two."""
        least, wanted = (_LEAST_GPU_PART, self.busy_items) if self.family == "gpu" else (_LEAST_CPU_PART, self.cores)
        if size_hint(rows) >= wanted or for_speed(width) < 2 * least:
            return 1
        return min(power_of_two_above(ceil_div(wanted, size_hint(rows))), power_of_two_below(size_hint(width) // least))

    def group_size(self, items: int) -> int:
        """Returns a work-group size: a power of two that fills the SIMD width, and leaves each compute unit a group."""
        wanted = max(
            power_of_two_below(min(size_hint(items) // self.cores, _USUAL_GROUP)), power_of_two_above(self.simd_width)
        )
        return min(wanted, power_of_two_below(self.largest_group))

    def work_group(self, extents: Shape) -> Shape:
        """Chooses a local size that idles few work-items and is wide along the first axis, where memory is adjacent."""
        if self.family == "cpu":
            return (1,) * len(extents)
        extents = tuple(map(size_hint, extents))
        size = self.group_size(math.prod(extents))
        sides = [[1 << bit for bit in range(min(size, most).bit_length())] for most in self.group_extents]

        def demerit(shape: Shape) -> tuple[int, float, Shape]:
            launched = math.prod(map(round_up, extents, shape))
            return -math.prod(shape), launched * (1 + 0.5 / min(shape[0], 32)), (shape[0], *shape[2:])

        return min(
            (shape for shape in itertools.product(*sides[: len(extents)]) if math.prod(shape) <= size), key=demerit
        )

    def gpu_cycles(self, items: int, instructions: float, waits: float, bytes_moved: float) -> float:
        """Estimates a launch's cycles, given each work-item's instructions and the times that it waits for memory."""
        occupancy = max(_LEAST_OCCUPANCY, items / self.busy_items)
        computing = instructions * (_CYCLES_PER_INSTRUCTION * occupancy + _LATENCY_CYCLES)
        moving = max(bytes_moved * _BUSY_ITEMS_PER_BYTE / self.busy_items, waits * _MEMORY_LATENCY)
        return _LAUNCH_CYCLES + max(computing, moving) + min(computing, moving) / 4


def target_for(device: DeviceDescription, family: Family) -> Target:
    if family == "cpu":
        lanes = device.cpu_lanes
        return Target(
            family, lanes, device.compute_units, cpu_compiler=device.is_cpu, divides_exactly=device.divides_exactly
        )
    is_intel = "intel" in device.vendor.lower()
    return Target(
        family,
        lanes=4,
        cores=device.compute_units,
        simd_width=device.work_group_multiple,
        largest_group=min(device.max_work_group_size, device.max_work_item_sizes[0], LARGEST_GROUP),
        group_extents=device.max_work_item_sizes,
        local_bytes=device.local_bytes,
        prefers_local_memory=_has_fast_local_memory(device),
        # What Intel calls a compute unit is a fraction of the others'.
        busy_items=device.compute_units * (64 if is_intel else 256),
        largest_buffer=min(device.largest_buffer, Target.largest_buffer),
        divides_exactly=device.divides_exactly,
        multiplies_half=device.has_half_arithmetic and _keeps_small_halves(device),
        has_tensor_cores=device.has_tensor_cores,
        has_few_registers=is_intel and not device.is_cpu,
    )


def _has_fast_local_memory(device: DeviceDescription) -> bool:
    """The vendor decides where it is known, since Mesa's Rusticl reports every device's local memory as global."""
    vendor = device.vendor.strip().lower()
    if vendor.startswith(("amd", "advanced micro devices", "nvidia")) and not device.is_cpu:
        return True
    # Intel's and Adreno's local memory is dedicated, but no faster than their caches.
    return device.local_memory_is_dedicated and not any(maker in vendor for maker in ("intel", "qualcomm"))


def _keeps_small_halves(device: DeviceDescription) -> bool:
    """Whether half arithmetic has subnormal numbers. Several drivers deny it for hardware that has them."""
    return device.vendor.strip().lower().startswith(("intel", "amd", "advanced micro devices", "arm"))


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // maximum(denominator, 1))


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple


def power_of_two_below(number: int) -> int:
    """The largest power of two that is at most the number, or 1."""
    return 1 << max(number.bit_length() - 1, 0)


def power_of_two_above(number: int) -> int:
    """The smallest power of two that is at least the number."""
    return 1 << max(number - 1, 0).bit_length()
