"""Finds OpenCL devices, and picks one."""

import logging
import mmap
import os
import platform
import sys
import threading
import time
from dataclasses import dataclass, field
from functools import cache, cached_property, partial
from types import SimpleNamespace
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from netconv.base.arrays import HUGE_PAGE, Array, host_memory
from netconv.base.device_description import DeviceDescription
from netconv.base.errors import DeviceError, NetconvError
from netconv.runtime.device.opencl import cl, has_intel_runtime, intel_runtime_files, raw, translate_cl_errors
from netconv.runtime.device.processor import vector_features
from netconv.runtime.device.programs import ProgramCache, offers_exact_division
from netconv.runtime.device.versions import ends_long_loops, is_llvmpipe, why_unusable

log = logging.getLogger(__name__)

Made = TypeVar("Made")

_LISTING = threading.Lock()
_CPU_GROUP_MULTIPLE = 32
_SECONDS_TO_IDLE = 0.005
_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL: Any = 1 << 31  # pyopencl has no name for it
_PROBE = "__kernel void probe(__global float* y) { y[get_global_id(0)] = 0.0f; }"


@dataclass(frozen=True, eq=False)
class Device:
    index: int
    handle: cl.Device = field(repr=False)
    process: int = field(default_factory=os.getpid)  # the one that loaded the driver

    @property
    def name(self) -> str:
        return self.handle.name.strip()

    @property
    def platform(self) -> str:
        return self.handle.platform.name.strip()

    @property
    def kind(self) -> Literal["cpu", "gpu"]:
        return "cpu" if self.handle.type & cl.device_type.CPU else "gpu"

    @property
    def _is_real_cpu(self) -> bool:
        """A simulator claims to be both a CPU and a GPU."""
        return self.kind == "cpu" and not self.handle.type & cl.device_type.GPU

    @property
    def acts_as_gpu(self) -> bool:
        """Whether it gets the GPU family, whose loops are short, and the first-run check by default."""
        return self.kind == "gpu" or ends_long_loops(self.handle)

    @property
    def identity(self) -> str:
        """What cached programs and tuning results hold for."""
        return "\n".join([self.handle.platform.version, self.name, self.handle.driver_version])

    @property
    def exact_identity(self) -> str:
        """What a plan's binaries hold for, which unlike the cache travel between machines."""
        return f"{self.identity}\n{vector_features() if self.description.is_cpu else ''}"

    @property
    def unlisted_library(self) -> str:
        """The driver's file, if it comes from the `cpu` extra, which the system's OpenCL loader does not list."""
        return next(iter(intel_runtime_files()), "") if self._is_intel_cpu else ""

    @property
    def _is_intel_cpu(self) -> bool:
        return self.kind == "cpu" and "Intel" in self.platform

    def refuse_if_forked(self) -> None:
        """A forked child would wait forever for the driver's threads. Only Intel's CPU runtime works without them."""
        if os.getpid() != self.process and not self._is_intel_cpu:
            raise DeviceError(
                f"{self} cannot run in a process that was forked after its parent had used OpenCL. Start the process "
                'with multiprocessing.get_context("spawn"), or fork before the first Session is made.'
            )

    def __str__(self) -> str:
        return f"{self.name} ({self.platform})"

    @cached_property
    def description(self) -> DeviceDescription:
        handle, extensions = self.handle, self.handle.extensions.split()
        with translate_cl_errors(f"describing {self}"):
            # OpenCL 1.2 reports this of kernels only. A CPU's means nothing to either family.
            multiple = _CPU_GROUP_MULTIPLE
            if self.kind == "gpu":
                multiple = self.probe().get_work_group_info(
                    cl.kernel_work_group_info.PREFERRED_WORK_GROUP_SIZE_MULTIPLE, handle
                )
        return DeviceDescription(
            vendor=handle.vendor,
            compute_units=handle.max_compute_units,
            # Intel's runtime prefers width 1, because it would rather vectorize across work-items.
            vector_width=max(handle.native_vector_width_float, handle.preferred_vector_width_float),
            work_group_multiple=multiple,
            max_work_group_size=handle.max_work_group_size,
            max_work_item_sizes=tuple(handle.max_work_item_sizes),
            local_bytes=handle.local_mem_size,
            local_memory_is_dedicated=handle.local_mem_type == cl.device_local_mem_type.LOCAL,
            largest_buffer=handle.max_mem_alloc_size,
            is_cpu=self._is_real_cpu,
            divides_exactly=self.kind == "cpu" or offers_exact_division(handle),
            has_half_arithmetic="cl_khr_fp16" in extensions,
            has_tensor_cores="cl_nv_device_attribute_query" in extensions and handle.compute_capability_major_nv >= 8,
        )

    def probe(self) -> cl.Kernel:
        """Returns a kernel that writes one float for each work-item."""
        return cl.Kernel(self.programs.get(_PROBE), "probe")

    @cached_property
    def has_float64(self) -> bool:
        return "cl_khr_fp64" in self.handle.extensions.split()

    def synchronous_queue(self) -> cl.CommandQueue | None:
        """Returns a queue that runs each command in the caller's thread before it returns, if the driver has one."""
        if "cl_intel_exec_by_local_thread" not in self.handle.extensions.split():
            return None
        return cl.CommandQueue(self.context, properties=_QUEUE_THREAD_LOCAL_EXEC_ENABLE_INTEL)

    def allocate(self, size: int, contents: Array | None = None, *, on_host: bool = False) -> cl.Buffer:
        """A buffer that is `on_host` has its bytes as `hostbuf`. That needs `shares_memory`."""
        flags = cl.mem_flags.READ_WRITE
        if on_host or (self.kind == "cpu" and size >= HUGE_PAGE):
            memory = host_memory(max(size, 1))
            if contents is not None:
                memory[:size].view(contents.dtype).reshape(contents.shape)[...] = contents
            return cl.Buffer(self.context, flags | cl.mem_flags.USE_HOST_PTR, hostbuf=memory)
        if contents is None or not size:
            return cl.Buffer(self.context, flags, max(size, 1))  # no buffer may be empty
        return cl.Buffer(self.context, flags | cl.mem_flags.COPY_HOST_PTR, hostbuf=raw(np.ascontiguousarray(contents)))

    def zero_copy(self, array: Array) -> tuple[cl.Buffer, int]:
        """Returns a buffer over a C-ordered array's own memory, and its offset in that. It needs `shares_memory`."""
        address = array.__array_interface__["data"][0]
        offset = address % self.alignment  # drivers would copy memory that starts elsewhere
        interface = {"data": (address - offset, False), "shape": (offset + array.nbytes,), "typestr": "|u1"}
        memory = np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
        return cl.Buffer(self.context, cl.mem_flags.READ_WRITE | cl.mem_flags.USE_HOST_PTR, hostbuf=memory), offset

    @cached_property
    def alignment(self) -> int:
        return int(self.handle.mem_base_addr_align) // 8

    @cached_property
    def shares_memory(self) -> bool:
        """Whether the device computes in the host's own memory. A driver may keep a copy, so this tries it."""
        if not self._is_real_cpu or mmap.PAGESIZE % self.alignment:
            return False
        array, marks = np.zeros(mmap.PAGESIZE, np.uint8)[1:], np.ones(8, np.uint8)
        with translate_cl_errors(f"opening {self}"):
            buffer, offset = self.zero_copy(array)
            cl.enqueue_copy(cl.CommandQueue(self.context), buffer, marks, dst_offset=offset)
        return bool(array[: marks.size].all())

    @cached_property
    def context(self) -> cl.Context:
        if ends_long_loops(self.handle):
            log.warning(
                f"{self} ends a work-item's loops after 65,535 iterations, so a very large layer can be wrong. "
                "Run `netconv validate` at your largest sizes, or use Mesa 25.0 or later, or PoCL."
            )
        if self._is_intel_cpu and hasattr(os, "register_at_fork"):
            # Its threads take locks as they go idle after a run, and a child would wait forever for one that is held.
            os.register_at_fork(before=partial(time.sleep, _SECONDS_TO_IDLE))
        with translate_cl_errors(f"opening {self}"):
            return self._first_of("context", cl.Context([self.handle]))

    @cached_property
    def programs(self) -> ProgramCache:
        return self._first_of("programs", ProgramCache(self.context, self.handle, self.identity))

    def _first_of(self, name: str, made: Made) -> Made:
        """Two threads can compute a cached property at the same time. Both must then get the same object."""
        first: Made = vars(self).setdefault(name, made)
        return first


class _Listing(NamedTuple):
    usable: tuple[Device, ...]
    refusals: tuple[str, ...]


def list_devices() -> tuple[Device, ...]:
    """Every usable device, the default first. Each has one `Device`, whatever thread asks."""
    with _LISTING:
        return _list_devices().usable


def has_loaded_drivers() -> bool:
    return bool(_list_devices.cache_info().currsize)


def device_refusals() -> tuple[str, ...]:
    """Says of each device that is not listed why it is not, unless another driver offers the same device."""
    with _LISTING:
        return _list_devices().refusals


@cache
def _list_devices() -> _Listing:
    try:
        platforms = cl.get_platforms()
    except cl.Error:
        platforms = []
    found = [(handle, why_unusable(handle)) for platform in platforms for handle in _devices_of(platform)]
    if "openvino" in sys.modules and has_intel_runtime() and not any("Intel" in each.name for each in platforms):
        log.warning("OpenVINO's own TBB library keeps Intel's OpenCL runtime from loading. Make a Session first.")
    handles = sorted((handle for handle, refusal in found if not refusal), key=_merit, reverse=True)
    names = {handle.name for handle in handles}
    return _Listing(
        tuple(Device(index, handle) for index, handle in enumerate(handles)),
        tuple(refusal for handle, refusal in found if refusal and handle.name not in names),
    )


def _devices_of(opencl_platform: cl.Platform) -> list[cl.Device]:
    try:
        found = opencl_platform.get_devices()
    except cl.Error:  # a driver whose hardware is absent
        return []
    return [handle for handle in found if handle.available and handle.compiler_available]


def _merit(handle: cl.Device) -> tuple[bool, bool, bool, bool, int]:
    """Ranks a GPU before a CPU, one with its own memory first, a maker's driver before PoCL, and llvmpipe last."""
    is_gpu = not handle.type & cl.device_type.CPU and bool(handle.type & cl.device_type.GPU)
    is_discrete = is_gpu and not handle.host_unified_memory
    is_pocl = "Portable Computing Language" in handle.platform.name
    power = handle.max_compute_units * handle.max_clock_frequency
    return is_gpu, is_discrete, not is_llvmpipe(handle), not is_pocl, power


def require_devices() -> tuple[Device, ...]:
    if devices := list_devices():
        return devices
    refusals = device_refusals()
    ways = list(refusals) or [
        "For a GPU, install its maker's driver (Debian: nvidia-opencl-icd, mesa-opencl-icd or intel-opencl-icd).",
        "Mesa lists a GPU only if RUSTICL_ENABLE names its driver, such as radeonsi or iris.",
    ]
    if (platform.system(), platform.machine()) in (("Linux", "x86_64"), ("Windows", "AMD64")):
        ways.append("For this CPU: pip install intel-opencl-rt intel-cmplr-lib-rt (netconv's `cpu` extra).")
    ways.append("For any CPU on Debian or Ubuntu: sudo apt-get install pocl-opencl-icd")
    raise DeviceError("\n  ".join([f"No {'usable ' if refusals else ''}OpenCL device was found.", *ways]))


def find_device(wanted: int | str | None = None) -> Device:
    """Finds a device by number, by `cpu` or `gpu`, or by part of the device's or the platform's name."""
    devices = require_devices()
    if wanted is None:
        return devices[0]
    text = str(wanted).lower()
    for device in devices:
        names = f"{device} {device.handle.platform.version}".lower()
        is_exact = text.isdigit() or text in ("cpu", "gpu")
        if text in (str(device.index), device.kind) if is_exact else text in names:
            return device
    listed = "; ".join(f"{device.index}: {device}" for device in devices)
    message = f"--device: no device matches {wanted!r}. The devices are {listed}."
    raise NetconvError(" ".join([message, *device_refusals()]))
