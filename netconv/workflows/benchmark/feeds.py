"""The three ways of feeding a model, and where the time of each goes."""

from collections.abc import Mapping
from typing import Literal

from netconv.data.folders import FolderReader
from netconv.ir.types import Array
from netconv.runtime.session import Session, locked_engine, run_stream
from netconv.workflows.benchmark.timing import Timing, time_calls

Feed = Literal["resident", "host", "files"]

_STAGE_ITERS = 9


def time_feed(
    session: Session, inputs: Mapping[str, Array], feed: Feed, reader: FolderReader | None, warmup: int, iters: int
) -> tuple[Timing, dict[str, float]]:
    """The time of a batch, and the median milliseconds of each stage when it runs alone."""
    session.run(inputs)  # some drivers finish compiling at the first launch, which no timing should include
    stages = {"read": 0.0, "upload": 0.0, "compute": 0.0, "download": 0.0}
    if feed == "resident":
        with locked_engine(session) as engine:
            (plan := engine.plan_for(inputs)).upload(inputs)
            timing = time_calls(plan.compute, warmup, iters)
        return timing, stages | {"compute": timing.median_ms}
    if feed == "files":
        assert reader is not None
        stream = run_stream(session, reader.batches(endless=True))
        timing = time_calls(lambda: next(stream), warmup, iters)
        batches = reader.batches(endless=True)
        stages["read"] = time_calls(lambda: next(batches), 0, iters).median_ms
    else:
        timing = time_calls(lambda: session.run(inputs), warmup, iters)
    with locked_engine(session) as engine:
        plan = engine.plan_for(inputs)
        calls = ("upload", lambda: plan.upload(inputs)), ("compute", plan.compute), ("download", plan.download)
        for stage, call in calls:
            stages[stage] = time_calls(call, 0, min(iters, _STAGE_ITERS)).median_ms
    return timing, stages
