"""Times another engine, in a process of its own: an idle engine's threads spin, and would slow the next."""

import contextlib
import importlib.util
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import onnx

from netconv.base.errors import NetconvError, suggestion
from netconv.base.training_options import TrainingOptions
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.onnx_edits import relax
from netconv.peers.onnx_runtime import onnxruntime_runner
from netconv.peers.openvino import openvino_runner
from netconv.peers.pytorch import TorchModel, torch_reference
from netconv.peers.runner import Runner
from netconv.peers.torch_training import Autograd
from netconv.runtime.device.helpers import child_calling
from netconv.workflows.benchmark.timing import Run, Timing, time_calls
from netconv.workflows.conversion.original import recorded_source, source_for
from netconv.workflows.conversion.workflow import recorded_options
from netconv.workflows.training.optimizers import rate_of

ENGINES = ("onnxruntime", "openvino", "torch")

Result = TypeVar("Result")


@dataclass(frozen=True)
class Peer:
    engine: str
    model: Path | TorchModel
    outputs: Sequence[str]
    training: TrainingOptions | None = None


def find_peers(model: Model, engines: Sequence[str], source: Path | None, torch: TorchModel | None) -> list[Peer]:
    """Finds each engine's model, so that a wrong request fails before any time is spent on measuring."""
    peers = []
    outputs = [tensor.name for tensor in model.graph.outputs]
    for engine in dict.fromkeys(engines):
        if engine not in ENGINES:
            hint = suggestion(engine, ENGINES) or f" The engines are {', '.join(ENGINES)}."
            raise NetconvError(f"--vs: there is no engine {engine!r}.{hint}")
        if importlib.util.find_spec(engine) is None:
            raise NetconvError(f"--vs {engine} needs that package: pip install {engine}.")
        if model.training_states and engine != "torch":
            raise NetconvError(f"--vs {engine} does not train. Use --vs torch.")
        if engine != "torch":
            source = source or recorded_source(model)
            peers.append(Peer(engine, source, outputs))
        elif torch:
            training = recorded_options(model) if model.training_states else None
            peers.append(Peer(engine, torch.called_as(model), outputs, training))
        else:
            raise NetconvError(
                "--vs torch needs the PyTorch model: add --torch M.pt2 or --torch package.module:factory."
            )
    return peers


def time_peer(peer: Peer, inputs: Mapping[str, Array], warmup: int, iters: int) -> Timing:
    if peer.training:
        return _in_own_process(peer, partial(_time_steps, peer, inputs, warmup, iters))
    return with_peer(peer, inputs, partial(_repeat, inputs, warmup, iters), sizes_vary=False)


def _time_steps(peer: Peer, inputs: Mapping[str, Array], warmup: int, iters: int) -> Timing:
    """Times PyTorch's training step, in the faster of its two layouts for images."""
    assert isinstance(peer.model, TorchModel)
    assert peer.training is not None
    autograd = Autograd(peer.model, peer.training)
    rate = rate_of(peer.training)

    def time_layout(*, channels_last: bool) -> Timing:
        return time_calls(partial(autograd.stepper(rate, channels_last=channels_last), inputs), warmup, iters)

    timings = [time_layout(channels_last=False)]
    if any(array.ndim == 4 for array in inputs.values()):
        with contextlib.suppress(NetconvError):  # a module that calls `view` may fail with channels last
            timings.append(time_layout(channels_last=True))
    return min(timings, key=lambda timing: timing.median_ms)


def _repeat(inputs: Mapping[str, Array], warmup: int, iters: int, run: Run) -> Timing:
    return time_calls(lambda: run(inputs), warmup, iters)


def with_peer(peer: Peer, example: Mapping[str, Array], use: Callable[[Run], Result], *, sizes_vary: bool) -> Result:
    return _in_own_process(peer, partial(_use_here, peer, example, use, sizes_vary))


def _in_own_process(peer: Peer, work: Callable[[], Result]) -> Result:
    """Calls `work` in a child process, except for a live module, whose class may exist only in this one.

    It does not use multiprocessing, whose children would run the user's script again.
    """
    if isinstance(peer.model, TorchModel) and peer.model.live is not None:
        return work()
    with tempfile.TemporaryFile() as task:  # it has no name, so nothing is left of it however this process ends
        _store(task.fileno(), work)
        if status := subprocess.run(**child_calling(do_task), stdin=task).returncode:
            raise NetconvError(f"--vs {peer.engine} has ended with the status {status}. Leave that engine out.")
        outcome: Result = _load(task.fileno())
    if isinstance(outcome, Exception):
        raise outcome
    return outcome


def do_task() -> None:
    """Runs in the child, whose standard input is a file that holds the work. It writes the outcome to that file."""
    try:
        outcome = _load(sys.stdin.fileno())()
    except Exception as error:
        outcome = error
    except KeyboardInterrupt:  # the parent gets it too
        return
    _store(sys.stdin.fileno(), outcome)


def _store(descriptor: int, value: object) -> None:
    with open(descriptor, "wb", closefd=False) as file:
        file.seek(0)
        pickle.dump(value, file)


def _load(descriptor: int) -> Any:
    with open(descriptor, "rb", closefd=False) as file:
        file.seek(0)
        return pickle.load(file)


def _use_here(peer: Peer, example: Mapping[str, Array], use: Callable[[Run], Result], sizes_vary: bool) -> Result:
    run = _runner(peer, example, sizes_vary)
    return use(lambda inputs: dict(zip(peer.outputs, run(inputs), strict=False)))


def _runner(peer: Peer, inputs: Mapping[str, Array], sizes_vary: bool) -> Runner:
    if isinstance(peer.model, TorchModel):
        return torch_reference(peer.model).run
    proto = source_for(peer.model, peer.outputs, inputs, may_invent_weights=True)
    folder = peer.model.resolve().parent
    relax(proto)
    if peer.engine == "onnxruntime":
        return onnxruntime_runner(proto, folder, optimize=True)
    onnx.load_external_data_for_model(proto, str(folder))
    return openvino_runner(proto, {} if sizes_vary else {name: array.shape for name, array in inputs.items()})
