"""Loads pyopencl, once the environment lets it find the drivers."""

import importlib.metadata
import os
from collections.abc import Iterator
from contextlib import contextmanager

from netconv.model.errors import DeviceError


def _announce_pip_driver() -> None:
    """The `cpu` extra's .icd file holds a wrong path, so the loader is told of the library itself."""
    try:
        files = importlib.metadata.files("intel-opencl-rt") or []
    except importlib.metadata.PackageNotFoundError:
        return
    known = [name for name in os.environ.get("OCL_ICD_FILENAMES", "").split(os.pathsep) if name]
    ours = [os.path.realpath(file.locate()) for file in files if file.name in ("libintelocl.so", "intelocl64.dll")]
    os.environ["OCL_ICD_FILENAMES"] = os.pathsep.join(dict.fromkeys([*known, *ours]))


# Whoever sets OCL_ICD_VENDORS has chosen the drivers.
if "OCL_ICD_VENDORS" not in os.environ:
    _announce_pip_driver()
# Unpinned, PoCL's threads wake on one core, which slows a chain of launches by up to 2.3 times.
# It pins to cores by number, so not where the process is confined to some of them.
if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == os.cpu_count():
    os.environ.setdefault("POCL_AFFINITY", "1")
# PoCL would compile each kernel twice: for the binary that netconv caches, and for the launch's sizes.
os.environ.setdefault("POCL_WORK_GROUP_SPECIALIZATION", "0")
# netconv keeps its own program cache. pyopencl's takes locks that a killed process leaves behind.
os.environ.setdefault("PYOPENCL_NO_CACHE", "1")

import pyopencl as cl  # noqa: E402

__all__ = ["cl", "device_faults"]


@contextmanager
def device_faults(doing: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        raise DeviceError(f"The OpenCL driver failed while {doing}: {error}") from error
