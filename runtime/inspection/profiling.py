"""Runs a plan on a queue that records when each command ran."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from netconv.ir.types import Array
from netconv.runtime.device.clock import Stopwatch, seconds_per_tick
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.launcher import Prefetch, enqueue_and_wait
from netconv.runtime.execution.segments import SegmentRun
from netconv.runtime.inspection.replay import Replay


@dataclass(frozen=True)
class LaunchTime:
    device_ms: float
    host_ms: float


@dataclass(frozen=True)
class Span:
    track: str
    name: str
    start: float  # seconds, on the clock of `time.perf_counter`
    end: float
    kernel: str = ""


def time_launches(replay: Replay) -> list[LaunchTime]:
    """Runs again on the last inputs, and times each launch of the schedule, over all iterations of its loop."""
    count = sum(len(launcher.specialization.launches) for launcher in replay.launchers)
    device_ms, host_ms = [0.0] * count, [0.0] * count

    def time_segment(run: SegmentRun, first: int) -> None:
        launcher = run.launcher
        launcher.copy(run.writes, ())
        stopwatch = Stopwatch(launcher.device)
        numbers = []

        def enqueue() -> None:
            started = time.perf_counter()
            for number, event in launcher.enqueue_launches(launcher.profiling_queue):
                host_ms[first + number] += (time.perf_counter() - started) * 1e3
                numbers.append(first + number)
                stopwatch.note(event)
                started = time.perf_counter()

        enqueue_and_wait(queue := launcher.profiling_queue, lambda _: _before_any_runs(enqueue, queue, launcher.device))
        for number, (start, end) in zip(numbers, stopwatch.spans(), strict=True):
            device_ms[number] += (end - start) * 1e3

    replay.for_each_segment(time_segment)
    return list(map(LaunchTime, device_ms, host_ms))


def _before_any_runs(enqueue: Callable[[], None], queue: cl.CommandQueue, device: Device) -> None:
    """Holds a CPU's queue back meanwhile, since enqueuing would take a core from the first layers."""
    if not device.description.is_cpu or seconds_per_tick(device) is None:
        return enqueue()
    gate = cl.UserEvent(device.context)
    try:
        cl.enqueue_marker(queue, wait_for=[gate])
        return enqueue()
    finally:
        gate.set_status(cl.command_execution_status.COMPLETE)


def timeline(replay: Replay, inputs: Mapping[str, Array], prefetch: Callable[[], object]) -> list[Span]:
    """Runs, and tells when each copy and launch ran. With zero-copy, binding the arrays stands for the upload."""
    spans: list[Span] = []
    waiting = [prefetch]
    binding_since = time.perf_counter()

    def trace_segment(run: SegmentRun, _: int) -> None:
        nonlocal binding_since
        if not run.writes:
            spans.append(Span("upload", "upload", binding_since, time.perf_counter()))
        spans.extend(_spans(run, waiting.pop() if waiting else None))
        if spans[-1].track != "download":
            spans.append(Span("download", "download", spans[-1].end, spans[-1].end))
        binding_since = time.perf_counter()

    replay.set_inputs(inputs)
    replay.for_each_segment(trace_segment)
    for left in waiting:
        left()
    return spans


def _spans(run: SegmentRun, prefetch: Prefetch) -> list[Span]:
    launcher, specialization = run.launcher, run.launcher.specialization
    queue, stopwatch = launcher.profiling_queue, Stopwatch(launcher.device)
    labels: list[tuple[str, str, str]] = []

    def note(events: list[cl.Event], track: str, name: str, kernel: str = "") -> None:
        for event in events[len(labels) :]:
            stopwatch.note(event)
            labels.append((track, name, kernel))

    def enqueue(events: list[cl.Event]) -> None:
        launcher.enqueue_writes(queue, run.writes, events)
        note(events, "upload", "upload")
        for number, event in launcher.enqueue_launches(queue):
            events.append(event)
            note(
                events,
                "kernel",
                specialization.layer_of(number).name,
                specialization.tasks[specialization.launches[number].task].kernel,
            )
        launcher.enqueue_reads(queue, run.reads, events)
        note(events, "download", "download")
        queue.flush()
        if prefetch:
            prefetch()

    enqueue_and_wait(queue, enqueue)
    times = zip(stopwatch.spans(), labels, strict=True)
    return [Span(track, name, start, end, kernel) for (start, end), (track, name, kernel) in times]
