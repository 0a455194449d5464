"""The three ways of feeding a model, and where the time of each goes."""

import statistics
from collections.abc import Callable, Mapping
from typing import Literal

from netconv.data.folders import FolderReader
from netconv.ir.types import Array
from netconv.runtime.inspection.inspector import inspecting_plan
from netconv.runtime.session import Session, run_stream
from netconv.workflows.benchmark.timing import Timing, milliseconds_of, time_calls

Feed = Literal["resident", "host", "files"]

_PART_ITERS = 9


def time_feed(
    session: Session, inputs: Mapping[str, Array], feed: Feed, reader: FolderReader | None, warmup: int, iters: int
) -> tuple[Timing, dict[str, float]]:
    """Returns the time of a batch, and the median milliseconds of each part when it runs alone."""
    session.run(inputs)  # some drivers finish compiling at the first launch, which no timing should include
    parts = {"read": 0.0, "upload": 0.0, "compute": 0.0, "download": 0.0}
    if feed == "resident":
        with inspecting_plan(session) as inspector:
            replay = inspector.replay(inputs)
            timing = time_calls(replay.compute, warmup, iters)
        return timing, parts | {"compute": timing.median_ms}
    if feed == "files":
        assert reader is not None
        stream = run_stream(session, reader.batches(endless=True))
        timing = time_calls(lambda: next(stream), warmup, iters)
        batches = reader.batches(endless=True)
        parts["read"] = _median_ms(lambda: next(batches), iters)
    else:
        timing = time_calls(lambda: session.run(inputs), warmup, iters)
    with inspecting_plan(session) as inspector:
        replay = inspector.replay(inputs)
        calls = ("upload", lambda: replay.upload(inputs)), ("compute", replay.compute), ("download", replay.download)
        for part, call in calls:
            parts[part] = _median_ms(call, min(iters, _PART_ITERS))
    return timing, parts


def _median_ms(call: Callable[[], object], iters: int) -> float:
    return statistics.median(milliseconds_of(call) for _ in range(iters))
