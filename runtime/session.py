"""The public way to run a model."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeVar

from onnx import ModelProto

from netconv.analysis.selectors import LayerIndex
from netconv.analysis.signature import checked_inputs
from netconv.analysis.states import state_pairs
from netconv.base.calls import checked_call
from netconv.base.progress import Progress
from netconv.ir.graph import Model
from netconv.ir.node import Tensor
from netconv.ir.records import TrainingState
from netconv.ir.types import Array, Dimensions, DType, labelled
from netconv.kernels.core.target import Family
from netconv.runtime.compiler.compiler import Compiler
from netconv.runtime.compiler.selection import KernelSelector
from netconv.runtime.compiler.tuning_cache import read_tuned
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.engine import Engine, first_settings
from netconv.runtime.execution.launcher import Prefetch
from netconv.runtime.options import Precision, RuntimeOptions
from netconv.runtime.sharing import compiler_for
from netconv.runtime.targets import target_of

Choice = TypeVar("Choice")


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

    A path or a ModelProto is converted with the default passes. The model itself is not changed.

    - `device` is a number from `netconv devices`, "cpu", "gpu" or part of a name.
    - `kernel_family` runs that family's kernels, whatever the device is.
    - `kernels` and `local_sizes` override the runtime's choices, by layer selector.
    - `precision="fp16"` stores weights and activations as half, except in the layers that `keep_fp32` selects.
    - `state` maps inputs to the outputs that give their next values, which then stay on the device.
    - `use_tuning=False` ignores the kernels that `netconv tune` has stored.
    - `seed` decides what random operators draw.
    - `progress` wraps the list of programs to build, as `tqdm` would.

    One session runs one call at a time. Sessions of one model share its weights and plans, and can run in different
    threads.
    """

    @checked_call(model=Any, keep_fp32=str | Sequence[str])  # `_compiler_for` checks the model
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
        compiler = self._compiler_for(model)
        model = compiler.model
        options = RuntimeOptions.from_keywords(
            device=device,
            kernel_family=kernel_family,
            kernels=kernels,
            local_sizes=local_sizes,
            precision=precision,
            keep_fp32=keep_fp32,
            state=state_pairs(model, state),
            use_tuning=use_tuning,
            seed=seed,
            progress=progress,
        )
        options = _with_layer_names(model, options)
        found = find_device(device)
        found.refuse_if_forked()
        tuned = read_tuned(found.identity) if use_tuning else {}
        selector = KernelSelector(target_of(found, kernel_family), options.kernels, options.local_sizes, tuned)
        self._device = found
        self._engine = Engine(compiler, found, first_settings(model, selector, options), options)
        self._widened = self._engine.widened
        self._training_states = model.training_states
        self._lock = threading.Lock()
        states = {*self._engine.pairs.values()}
        self._ports = (
            [Port.of(tensor) for tensor in model.graph.inputs if tensor.name not in model.training_states],
            [Port.of(tensor) for tensor in model.graph.outputs if tensor.name not in states],
        )

    @staticmethod
    def _compiler_for(model: Any) -> Compiler:
        """The public session overrides this to read files too, which the runtime knows nothing of."""
        return compiler_for(model)

    @property
    def inputs(self) -> list[Port]:
        """The model's inputs, with those of the state, which a run may leave out."""
        return list(self._ports[0])

    @property
    def outputs(self) -> list[Port]:
        """The outputs that `run` returns."""
        return list(self._ports[1])

    @property
    def widened(self) -> list[str]:
        """The layers that have left half precision for float32, since their values did not fit it in some run."""
        return list(self._widened)

    @checked_call()
    def run(self, inputs: Any) -> dict[str, Array]:
        """Runs the model, and returns its outputs by name, without those of the state.

        The inputs are arrays or PyTorch tensors, in a dict by name or in a tuple in order. A model with a single input
        also takes that alone. A state that is among them is set, and any other carries over from the last run.
        """
        return _run(self, inputs)

    @checked_call()
    def state(self) -> dict[str, Array]:
        """Returns a copy of the state, by input name. It is empty until a run has succeeded."""
        return read_state(self)

    @checked_call()
    def reset(self) -> None:
        """Forgets the state, and restarts the random numbers. The next run starts from zeros and empty caches."""
        engine, lock = engine_and_lock(self)
        with lock:
            engine.reset()


def engine_and_lock(session: Session) -> tuple[Engine, threading.Lock]:
    """The engine may be used only inside `with lock`. That is a built-in, so Ctrl-C cannot leave it held."""
    session._device.refuse_if_forked()  # first, as a child may have inherited the lock while it was held
    return session._engine, session._lock


def _run(session: Session, inputs: Mapping[str, Array], prefetch: Prefetch = None) -> dict[str, Array]:
    engine, lock = engine_and_lock(session)
    with lock:
        executor = engine.executor
        before = executor.state, executor.runs
        try:
            return engine.run(checked_inputs(engine.model, inputs, optional=engine.pairs), prefetch)
        except BaseException:  # Ctrl-C may come after the state has advanced, and the caller then gets no outputs
            executor.state, executor.runs = before
            raise


def read_state(session: Session, names: Iterable[str] | None = None) -> dict[str, Array]:
    """Returns copies of the named states, or of all."""
    engine, lock = engine_and_lock(session)
    with translate_cl_errors("reading the state"), lock:
        executor = engine.executor
        return {name: executor.read_state(name) for name in (executor.state if names is None else names)}


def training_states(session: Session) -> Mapping[str, TrainingState]:
    """The states that a training step has in every session."""
    return session._training_states


def write_state(session: Session, name: str, array: Array) -> None:
    engine, lock = engine_and_lock(session)
    with translate_cl_errors("writing the state"), lock:
        engine.executor.write_state(name, array)


def run_stream(session: Session, batches: Iterator[Mapping[str, Array]]) -> Iterator[dict[str, Array]]:
    """Yields the outputs of each batch. The next batch is fetched while the device computes.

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
