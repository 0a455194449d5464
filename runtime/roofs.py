"""Measures the most that a device can compute, and move, in a second."""

from dataclasses import dataclass
from functools import cache

from netconv.kernels.formula import Output, literal
from netconv.kernels.multiply_adds import MultiplyAdds, MultiplyAddsKernel
from netconv.kernels.problems import Elementwise, Problem
from netconv.kernels.view import View
from netconv.runtime.devices import Device
from netconv.runtime.layer_work import LayerWork
from netconv.runtime.opencl import device_faults
from netconv.runtime.plan import Plan
from netconv.runtime.schedule import Schedule, Task
from netconv.runtime.selection import Candidate, Choice, candidates

_STREAMED_BYTES = 256 << 20  # each way: more than caches hold
_LONG_ENOUGH_MS = 20
_REPEATS = 5


@dataclass(frozen=True)
class Roofs:
    gflops: float  # of float32 multiply-adds
    gigabytes_per_second: float  # of a copy, counting what it reads and what it writes


@cache
def measure_roofs(device: Device) -> Roofs:
    with device_faults("measuring its peak"):
        return Roofs(_gflops(device), _bandwidth(device))


def _gflops(device: Device) -> float:
    target = device.target()
    values, rounds = View.empty((16 * max(target.cores, target.busy_items) * target.lanes,)), 2
    while True:
        problem = MultiplyAdds(Output(values), rounds)
        milliseconds = _quickest_ms(device, values, problem, Candidate(MultiplyAddsKernel(), (), 0))
        if milliseconds >= _LONG_ENOUGH_MS or rounds > 2**24:
            return problem.flops / milliseconds / 1e6
        rounds *= 4


def _bandwidth(device: Device) -> float:
    size = min(_STREAMED_BYTES, device.description.largest_buffer // 2) // 4
    source, destination = View.empty((size,)), View.empty((size,))
    problem = Elementwise(Output(destination).of(source))
    return 8 * size / _quickest_ms(device, source, problem, candidates(problem, device.target())[0]) / 1e6


def _quickest_ms(device: Device, source: View, problem: Problem, candidate: Candidate) -> float:
    """`source` is filled first, since memory that was never written may not be there to read."""
    target, layer = device.target(), LayerWork("peak", "", "EXECUTED")
    filling = Elementwise(Output(source).of(literal(0.5)))
    steps = (filling, candidates(filling, target)[0]), (problem, candidate)
    tasks = [Task(layer, each, Choice(kernel), kernel.launches(each, target)) for each, kernel in steps]
    plan = Plan(Schedule({}, {}, [], tasks), device, {}, iter)
    return min(plan.profile()[-1].device_ms for _ in range(_REPEATS))
