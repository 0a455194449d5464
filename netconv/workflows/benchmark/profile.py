"""Time by layer. Every layer of the source has a row."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import get_args

import numpy as np

from netconv.ir.ops.table import VIEWS
from netconv.ir.types import Array, Shape
from netconv.kernels.core.problems import Elementwise
from netconv.kernels.core.target import Target
from netconv.kernels.elementwise.elementwise import ElementwiseKernel
from netconv.runtime.compiler.schedule import ScheduledLayer
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.inspection import profiling
from netconv.runtime.inspection.inspector import Inspector
from netconv.runtime.inspection.peaks import Peaks
from netconv.runtime.inspection.replay import Replay
from netconv.workflows.benchmark.load import LoadMeter
from netconv.workflows.benchmark.timing import Timing
from netconv.workflows.conversion.summary import Fate, absorbed_layers
from netconv.workflows.training.step import Phase, phase_of

_MOST_OF_PEAK = 1.25  # a layer's FLOPs count the products with its padding too


@dataclass(frozen=True)
class LayerFlag:
    kind: str  # fallback, forced, narrow work-group or layout copy
    reason: str


@dataclass(frozen=True)
class LayerProfile:
    name: str
    status: str
    type: str
    reason: str = ""
    absorbed_by: str | None = None
    kernel: str = ""
    device_ms: float = 0.0
    host_ms: float = 0.0
    global_size: Shape | None = None  # both of the layer's slowest launch
    local_size: Shape | None = None
    rank: int | None = None  # 1 is the slowest
    share: float = 0.0
    flops: int = 0
    bytes: int = 0
    gflops: float = 0.0
    gigabytes_per_second: float = 0.0
    roof_share: float = 0.0
    flags: list[LayerFlag] = field(default_factory=list)


@dataclass(frozen=True)
class Profile:
    layers: list[LayerProfile]
    peaks: Peaks
    is_noisy: bool  # the layers' times or the peaks, and then no layer has a share of the roofline


def task_times(replay: Replay, iters: int) -> dict[int, Array]:
    """Returns, by the id of each task, the median device and host milliseconds of its launches."""
    return _medians(replay, [profiling.time_launches(replay) for _ in range(iters)])


def phase_times(replay: Replay, iters: int) -> dict[str, float]:
    """Times a training step's phases. An update that is fused with its gradient's kernel counts as backward."""
    times, phases = task_times(replay, iters), dict.fromkeys(get_args(Phase), 0.0)
    for task in replay.schedule.tasks:
        phases[phase_of(task.layer.name)] += float(times[id(task)][:, 0].sum())
    return phases


def _medians(replay: Replay, runs: Sequence[Sequence[profiling.LaunchTime]]) -> dict[int, Array]:
    pairs = [[(launch.device_ms, launch.host_ms) for launch in run] for run in runs]
    medians: Iterator[Array] = iter(np.median(pairs, axis=0))
    return {id(task): np.array([next(medians) for _ in task.launches]) for task in replay.schedule.tasks}


def profile_layers(inspector: Inspector, inputs: Mapping[str, Array], iters: int, peaks: Peaks) -> Profile:
    with translate_cl_errors("profiling the model"):
        inspector.run(inputs)
        replay = inspector.replay(inputs)
        load = LoadMeter()
        runs = [profiling.time_launches(replay) for _ in range(iters)]
        timing = Timing.of([sum(launch.device_ms for launch in run) for run in runs], load.cpu_share())
    rows = _rows(inspector, replay, _medians(replay, runs), peaks)
    # Winograd's method alone does fewer products than are counted. Any other layer above the peak disproves it.
    if any(row.gflops > _MOST_OF_PEAK * peaks.gflops and "winograd" not in row.kernel for row in rows):
        peaks = replace(peaks, noisy=True)
    is_noisy = peaks.noisy or timing.is_noisy
    return Profile([replace(row, roof_share=0.0) for row in rows] if is_noisy else rows, peaks, is_noisy)


def _rows(inspector: Inspector, replay: Replay, times: Mapping[int, Array], peaks: Peaks) -> list[LayerProfile]:
    model = inspector.model
    runs_in = {name: layer.work.name for layer in replay.schedule.layers for name in layer.work.names}
    runs_in = {name: host for host, names in model.folded.items() for name in names} | runs_in
    rows = []
    for layer in replay.schedule.layers:
        row = LayerProfile(layer.work.name, layer.work.status, layer.work.type, layer.reason, kernel=layer.kernel)
        if layer.tasks:
            row = _measured(row, layer, np.concatenate([times[id(task)] for task in layer.tasks]), peaks)
            row = replace(row, flags=_flags(layer, inspector.selector.target))
        rows.append(row)
    listed = {row.name for row in rows}
    idle = [Fate(layer.name, layer.op, "OPTIMIZED_OUT", "it did not run on this input") for layer in model.operations()]
    others = {fate.name: fate for fate in (*absorbed_layers(model), *idle) if fate.name not in listed}
    rows = ranked(rows) + [LayerProfile(fate.name, fate.status, fate.type, fate.reason) for fate in others.values()]
    rows = [row if row.rank else replace(row, absorbed_by=runs_in.get(row.name)) for row in rows]
    positions = {name: position for position, name in enumerate(model.source_layers)}
    return sorted(rows, key=lambda row: positions.get(row.name, len(positions)))


def _measured(row: LayerProfile, layer: ScheduledLayer, times: Array, peaks: Peaks) -> LayerProfile:
    slowest = layer.launches[int(times[:, 0].argmax())]
    device_ms, host_ms = times.sum(axis=0).tolist()
    flops, moved = (
        sum(getattr(problem, count) * problem.iterations for problem in layer.work.problems)
        for count in ("flops", "bytes_moved")
    )
    gflops, bandwidth = (count / device_ms / 1e6 if device_ms else 0.0 for count in (flops, moved))
    return replace(
        row,
        device_ms=device_ms,
        host_ms=host_ms,
        global_size=slowest.global_size,
        local_size=slowest.local_size,
        flops=flops,
        bytes=moved,
        gflops=gflops,
        gigabytes_per_second=bandwidth,
        roof_share=max(gflops / peaks.gflops, bandwidth / peaks.gigabytes_per_second),
    )


def ranked(rows: Sequence[LayerProfile]) -> list[LayerProfile]:
    total = sum(row.device_ms for row in rows) or 1
    slowest_first = sorted((row for row in rows if row.kernel), key=lambda row: -row.device_ms)
    ranks = {row.name: rank for rank, row in enumerate(slowest_first, 1)}
    return [replace(row, rank=ranks.get(row.name), share=row.device_ms / total) for row in rows]


def _flags(layer: ScheduledLayer, target: Target) -> list[LayerFlag]:
    flags = []
    for task in layer.tasks:
        choice = task.choice
        if choice.candidate.variant.is_fallback or choice.displaces:
            flags.append(LayerFlag("fallback" if choice.candidate.variant.is_fallback else "forced", choice.note))
        for launch in task.launches:
            if (items := math.prod(launch.local_size)) < target.simd_width:
                flags.append(
                    LayerFlag("narrow work-group", f"{items} work-items fill no SIMD unit of {target.simd_width}")
                )
            if launch.name in ElementwiseKernel.templates and not isinstance(task.problem, Elementwise):
                flags.append(
                    LayerFlag("layout copy", "an operand is copied into the layout or type that the kernel reads")
                )
    if layer.work.type in (*VIEWS, "Copy"):
        flags.append(LayerFlag("layout copy", layer.work.reason or "its input's layout allows no view"))
    elif layer.work.type == "Concat":
        flags.append(LayerFlag("layout copy", "not all of its inputs are written in place"))
    return list(dict.fromkeys(flags))
