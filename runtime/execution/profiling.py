"""Runs a plan on a queue that records when each command ran."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from netconv.ir.types import Array
from netconv.runtime.device.clock import Stopwatch
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.course import Runnable
from netconv.runtime.execution.plan import Plan, enqueue_and_wait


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


def time_launches(whole: Runnable) -> list[LaunchTime]:
    """Runs again on the last inputs, and times each launch of the schedule, over all turns of its loop."""
    device_ms, host_ms = [0.0] * len(whole.tasks), [0.0] * len(whole.tasks)

    def time_plan(plan: Plan, first: int) -> None:
        stopwatch, numbers = Stopwatch(plan.device), []

        def enqueue(_: list[cl.Event]) -> None:
            started = time.perf_counter()
            for number, event in plan.enqueue_launches(plan.profiling_queue):
                host_ms[first + number] += (time.perf_counter() - started) * 1e3
                numbers.append(first + number)
                stopwatch.note(event)
                started = time.perf_counter()

        enqueue_and_wait(plan.profiling_queue, enqueue)
        for number, (start, end) in zip(numbers, stopwatch.spans(), strict=True):
            device_ms[number] += (end - start) * 1e3

    whole.for_each_plan(time_plan)
    return list(map(LaunchTime, device_ms, host_ms))


def timeline(whole: Runnable, inputs: Mapping[str, Array], meanwhile: Callable[[], object]) -> list[Span]:
    """Runs, and tells when each copy and launch did. Where the device borrows the arrays, that stands for a copy."""
    spans: list[Span] = []
    waiting = [meanwhile]
    whole.for_each_plan(lambda plan, _: spans.extend(_spans(plan, inputs, waiting.pop() if waiting else list)))
    for left in waiting:
        left()
    return spans


def _spans(plan: Plan, inputs: Mapping[str, Array], meanwhile: Callable[[], object]) -> list[Span]:
    queue, spans, labels = plan.profiling_queue, [], list[tuple[str, str, str]]()
    stopwatch = Stopwatch(plan.device)

    def note(events: list[cl.Event], track: str, name: str, kernel: str = "") -> None:
        for event in events[len(labels) :]:
            stopwatch.note(event)
            labels.append((track, name, kernel))

    def enqueue(events: list[cl.Event]) -> None:
        nonlocal stopwatch
        started = time.perf_counter()
        plan.enqueue_upload(queue, inputs, events)
        if not events:
            spans.append(Span("upload", "upload", started, time.perf_counter()))
            stopwatch = Stopwatch(plan.device)
        note(events, "upload", "upload")
        for number, event in plan.enqueue_launches(queue):
            events.append(event)
            note(events, "kernel", plan.tasks[number].layer.name, plan.tasks[number].choice.candidate.name)
        plan.enqueue_outputs(queue, events)
        note(events, "download", "download")
        queue.flush()
        meanwhile()

    enqueue_and_wait(queue, enqueue)
    for (start, end), (track, name, kernel) in zip(stopwatch.spans(), labels, strict=True):
        spans.append(Span(track, name, start, end, kernel))
    if spans and spans[-1].track != "download":
        spans.append(Span("download", "download", spans[-1].end, spans[-1].end))
    return spans
