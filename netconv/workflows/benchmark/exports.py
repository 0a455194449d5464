"""A profile as CSV, and runs as a Chrome trace."""

import csv
import io
import itertools
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from netconv.formats.writing.replacing import write_text
from netconv.ir.types import Array
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.inspection.inspector import PlanInspector
from netconv.runtime.inspection.profiling import Span, timeline

# The first six are those of OpenVINO's detailed counters report.
_COLUMNS = {
    "layerName": "name",
    "execStatus": "status",
    "layerType": "type",
    "execType": "kernel",
    "realTime (ms)": "device_ms",
    "cpuTime (ms)": "host_ms",
    "absorbedBy": "absorbed_by",
    "globalSize": "global_size",
    "localSize": "local_size",
    "share": "share",
    "GFLOP/s": "gflops",
    "GB/s": "gigabytes_per_second",
    "roofShare": "roof_share",
    "flags": "flags",
    "reason": "reason",
}
_TRACKS = ("read", "upload", "kernel", "download")
_TRACED_RUNS = 3


def write_csv(path: Path, layers: Sequence[Mapping[str, Any]]) -> None:
    text = io.StringIO()
    csv.writer(text).writerows([_COLUMNS, *([_cell(layer[key]) for key in _COLUMNS.values()] for layer in layers)])
    write_text(path, text.getvalue())


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6f}"
    if isinstance(value, tuple):
        return "x".join(map(str, value))
    if isinstance(value, list):
        return "; ".join(flag["kind"] for flag in value)
    text = value or ""
    return f"'{text}" if text.lstrip()[:1] in tuple("=+-@") else text  # or a spreadsheet would run it as a formula


def write_trace(
    path: Path, inspector: PlanInspector, batches: Iterator[Mapping[str, Array]], reads_files: bool
) -> None:
    """Traces a few runs. As in a real stream, the next batch is read while the device computes."""
    spans: list[Span] = []
    waiting: list[Mapping[str, Array]] = []

    def read() -> None:
        started = time.perf_counter()
        waiting.extend(itertools.islice(batches, 1))
        if reads_files:
            spans.append(Span("read", "read", started, time.perf_counter()))

    read()
    with translate_cl_errors("tracing the model"):
        for _ in range(_TRACED_RUNS):
            inputs = waiting.pop()
            spans.extend(timeline(inspector.replay(inputs), inputs, read))
    origin = min((span.start for span in spans), default=0)
    events: list[dict[str, Any]] = [
        {"ph": "M", "name": "thread_name", "pid": 1, "tid": number, "args": {"name": track}}
        for number, track in enumerate(_TRACKS)
    ]
    events += (
        {"ph": "X", "name": span.name, "cat": span.track, "pid": 1, "tid": _TRACKS.index(span.track)}
        | {"ts": (span.start - origin) * 1e6, "dur": (span.end - span.start) * 1e6, "args": {"kernel": span.kernel}}
        for span in spans
    )
    write_text(path, json.dumps({"traceEvents": events, "displayTimeUnit": "ms"}))
