"""Finds how much of the processor time that this process wanted it has got.

A steady load slows all runs alike, so their spread does not show it. Low processor time proves no load either, since a
GPU's host sleeps and a small model keeps only one core busy. So time counts as lost only while a thread was ready to
run and had no core.
"""

import contextlib
import os
import re
import time
from pathlib import Path
from typing import NamedTuple

from netconv.base.cores import usable_cores

_PROC, _CGROUPS = Path("/proc"), Path("/sys/fs/cgroup")
_LEAST_SECONDS = 0.05  # several time slices, and several ticks of the system's clocks
_NEGLIGIBLE = 0.1  # of the wall time. A host that mostly sleeps can lose most of its little time without harm.


class _Counters(NamedTuple):
    """The times are in seconds."""

    wall: float
    cpu: float
    waits: dict[str, float]  # for a core, by thread
    idle: float  # of the cores that this process may use
    throttles: int  # how often a quota has stopped it


class LoadMeter:
    """Measures from its creation on."""

    def __init__(self) -> None:
        self._start = _read_counters()

    def cpu_share(self) -> float:
        """Returns 1 on an idle machine, and less if other processes or a container's quota have taken time."""
        start, end = self._start, _read_counters()
        share = _share_between(start, end)
        if end.wall - start.wall < _LEAST_SECONDS or not end.waits:
            return min(share, _share_of_a_busy_thread())
        return share


def _share_between(start: _Counters, end: _Counters) -> float:
    wall, cpu = end.wall - start.wall, end.cpu - start.cpu
    waited = sum(max(total - start.waits.get(thread, 0), 0) for thread, total in end.waits.items())
    # The threads also wait for each other, which is no loss. So no more is lost than others or a quota have taken.
    taken = usable_cores() * wall - cpu
    if end.throttles == start.throttles:
        taken -= end.idle - start.idle
    lost = min(waited, taken)
    return cpu / (cpu + lost) if lost > _NEGLIGIBLE * max(wall, _LEAST_SECONDS) else 1.0


def _share_of_a_busy_thread() -> float:
    """Measures the load by spinning, for runs that were too short and systems that do not count waiting."""
    started, cpu_started = time.perf_counter(), time.thread_time()
    while (seconds := time.perf_counter() - started) < _LEAST_SECONDS:
        pass
    return min((time.thread_time() - cpu_started) / seconds, 1.0)


def _read_counters() -> _Counters:
    waits = {}
    for thread in _PROC.glob("self/task/*"):
        match _text(thread / "schedstat").split():
            case [_, nanoseconds, time_slices] if int(time_slices):
                waits[thread.name] = int(nanoseconds) / 1e9
    idle, throttles = (_idle_seconds(), _throttles()) if waits else (0, 0)
    return _Counters(time.perf_counter(), time.process_time(), waits, idle, throttles)


def _idle_seconds() -> float:
    cores = {f"cpu{core}" for core in os.sched_getaffinity(0)}
    rows = (line.split() for line in _text(_PROC / "stat").splitlines())
    return sum(int(row[4]) + int(row[5]) for row in rows if row[0] in cores) / os.sysconf("SC_CLK_TCK")


def _throttles() -> int:
    """Counts how often a quota has stopped the process. A container may show only a parent of its control group."""
    folders = set()
    for line in _text(_PROC / "self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(path.lstrip("/"))
            folders |= {_CGROUPS / controllers / each for each in (group, *group.parents)}
    return sum(int(count) for each in folders for count in re.findall(r"nr_throttled (\d+)", _text(each / "cpu.stat")))


def _text(path: Path) -> str:
    """Returns a file's text, which is empty if the system lacks the file or its thread has ended."""
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""
