"""Measures the most that a device can compute, and move, in a second."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache

from netconv.base.cores import usable_cores
from netconv.kernels.core.formula import Output, literal
from netconv.kernels.core.problems import Elementwise, Problem
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import View
from netconv.kernels.gemm.multiply_adds import MultiplyAdds, MultiplyAddsKernel
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.schedule import Schedule, Task
from netconv.runtime.compiler.selection import Candidate, Choice, candidates
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.inspection import profiling
from netconv.runtime.inspection.replay import Replay
from netconv.runtime.plan.failures import KernelError
from netconv.runtime.targets import target_of

_STREAMED_BYTES = 256 << 20  # each way: more than caches hold
_LONG_ENOUGH_MS = 20
_SHORT_MS = 0.5  # a launch of about this length often runs between two time slices of another process
_REPEATS = 5
_MOST_ROUNDS = 3
_STEADY_SHARE = 0.75  # of the best rate and of the cores' time, which long launches reach on an idle machine


@dataclass(frozen=True)
class Peaks:
    gflops: float  # of float32 multiply-adds
    gigabytes_per_second: float  # of a copy, counting what it reads and what it writes
    noisy: bool = False  # the launches disagreed, or shared their cores with other work


@cache
def measure_peaks(device: Device) -> Peaks:
    """Other work only slows a launch down, so the best one counts. It tries again while they disagree."""
    gflops = bandwidth = 0.0
    with translate_cl_errors("measuring its peak"):
        for _ in range(_MOST_ROUNDS):
            (brief, sustained, core_share), copies = _gflops(device), _bandwidths(device)
            gflops, bandwidth = max(gflops, *brief, *sustained), max(bandwidth, *copies)
            if core_share >= _STEADY_SHARE and _is_steady(sustained, gflops) and _is_steady(copies, bandwidth):
                return Peaks(gflops, bandwidth)
    return Peaks(gflops, bandwidth, noisy=True)


def _is_steady(rates: Sequence[float], best: float) -> bool:
    return statistics.median(rates) >= _STEADY_SHARE * best


def _gflops(device: Device) -> tuple[list[float], list[float], float]:
    """The rates of short launches, those of long ones, and the share of the cores that the long ones got."""
    target = target_of(device)
    values, rounds = View.empty((16 * max(target.cores, target.busy_items) * target.lanes,)), 2
    brief: list[float] = []
    while True:
        problem = MultiplyAdds(Output(values), rounds)
        times, core_share = _launch_times(device, values, problem, Candidate(MultiplyAddsKernel(), (), 0))
        rates = [problem.flops / milliseconds / 1e6 for milliseconds in times if milliseconds >= _SHORT_MS]
        if min(times) >= _LONG_ENOUGH_MS or rounds > 2**24:
            return brief, rates or [problem.flops / max(times) / 1e6], core_share
        brief += rates
        rounds *= 4


def _bandwidths(device: Device) -> list[float]:
    size = min(_STREAMED_BYTES, device.description.largest_buffer // 2) // 4
    source, destination = View.empty((size,)), View.empty((size,))
    problem = Elementwise(Output(destination).of(source))
    times, _ = _launch_times(device, source, problem, candidates(problem, target_of(device))[0])
    return [8 * size / milliseconds / 1e6 for milliseconds in times]


def _launch_times(device: Device, source: View, problem: Problem, candidate: Candidate) -> tuple[list[float], float]:
    """`source` is filled first, since memory that was never written may not be there to read."""
    target, filling = target_of(device), Elementwise(Output(source).of(literal(0.5)))
    replay = _replay(device, target, [(filling, candidates(filling, target)[0]), (problem, candidate)])
    started, cpu_started = time.perf_counter(), time.process_time()
    times = [profiling.time_launches(replay)[-1].device_ms for _ in range(_REPEATS)]
    return times, _core_share(device, time.process_time() - cpu_started, time.perf_counter() - started)


def _replay(device: Device, target: Target, steps: Sequence[tuple[Problem, Candidate]]) -> Replay:
    """Its first run maps the output's pages. A kernel may take smaller work-groups than the device does."""
    layer = LayerWork("peak", "", "EXECUTED")
    tasks = [Task(layer, work, Choice(kernel), kernel.launches(work, target)) for work, kernel in steps]
    try:
        return Replay.of_schedule(Schedule.of_tasks(tasks, {}, {}), device, {})
    except KernelError as error:
        limit = min(failure.largest_group or target.largest_group for failure in error.failures)
        if limit >= target.largest_group:
            raise
        return _replay(device, replace(target, largest_group=limit), steps)


def _core_share(device: Device, cpu_seconds: float, seconds: float) -> float:
    """A steady load slows all launches alike. It shows only in the processor time that this process gets."""
    if device.kind != "cpu" or seconds * 1e3 < _LONG_ENOUGH_MS:  # the processor clock may tick only every 16 ms
        return 1.0
    cores: int = min(device.handle.max_compute_units, usable_cores())
    return cpu_seconds / seconds / cores
