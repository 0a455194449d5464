"""When a device ran its commands, on the host's clock.

OpenCL says that profiling times are nanoseconds. Apple's driver gives ticks of about 41.67 ns, and some give 0.
"""

import time
from functools import cache

from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl

_PAUSE = 0.02  # seconds between the two launches that calibrate
_SLACK = 1.05


def stamps(event: cl.Event) -> tuple[int, int, int]:
    """In the driver's ticks: when it was enqueued, started and ended."""
    return event.profile.queued, event.profile.start, event.profile.end


def profiling_queue(device: Device) -> cl.CommandQueue:
    return cl.CommandQueue(device.context, properties=cl.command_queue_properties.PROFILING_ENABLE)


@cache
def seconds_per_tick(device: Device) -> float | None:
    """None if the driver's clock stands still. Each launch ends somewhere between two readings of the host's."""
    queue, kernel, result = profiling_queue(device), device.probe(), device.allocate(4)
    kernel.set_arg(0, result)

    def launch(pause: float) -> tuple[float, int, float]:
        time.sleep(pause)
        before, event = time.perf_counter(), cl.enqueue_nd_range_kernel(queue, kernel, (1,), (1,))
        queue.finish()
        return before, stamps(event)[-1], time.perf_counter()

    _, first, second = map(launch, (0, 0, _PAUSE))
    if (ticks := second[1] - first[1]) <= 0:
        return None
    least, most = (second[0] - first[2]) / ticks, (second[2] - first[0]) / ticks
    return 1e-9 if least / _SLACK <= 1e-9 <= most * _SLACK else (least + most) / 2


class Stopwatch:
    """For commands of one profiling queue. Without a device's clock, it waits for each, which adds a launch's delay."""

    def __init__(self, device: Device) -> None:
        self._tick = seconds_per_tick(device)
        self._events: list[cl.Event] = []
        self._ends = [time.perf_counter()]

    def note(self, event: cl.Event) -> None:
        self._events.append(event)
        if self._tick is None:
            event.wait()
            self._ends.append(time.perf_counter())

    def spans(self) -> list[tuple[float, float]]:
        """The start and end of each, in the seconds of `time.perf_counter`. The queue must have finished."""
        if (tick := self._tick) is None:
            return list(zip(self._ends, self._ends[1:], strict=False))
        times, zero = list(map(stamps, self._events)), self._ends[0]
        first = min((queued or start for queued, start, _ in times), default=0)
        return [(zero + (start - first) * tick, zero + (end - first) * tick) for _, start, end in times]
