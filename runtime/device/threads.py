"""Limits the threads of the CPU drivers. They take one limit for the whole process, and only while they load.

Sub-devices would give each session a limit of its own. But Intel's runtime exceeds the size of the one that has the
first core, and ties the others to their cores, so that several processes would compete for the same ones.
"""

import logging
import os
import threading
from functools import cache

from netconv.base.cores import usable_cores
from netconv.runtime.device.devices import Device, find_device, has_loaded_drivers

log = logging.getLogger(__name__)

_VARIABLES = ("DPCPP_CPU_NUM_CUS", "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT")
_LOCK = threading.Lock()
_limit = 0  # that the drivers were loaded with


def device_with_threads(wanted: int | str | None, threads: int, *, may_set_limit: bool) -> Device:
    """Finds the device. 0 threads stands for all. A notice says if a CPU's driver has another number."""
    global _limit
    threads = threads if 0 < threads < usable_cores() else 0
    with _LOCK:
        if threads and may_set_limit and not has_loaded_drivers():
            _limit = threads
            _load_with(wanted, threads)
        device = find_device(wanted)
    if device.kind == "cpu" and threads != _limit:
        _notice(threads, _limit)
    return device


def _load_with(wanted: int | str | None, threads: int) -> None:
    os.environ["POCL_AFFINITY"] = "0"  # or every process with a limit would take the first cores
    before = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    os.environ.update(dict.fromkeys(_VARIABLES, str(threads)))
    try:
        _ = find_device(wanted).context
    finally:  # child processes choose for themselves
        for name in _VARIABLES:
            del os.environ[name]
        os.environ.update(before)


@cache
def _notice(wanted: int, actual: int) -> None:
    log.warning(
        f"A session asks for {wanted or 'all'} of the CPU's threads and gets {actual or 'all'}, since an OpenCL driver "
        "has one limit for the whole process. To choose it, call netconv.onnxruntime.install(threads=N) first."
    )
