"""Times one model at one size: first in netconv, and then in each peer."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from netconv.base.errors import NetconvError
from netconv.data.folders import FolderReader, folder_of
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.pytorch import TorchModel
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.inspection.inspector import Inspector, PlanInspector, inspecting_plan
from netconv.runtime.inspection.peaks import measure_peaks
from netconv.runtime.inspection.replay import Replay
from netconv.runtime.session import Session
from netconv.workflows.benchmark.exports import write_trace
from netconv.workflows.benchmark.feeds import Feed, time_feed
from netconv.workflows.benchmark.peers import find_peers, time_peer
from netconv.workflows.benchmark.plan_profile import layer_rows, time_plan
from netconv.workflows.benchmark.profile import phase_times, profile_layers
from netconv.workflows.benchmark.timing import Timing, warn_of_noise
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.training_steps import StepReader, open_step, step_inputs
from netconv.workflows.conversion.workflow import open_runnable
from netconv.workflows.training.step import phase_of

_PHASE_ITERS = 5


@dataclass(frozen=True)
class BenchOptions:
    """How to measure."""

    warmup: int
    iters: int
    feed: Feed = "host"
    engines: Sequence[str] = ()
    per_layer: bool = False
    trace: Path | None = None


@dataclass(frozen=True)
class Workload:
    """What to measure: a model with its inputs, and the same model for the peers."""

    model: Path | Model
    request: InputRequest
    onnx: Path | None = None
    torch: TorchModel | None = None
    training: ConvertOptions | None = None
    plan: Path | None = None  # that runs in the place of the model

    @property
    def name(self) -> str:
        if self.plan or isinstance(self.model, Path):
            return str(self.plan or self.model)
        return self.model.read_from[0].name if self.model.read_from else "model"

    def runnable(self) -> Model:
        return open_runnable(self.model, may_invent_weights=True) if isinstance(self.model, Path) else self.model


def benchmark(workload: Workload, options: BenchOptions, open_session: Callable[[Model], Session]) -> dict[str, Any]:
    """Returns what `bench --json` prints."""
    model, inputs, reader = _model_and_inputs(workload, options.feed)
    peers = find_peers(model, options.engines, workload.onnx, workload.torch)
    batch = next((len(array) for array in inputs.values() if array.ndim), 1)

    def figures(timing: Timing) -> dict[str, float]:
        return timing.figures() | {"items_per_second": batch * 1e3 / timing.median_ms, "noisy": timing.is_noisy}

    session = open_session(model)
    with translate_cl_errors("timing the model"):
        ours, stages = time_feed(session, inputs, options.feed, reader, options.warmup, options.iters)
    report = conditions(workload, session)
    with inspecting_plan(session) as inspector:
        replay = inspector.replay(inputs)
        report |= {
            "batch": batch,
            "feed": options.feed,
            "warmup": options.warmup,
            "iters": options.iters,
            "tuned": _is_tuned(inspector, replay),
            **figures(ours),
            "stages_ms": stages,
            "bottleneck": max(stages, key=stages.__getitem__),
            "activation_bytes": replay.activation_bytes,
        }
        noisy = ["netconv's times"] if ours.is_noisy else []
        if model.training_states:
            report["phases_ms"] = phase_times(replay, min(options.iters, _PHASE_ITERS))
        if options.per_layer and not isinstance(inspector, Inspector):
            rows = layer_rows(time_plan(inspector, inputs, options.iters))
            report |= {"roofs": None, "layers": [asdict(row) for row in rows]}
        elif options.per_layer and isinstance(inspector, Inspector):
            profile = profile_layers(inspector, inputs, options.iters, measure_peaks(replay.device))
            report |= {"roofs": asdict(profile.peaks), "layers": [asdict(row) for row in profile.layers]}
            if model.training_states:
                for row in report["layers"]:
                    row["phase"] = phase_of(row["name"])
            if profile.is_noisy:
                what = "the measured peaks" if profile.peaks.noisy else "the layers' times"
                noisy.append(f"{what} (so no share of the peak is given)")
        if options.trace:
            batches = reader.batches(endless=True) if reader and options.feed == "files" else itertools.repeat(inputs)
            write_trace(options.trace, inspector, batches, reads_files=options.feed == "files")
    report["peers"] = []
    timings = [ours]
    for peer in peers:
        theirs = time_peer(peer, inputs, options.warmup, options.iters)
        report["peers"].append({"engine": peer.engine, **figures(theirs), "speedup": theirs.median_ms / ours.median_ms})
        timings.append(theirs)
        if theirs.is_noisy:
            noisy.append(f"{peer.engine}'s times")
    warn_of_noise(f"{workload.name} at batch {batch}", noisy, timings)
    return report | {"noisy": bool(noisy)}


def _is_tuned(inspector: PlanInspector, replay: Replay) -> bool:
    if isinstance(inspector, Inspector):
        return any(task.choice.is_tuned for task in replay.schedule.tasks)
    return any(task.reason == "tuned" for launcher in replay.launchers for task in launcher.specialization.tasks)


def _model_and_inputs(workload: Workload, feed: Feed) -> tuple[Model, dict[str, Array], FolderReader | None]:
    """Opens the model or its training step, and reads one batch. With a folder, it also returns the reader."""
    request = workload.request
    folder = folder_of(request)
    model = open_step(workload.model, workload.training, request) if workload.training else workload.runnable()
    if folder and model.training_states:
        step_reader = StepReader(model, folder, request)
        return model, next(step_reader.batches(endless=True)), step_reader
    if folder:
        reader = FolderReader(model, folder, request)
        return reader.model, next(reader.batches(endless=True)), reader
    if feed == "files":
        raise NetconvError("--feed files needs a folder of .npy files or images, as --input FOLDER.")
    if model.training_states:
        return model, step_inputs(model, request), None
    return *gather_inputs(model, request), None


def conditions(workload: Workload, session: Session) -> dict[str, Any]:
    """Returns the fields that every kind of benchmark reports."""
    with inspecting_plan(session) as inspector:
        precision = {"precision": inspector.precision, "widened": session.widened}
        return {"model": workload.name, "device": str(inspector.device), **precision}
