"""The public way to run a model."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from onnx import ModelProto

from netconv.analysis.selectors import LayerIndex
from netconv.analysis.signature import checked_inputs
from netconv.analysis.states import state_pairs
from netconv.base.calls import checked_call
from netconv.ir.graph import Model
from netconv.ir.node import Tensor
from netconv.ir.types import Array, Dimensions, DType, labelled
from netconv.kernels.core.target import Family
from netconv.runtime.compiler.selection import Selector
from netconv.runtime.compiler.support import check_support
from netconv.runtime.compiler.tuning_cache import read_tuned
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.opencl import device_faults
from netconv.runtime.engine import Engine
from netconv.runtime.options import Precision, Progress, RuntimeOptions

Choice = TypeVar("Choice")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Port:
    """An input or an output. A size that varies is its name, or None. A sequence has neither type nor shape."""

    name: str
    dtype: DType | None
    shape: Dimensions | None

    @classmethod
    def of(cls, tensor: Tensor) -> "Port":
        return cls(tensor.name, tensor.dtype, None if tensor.shape is None else labelled(tensor.shape))


class Session:
    """Runs one model on one OpenCL device, at any input shapes that the model allows.

    A path or a ModelProto is converted with the default passes.
    `device` is a number from `netconv devices`, "cpu", "gpu" or part of a name. `kernels` and
    `local_sizes` override the runtime's choices, by layer selector. `precision="fp16"` stores weights
    and activations as half, except in the layers that `keep_fp32` selects. `state` maps inputs to the
    outputs that give their next values, which then stay on the device. `seed` decides what random operators
    draw. `progress` wraps the list of programs to build, as `tqdm` would.
    Calls from several threads take turns.
    """

    @checked_call(model=Any, keep_fp32=str | Sequence[str])  # `_opened` checks the model
    def __init__(
        self,
        model: Model | str | os.PathLike[str] | ModelProto,
        *,
        device: int | str | None = None,
        kernel_family: Family | None = None,
        kernels: Mapping[str, str] | None = None,
        local_sizes: Mapping[str, Sequence[int]] | None = None,
        precision: Precision = "fp32",
        keep_fp32: Sequence[str] = (),
        state: Mapping[str, str] | Literal["auto"] | None = None,
        use_tuning: bool = True,
        seed: int = 0,
        progress: Progress = iter,
    ) -> None:
        check_support(model := self._opened(model))
        options = RuntimeOptions(
            device=device,
            kernel_family=kernel_family,
            kernels=kernels or {},
            local_sizes={selector: tuple(size) for selector, size in (local_sizes or {}).items()},
            precision=precision,
            keep_fp32=[keep_fp32] if isinstance(keep_fp32, str) else keep_fp32,
            state=state_pairs(model, state),
            use_tuning=use_tuning,
            seed=seed,
            progress=progress,
        )
        options = _with_layer_names(model, options)
        found = find_device(device)
        found.refuse_if_forked()
        tuned = read_tuned(found.identity) if use_tuning else {}
        selector = Selector(found.target(kernel_family), options.kernels, options.local_sizes, tuned)
        self._device = found
        self._engine = Engine(model, found, selector, options)
        self._lock = threading.Lock()
        states = {*self._engine.pairs.values()}
        self._ports = (
            [Port.of(tensor) for tensor in model.graph.inputs if tensor.name not in model.states],
            [Port.of(tensor) for tensor in model.graph.outputs if tensor.name not in states],
        )

    @staticmethod
    def _opened(model: Any) -> Model:
        """The public session reads files too, which the runtime knows nothing of."""
        assert isinstance(model, Model)
        return model

    @property
    def inputs(self) -> list[Port]:
        """With those of the state, which a run may leave out."""
        return list(self._ports[0])

    @property
    def outputs(self) -> list[Port]:
        """Those that `run` returns."""
        return list(self._ports[1])

    @property
    def widened(self) -> list[str]:
        """The layers that have left half precision for float32, since their values did not fit it in some run."""
        return list(self._engine.planner.widened)

    @checked_call()
    def run(self, inputs: Any) -> dict[str, Array]:
        """Outputs by name, without those of the state. A state that is given is set, and any other carries over.

        The inputs are arrays or PyTorch tensors by name. A model with a single input also takes that alone.
        """
        return _run(self, inputs)

    @checked_call()
    def state(self) -> dict[str, Array]:
        """A copy of the state, by input name. It is empty until a run has succeeded."""
        with device_faults("reading the state"):
            return call_with_engine(self, lambda engine: {name: engine.state.read(name) for name in engine.state.held})

    @checked_call()
    def reset(self) -> None:
        """Forgets the state, so that the next run starts from zeros and empty caches, and with the first draws."""
        call_with_engine(self, Engine.reset)


def _run(
    session: Session, inputs: Mapping[str, Array], meanwhile: Callable[[], object] | None = None
) -> dict[str, Array]:
    take_back: Callable[[], None] | None = None

    def run(engine: Engine) -> dict[str, Array]:
        nonlocal take_back
        checked = checked_inputs(engine.model, inputs, optional=engine.pairs)
        take_back = engine.checkpoint()
        try:
            return engine.run(checked, meanwhile)
        finally:
            engine.let_arrays_go()

    try:
        with device_faults("running the model"):
            return call_with_engine(session, run)
    except BaseException:  # Ctrl-C may come after the state has advanced, and the caller then gets no outputs
        if take_back:
            with _lock_of(session):
                take_back()
        raise


def call_with_engine(session: Session, action: Callable[[Engine], Result]) -> Result:
    """Calls `action` under the session's lock. Other threads wait meanwhile, and so would `session.run` inside it.

    Neither the engine nor a plan of it may be kept beyond the call: a plan's buffers hold the run in progress.
    """
    with _lock_of(session):
        return action(session._engine)


@contextmanager
def locked_engine(session: Session) -> Iterator[Engine]:
    """`call_with_engine` as a block, only for a session that is dropped after Ctrl-C.

    An interrupt can land as a context manager enters or leaves its block, and would then leave the lock held.
    """
    with _lock_of(session):
        yield session._engine


def _lock_of(session: Session) -> threading.Lock:
    session._device.refuse_if_forked()  # first, as a child may have inherited the lock while it was held
    return session._lock


def run_stream(session: Session, batches: Iterator[Mapping[str, Array]]) -> Iterator[dict[str, Array]]:
    """The outputs of each batch. The next batch is fetched while the device computes.

    That takes no second thread, whose waking costs more than it saves when the device is the CPU.
    """
    waiting = list(itertools.islice(batches, 1))
    while waiting:
        yield _run(session, waiting.pop(), lambda: waiting.extend(itertools.islice(batches, 1)))


def _with_layer_names(model: Model, options: RuntimeOptions) -> RuntimeOptions:
    return replace(
        options,
        keep_fp32=tuple(_by_layer(model, dict.fromkeys(options.keep_fp32), "--keep-fp32")),
        kernels=_by_layer(model, options.kernels, "--kernel"),
        local_sizes=_by_layer(model, options.local_sizes, "--local-size"),
    )


def _by_layer(model: Model, choices: Mapping[str, Choice], option: str) -> dict[str, Choice]:
    index = LayerIndex(model.source_layers.values() if choices else ())
    return {name: choice for selector, choice in choices.items() for name in index.select(selector, option)}
