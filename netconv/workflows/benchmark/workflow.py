"""One benchmark: netconv, then each peer in turn."""

import itertools
import logging
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from netconv.base.errors import NetconvError
from netconv.data.folders import FolderReader, folder_of
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.graph import Model
from netconv.peers.pytorch import TorchModel
from netconv.runtime.device.opencl import device_faults
from netconv.runtime.execution.peaks import measure_peaks
from netconv.runtime.session import Session, locked_engine
from netconv.workflows.benchmark.exports import write_trace
from netconv.workflows.benchmark.feeds import Feed, time_feed
from netconv.workflows.benchmark.peers import find_peers, time_peer
from netconv.workflows.benchmark.profile import phase_times, profile_layers
from netconv.workflows.benchmark.timing import Timing
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.training_steps import StepReader, open_step, step_inputs
from netconv.workflows.conversion.workflow import open_runnable
from netconv.workflows.training.step import phase_of

log = logging.getLogger(__name__)

_PHASE_ITERS = 5


@dataclass(frozen=True)
class BenchOptions:
    warmup: int
    iters: int
    feed: Feed = "host"
    engines: Sequence[str] = ()
    per_layer: bool = False
    trace: Path | None = None


@dataclass(frozen=True)
class Workload:
    model: Path | Model
    request: InputRequest
    onnx: Path | None = None
    torch: TorchModel | None = None
    training: ConvertOptions | None = None

    @property
    def name(self) -> str:
        return str(self.model if isinstance(self.model, Path) else next(iter(self.model.read_from), Path("model")).name)

    def runnable(self) -> Model:
        return open_runnable(self.model, may_invent_weights=True) if isinstance(self.model, Path) else self.model


def benchmark(workload: Workload, options: BenchOptions, open_session: Callable[[Model], Session]) -> dict[str, Any]:
    folder = folder_of(workload.request)
    model = open_step(workload.model, workload.training, workload.request) if workload.training else workload.runnable()
    if options.feed == "files" and not folder:
        raise NetconvError("--feed files needs a folder of .npy files or images, as --input FOLDER.")
    reader = (StepReader if model.states else FolderReader)(model, folder, workload.request) if folder else None
    if reader:
        model, inputs = model if model.states else reader.model, next(reader.batches(endless=True))
    else:
        model, inputs = (
            (model, step_inputs(model, workload.request)) if model.states else gather_inputs(model, workload.request)
        )
    peers = find_peers(model, options.engines, workload.onnx, workload.torch)
    batch = next((len(array) for array in inputs.values() if array.ndim), 1)

    def figures(timing: Timing) -> dict[str, float]:
        return asdict(timing) | {"items_per_second": batch * 1e3 / timing.median_ms, "noisy": timing.is_noisy}

    session = open_session(model)
    with device_faults("timing the model"):
        ours, stages = time_feed(session, inputs, options.feed, reader, options.warmup, options.iters)
    report = conditions(workload, session)
    with locked_engine(session) as engine:
        plan = engine.plan_for(inputs)
        report |= {
            "batch": batch,
            "feed": options.feed,
            "warmup": options.warmup,
            "iters": options.iters,
            "tuned": any(task.choice.is_tuned for task in plan.schedule.tasks),
            **figures(ours),
            "stages_ms": stages,
            "bottleneck": max(stages, key=stages.__getitem__),
            "activation_bytes": plan.activation_bytes,
        }
        doubtful = ["netconv's times"] if ours.is_noisy else []
        if model.states:
            report["phases_ms"] = phase_times(plan, min(options.iters, _PHASE_ITERS))
        if options.per_layer:
            profile = profile_layers(engine, inputs, options.iters, measure_peaks(plan.device))
            report |= {"roofs": asdict(profile.roofs), "layers": [asdict(row) for row in profile.layers]}
            for row in report["layers"] if model.states else ():
                row["phase"] = phase_of(row["name"])
            if profile.is_noisy:
                what = "the measured roofs" if profile.roofs.noisy else "the layers' times"
                doubtful.append(f"{what} (so no share of the roof is given)")
        if options.trace:
            batches = reader.batches(endless=True) if reader and options.feed == "files" else itertools.repeat(inputs)
            write_trace(options.trace, engine, batches, reads_files=options.feed == "files")
    report["peers"] = []
    for peer in peers:
        theirs = time_peer(peer, inputs, options.warmup, options.iters)
        report["peers"].append({"engine": peer.engine, **figures(theirs), "speedup": theirs.median_ms / ours.median_ms})
        if theirs.is_noisy:
            doubtful.append(f"{peer.engine}'s times")
    if doubtful:
        log.warning(
            f"For {workload.name} at batch {batch}, {' and '.join(doubtful)} are too noisy to trust. "
            "Measure again when the machine is idle, or with a larger --warmup and --iters."
        )
    return report | {"noisy": bool(doubtful)}


def conditions(workload: Workload, session: Session) -> dict[str, Any]:
    with locked_engine(session) as engine:
        precision = {"precision": engine.options.precision, "widened": session.widened}
        return {"model": workload.name, "device": str(engine.device), **precision}
