"""Time by layer for a compiled plan, as measured here or by `netconv-run --bench`. A plan counts no FLOPs."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, NonNegativeFloat

from netconv.base.errors import NetconvError
from netconv.formats.files import blaming, read_json
from netconv.ir.types import Array
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.inspection.inspector import PlanInspector
from netconv.runtime.inspection.profiling import time_launches
from netconv.workflows.benchmark.profile import LayerProfile, ranked

_FORMAT = "netconv times"


class LayerTime(BaseModel, allow_inf_nan=False):
    """One of a specialization's layers, or one of its launches. Entries with one name add up."""

    name: str
    type: str
    status: str
    reason: str
    sources: list[str]
    kernel: str
    device_ms: NonNegativeFloat


class Times(BaseModel):
    """What the report needs of the file that `netconv-run --bench` writes."""

    version: Literal[1] = 1
    plan: str
    device: str
    shapes: dict[str, list[int]]
    layers: list[LayerTime]


def is_times_file(path: Path) -> bool:
    with blaming(path):
        content = read_json(path) if path.suffix.lower() == ".json" else None
    return isinstance(content, dict) and content.get("format") == _FORMAT


def read_times(path: Path) -> Times:
    if not is_times_file(path):
        raise NetconvError(f"{path} is not a file of times. `netconv-run --bench` writes one.")
    with blaming(path):
        return Times.model_validate(read_json(path))


def time_plan(inspector: PlanInspector, inputs: Mapping[str, Array], iters: int) -> list[LayerTime]:
    with translate_cl_errors("profiling the plan"):
        inspector.run(inputs)
        replay = inspector.replay(inputs)
        runs = [[launch.device_ms for launch in time_launches(replay)] for _ in range(iters)]
    medians = iter(np.median(runs, axis=0).tolist())
    times = []
    for specialization in (launcher.specialization for launcher in replay.launchers):
        layers = [LayerTime(**layer._asdict(), kernel="", device_ms=0) for layer in specialization.layers]
        tasks = (specialization.tasks[launch.task] for launch in specialization.launches)
        times += layers
        times += (layers[t.layer].model_copy(update={"kernel": t.kernel, "device_ms": next(medians)}) for t in tasks)
    return times


def layer_rows(times: Iterable[LayerTime]) -> list[LayerProfile]:
    """Returns a row for each layer, and one for each source layer that runs in another."""
    by_name: dict[str, list[LayerTime]] = {}
    for entry in times:
        by_name.setdefault(entry.name, []).append(entry)
    rows: dict[str, LayerProfile] = {}
    for name, entries in by_name.items():
        first = next((entry for entry in entries if entry.kernel), entries[0])
        kernel = " + ".join(dict.fromkeys(entry.kernel for entry in entries if entry.kernel))
        total = sum(entry.device_ms for entry in entries)
        host = rows[name].absorbed_by if name in rows and not kernel else None
        rows[name] = LayerProfile(name, first.status, first.type, first.reason, host, kernel, total)
        for source in first.sources:
            rows.setdefault(source, LayerProfile(source, "FOLDED", "", absorbed_by=name))
    return ranked(list(rows.values()))
