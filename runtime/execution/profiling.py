"""Runs a plan on a queue that records when each command ran."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from netconv.model.types import Array
from netconv.runtime.execution.course import Runnable
from netconv.runtime.execution.plan import Plan, finishing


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
        with finishing(plan.profiling_queue):
            started = time.perf_counter()
            timed = [(*launch, time.perf_counter()) for launch in plan.enqueue_launches(plan.profiling_queue)]
        for number, event, enqueued in timed:
            device_ms[first + number] += (event.profile.end - event.profile.start) / 1e6
            host_ms[first + number] += (enqueued - started) * 1e3
            started = enqueued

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
    queue, spans = plan.profiling_queue, []
    with finishing(queue) as events:
        started = time.perf_counter()
        plan.enqueue_upload(queue, inputs, events)
        if not events:
            spans.append(Span("upload", "upload", started, started := time.perf_counter()))
        labels = [("upload", "upload", "")] * len(events)
        for number, event in plan.enqueue_launches(queue):
            events.append(event)
            labels.append(("kernel", plan.tasks[number].layer.name, plan.tasks[number].choice.candidate.name))
        plan.enqueue_outputs(queue, events)
        labels += [("download", "download", "")] * (len(events) - len(labels))
        queue.flush()
        meanwhile()
    zero = started - min((event.profile.queued for event in events), default=0) / 1e9
    for event, (track, name, kernel) in zip(events, labels, strict=True):
        spans.append(Span(track, name, zero + event.profile.start / 1e9, zero + event.profile.end / 1e9, kernel))
    if spans and spans[-1].track != "download":
        spans.append(Span("download", "download", spans[-1].end, spans[-1].end))
    return spans
