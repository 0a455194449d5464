"""The public way to run a model."""

import itertools
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import TypeVar, get_args

from netconv.kernels.core.target import Family
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.selectors import LayerIndex
from netconv.model.signature import checked_inputs
from netconv.model.types import Array
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.opencl import device_faults
from netconv.runtime.engine import Engine
from netconv.runtime.execution.building import Progress
from netconv.runtime.execution.plan import Plan
from netconv.runtime.planning.precision import Precision
from netconv.runtime.planning.selection import Selector
from netconv.runtime.planning.tuning_cache import read_winners
from netconv.runtime.support import check_support

Choice = TypeVar("Choice")


class Session:
    """Runs one model on one OpenCL device, at any input shapes that the model allows.

    `device` is a number from `netconv devices`, "cpu", "gpu" or part of a name. `kernels` and
    `local_sizes` override the runtime's choices, by layer selector. `precision="fp16"` stores weights
    and activations as half, except in the layers that `keep_fp32` selects. `progress` wraps the list of
    programs to build, as `tqdm` would. Calls from several threads take turns.
    """

    def __init__(
        self,
        model: Model,
        *,
        device: int | str | None = None,
        kernel_family: Family | None = None,
        kernels: Mapping[str, str] | None = None,
        local_sizes: Mapping[str, Sequence[int]] | None = None,
        precision: Precision = "fp32",
        keep_fp32: Sequence[str] = (),
        progress: Progress = iter,
    ) -> None:
        check_support(model)
        if kernel_family not in (None, "cpu", "gpu"):
            raise NetconvError(f"--kernel-family is cpu or gpu, not {kernel_family!r}.")
        if precision not in get_args(Precision):
            raise NetconvError(f"--precision is fp32 or fp16, not {precision!r}.")
        if keep_fp32 and precision == "fp32":
            raise NetconvError("--keep-fp32 goes with --precision fp16.")
        kept = _by_layer(model, dict.fromkeys([keep_fp32] if isinstance(keep_fp32, str) else keep_fp32), "--keep-fp32")
        sizes = {selector: tuple(size) for selector, size in (local_sizes or {}).items()}
        if not all(1 <= len(size) <= 3 and min(size) >= 1 for size in sizes.values()):
            raise NetconvError("--local-size takes one to three positive numbers, such as conv1=8,8,1.")
        forced = _by_layer(model, kernels or {}, "--kernel"), _by_layer(model, sizes, "--local-size")
        found = find_device(device)
        found.refuse_if_forked()
        selector = Selector(found.target(kernel_family), *forced, tuned=read_winners(found.identity))
        self._model = model
        self._engine = Engine(model, found, selector, progress, precision, kept)
        self._lock = threading.Lock()

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Outputs by name. The first call with new input shapes prepares a plan for them."""
        arrays = checked_inputs(self._model, inputs)
        self._engine.device.refuse_if_forked()
        with device_faults("running the model"), self._lock:
            return self._engine.run(arrays)


def plan_of(session: Session, inputs: Mapping[str, Array]) -> Plan:
    """The plan behind `session.run(inputs)`, for netconv's own profiling."""
    with device_faults("preparing the model"), session._lock:
        return session._engine.plan_for(checked_inputs(session._model, inputs))


def run_stream(session: Session, batches: Iterator[Mapping[str, Array]]) -> Iterator[dict[str, Array]]:
    """The outputs of each batch. The next batch is fetched while the device computes.

    That takes no second thread, whose waking costs more than it saves when the device is the CPU.
    """
    waiting = list(itertools.islice(batches, 1))
    while waiting:
        arrays = checked_inputs(session._model, waiting.pop())
        with device_faults("running the model"), session._lock:
            outputs = session._engine.run(arrays, lambda: waiting.extend(itertools.islice(batches, 1)))
        yield outputs


def engine_of(session: Session) -> Engine:
    return session._engine


def _by_layer(model: Model, choices: Mapping[str, Choice], option: str) -> dict[str, Choice]:
    index = LayerIndex(model.source_layers.values() if choices else ())
    return {name: choice for selector, choice in choices.items() for name in index.select(selector, option)}
