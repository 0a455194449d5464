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
from netconv.workflows.conversion.workflow import open_runnable
from netconv.workflows.training.opening import StepReader, open_step, step_inputs
from netconv.workflows.training.step import phase_of

log = logging.getLogger(__name__)

_PHASE_ITERS = 5


@dataclass(frozen=True)
class Method:
    warmup: int
    iters: int
    feed: Feed = "host"
    engines: Sequence[str] = ()
    per_layer: bool = False
    trace: Path | None = None


@dataclass(frozen=True)
class Case:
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


def benchmark(case: Case, method: Method, open_session: Callable[[Model], Session]) -> dict[str, Any]:
    folder = folder_of(case.request)
    model = open_step(case.model, case.training, case.request) if case.training else case.runnable()
    if method.feed == "files" and not folder:
        raise NetconvError("--feed files needs a folder of .npy files or images, as --input FOLDER.")
    reader = (StepReader if model.states else FolderReader)(model, folder, case.request) if folder else None
    if reader:
        model, inputs = model if model.states else reader.model, next(reader.batches(endless=True))
    else:
        model, inputs = (
            (model, step_inputs(model, case.request)) if model.states else gather_inputs(model, case.request)
        )
    peers = find_peers(model, method.engines, case.onnx, case.torch)
    batch = next((len(array) for array in inputs.values() if array.ndim), 1)

    def figures(timing: Timing) -> dict[str, float]:
        return asdict(timing) | {"items_per_second": batch * 1e3 / timing.median_ms, "noisy": timing.is_noisy}

    session = open_session(model)
    with device_faults("timing the model"):
        ours, stages = time_feed(session, inputs, method.feed, reader, method.warmup, method.iters)
    report = conditions(case, session)
    with locked_engine(session) as engine:
        plan = engine.plan_for(inputs)
        report |= {
            "batch": batch,
            "feed": method.feed,
            "warmup": method.warmup,
            "iters": method.iters,
            "tuned": any(task.choice.is_tuned for task in plan.schedule.tasks),
            **figures(ours),
            "stages_ms": stages,
            "bottleneck": max(stages, key=stages.__getitem__),
            "activation_bytes": plan.activation_bytes,
        }
        doubtful = ["netconv's times"] if ours.is_noisy else []
        if model.states:
            report["phases_ms"] = phase_times(plan, min(method.iters, _PHASE_ITERS))
        if method.per_layer:
            profile = profile_layers(engine, inputs, method.iters, measure_peaks(plan.device))
            report |= {"roofs": asdict(profile.roofs), "layers": [asdict(row) for row in profile.layers]}
            for row in report["layers"] if model.states else ():
                row["phase"] = phase_of(row["name"])
            if profile.is_noisy:
                what = "the measured roofs" if profile.roofs.noisy else "the layers' times"
                doubtful.append(f"{what} (so no share of the roof is given)")
        if method.trace:
            batches = reader.batches(endless=True) if reader and method.feed == "files" else itertools.repeat(inputs)
            write_trace(method.trace, engine, batches, reads_files=method.feed == "files")
    report["peers"] = []
    for peer in peers:
        theirs = time_peer(peer, inputs, method.warmup, method.iters)
        report["peers"].append({"engine": peer.engine, **figures(theirs), "speedup": theirs.median_ms / ours.median_ms})
        if theirs.is_noisy:
            doubtful.append(f"{peer.engine}'s times")
    if doubtful:
        log.warning(
            f"For {case.name} at batch {batch}, {' and '.join(doubtful)} are too noisy to trust. "
            "Measure again when the machine is idle, or with a larger --warmup and --iters."
        )
    return report | {"noisy": bool(doubtful)}


def conditions(case: Case, session: Session) -> dict[str, Any]:
    with locked_engine(session) as engine:
        precision = {"precision": engine.options.precision, "widened": session.widened}
        return {"model": case.name, "device": str(engine.device), **precision}
