"""Loads pyopencl, once the environment lets it find the drivers."""

import functools
import importlib.metadata
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from netconv.base.arrays import BFLOAT16, Array
from netconv.base.errors import DeviceError, OutOfMemoryError


def intel_runtime_files() -> list[str]:
    """Returns the library of the `cpu` extra, if that is installed. Its own .icd file holds a wrong path."""
    with suppress(importlib.metadata.PackageNotFoundError):
        files = importlib.metadata.files("intel-opencl-rt") or []
        return [os.path.realpath(file.locate()) for file in files if file.name in ("libintelocl.so", "intelocl64.dll")]
    return []


def _unlisted_drivers() -> Iterator[str]:
    """Yields libraries that the loader would not find through an .icd file. It ignores absent ones."""
    yield from intel_runtime_files()
    if sys.platform == "linux" and not any(Path("/etc/OpenCL/vendors").glob("*nvidia*")):  # as in containers
        yield "libnvidia-opencl.so.1"


def has_intel_runtime() -> bool:
    return "OCL_ICD_VENDORS" not in os.environ and bool(intel_runtime_files())


# Whoever sets OCL_ICD_VENDORS has chosen the drivers.
if "OCL_ICD_VENDORS" not in os.environ:
    _known = filter(None, os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep))
    if _libraries := dict.fromkeys([*_known, *_unlisted_drivers()]):  # empty, it corrupts the loader's heap
        os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(_libraries)
# Unpinned, PoCL's threads wake on one core, which slows a chain of launches by up to 2.3 times.
# It pins to cores by number, so not where the process is confined to some of them.
if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count():
    os.environ.setdefault("POCL_AFFINITY", "1")
# PoCL would compile each kernel twice: for the binary that netconv caches, and for the launch's sizes.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# netconv keeps its own program cache. pyopencl's takes locks that a killed process leaves behind.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

import pyopencl as cl  # noqa: E402

# For every kernel object, pyopencl compiles a Python module that depends on little but the kernel's name. It keeps
# them all, and names each by counting past the others, which takes minutes for thousands of kernels.
with suppress(ImportError, AttributeError):  # private, so another release may do without it
    from pyopencl import invoker

    invoker._generate_enqueue_and_set_args_module = functools.cache(invoker._generate_enqueue_and_set_args_module)

# `set_arg` tries other types first, by exceptions, which makes an integer 30 times as slow.
set_bytes: Callable[[cl.Kernel, int, bytes], None] = getattr(cl.Kernel, "_set_arg_buf", cl.Kernel.set_arg)

__all__ = [
    "cl",
    "has_intel_runtime",
    "intel_runtime_files",
    "is_out_of_memory",
    "raw",
    "set_bytes",
    "translate_cl_errors",
]


def raw(array: Array) -> Array:
    """Returns the array in a type that Python's buffer protocol knows, which bfloat16 is not."""
    return array.view("u2") if array.dtype == BFLOAT16 else array


def is_out_of_memory(error: cl.Error) -> bool:
    """Whether the driver ran out of memory. OUT_OF_RESOURCES does not count: it mostly means too many registers."""
    return isinstance(error, cl.MemoryError) or error.code == cl.status_code.OUT_OF_HOST_MEMORY


@contextmanager
def translate_cl_errors(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        if is_out_of_memory(error):
            raise OutOfMemoryError(
                f"The device ran out of memory while {doing}. Use a smaller batch or input."
            ) from error
        raise DeviceError(f"The OpenCL driver failed while {doing}: {error}") from error
