"""The public way to run a model."""

import itertools
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from netconv.base.arrays import Array
from netconv.base.calls import checked_call
from netconv.base.progress import Progress
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.execution.batch_axes import Axes, batch_axes, checked_indices, with_extent
from netconv.runtime.execution.launcher import Prefetch
from netconv.runtime.options import Precision, RuntimeOptions
from netconv.runtime.plan_engine import PlanEngine
from netconv.runtime.ports import Port

# A session of a plan loads neither onnx nor the compiler.
if TYPE_CHECKING:
    from onnx import ModelProto

    from netconv.ir.graph import Model
    from netconv.ir.records import TrainingState
    from netconv.runtime.engine import Engine


class Session:
    """Runs one model on one OpenCL device, at any input shapes that the model allows.

    A path or a ModelProto is converted with the default passes. The model itself is not changed. The path
    may also be that of a plan from `compile`, which has fixed all options but `device`, `seed` and `progress`.

    - `device` is a number from `netconv devices`, "cpu", "gpu" or part of a name.
    - `kernel_family` runs that family's kernels, whatever the device is.
    - `kernels` and `local_sizes` override the runtime's choices, by layer selector.
    - `precision="fp16"` stores weights and activations as half, except in the layers that `keep_fp32` selects. The
      default is "fp32", or "fp16" for a float16 model.
    - `state` maps inputs to the outputs that give their next values, which then stay on the device.
    - `use_tuning=False` ignores the kernels that `netconv tune` has stored.
    - `check_kernels=False` trusts a GPU's driver. Otherwise each new program is first compared with the plain kernels.
    - `merge_launches=False` makes a CPU start each kernel by itself. Otherwise small layers share a launch.
    - `seed` decides what random operators draw.
    - `progress` wraps the list of programs to build, as `tqdm` would.

    One session runs one call at a time. Sessions of one model share its weights and plans, and can run in different
    threads.
    """

    @checked_call(model=Any, keep_fp32=str | Sequence[str])  # `_open_engine` checks the model
    def __init__(
        self,
        model: "Model | str | os.PathLike[str] | ModelProto",
        *,
        device: int | str | None = None,
        kernel_family: Literal["cpu", "gpu"] | None = None,
        kernels: Mapping[str, str] | None = None,
        local_sizes: Mapping[str, Sequence[int]] | None = None,
        precision: Precision | None = None,
        keep_fp32: Sequence[str] = (),
        state: Mapping[str, str] | Literal["auto"] | None = None,
        use_tuning: bool = True,
        check_kernels: bool = True,
        merge_launches: bool = True,
        seed: int = 0,
        progress: Progress = iter,
    ) -> None:
        options = RuntimeOptions.from_keywords(
            device=device,
            kernel_family=kernel_family,
            kernels=kernels,
            local_sizes=local_sizes,
            precision=precision,
            keep_fp32=keep_fp32,
            state=state,
            use_tuning=use_tuning,
            check_kernels=check_kernels,
            merge_launches=merge_launches,
            seed=seed,
            progress=progress,
        )
        self._engine = self._open_engine(model, options)
        self._device = self._engine.device
        self._widened = self._engine.widened
        self._training_states = self._engine.training_states
        self._lock = threading.Lock()
        self._ports = self._engine.ports()

    @staticmethod
    def _open_engine(model: Any, options: RuntimeOptions) -> "Engine | PlanEngine":
        """The public session overrides this to read files too, which the runtime knows nothing of."""
        if isinstance(model, PlanEngine):  # which a workflow has opened in a way of its own
            return model
        from netconv.runtime.engine import open_engine
        from netconv.runtime.sharing import compiler_for

        return open_engine(compiler_for(model), options)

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
    def reorder_state(self, indices: Any, *, axis: Axes = None) -> None:
        """Makes row `indices[i]` of each state its row `i`, on the device. Rows may be repeated and left out.

        `axis` is the axis that holds the batch, for all states or by their names, with None for a state that has none.
        The default is the axis that the model names batch, batch_size, N or B. A call that fails changes nothing.
        """
        engine, lock = engine_and_lock(self)
        rows = checked_indices(indices)
        with lock:
            executor = engine.executor
            state = executor.state
            axes = batch_axes(executor.plan.states, state, rows, axis)
            if isinstance(engine, PlanEngine):
                shapes = {name: with_extent(state[name].shape, own, len(rows)) for name, own in axes.items()}
                engine.compiled.signature.sizes_in(shapes)  # refuses a batch outside the plan's range
            with translate_cl_errors("reordering the state"):
                reordered = executor.reorderer.reordered(state, axes, rows)
            executor.state = reordered

    @checked_call()
    def reset(self) -> None:
        """Forgets the state, and restarts the random numbers. The next run starts from zeros and empty caches."""
        engine, lock = engine_and_lock(self)
        with lock:
            engine.reset()


def engine_and_lock(session: Session) -> "tuple[Engine | PlanEngine, threading.Lock]":
    """The engine may be used only inside `with lock`. That is a built-in, so Ctrl-C cannot leave it held."""
    session._device.refuse_if_forked()  # first, as a child may have inherited the lock while it was held
    return session._engine, session._lock


def _run(session: Session, inputs: Mapping[str, Array], prefetch: Prefetch = None) -> dict[str, Array]:
    engine, lock = engine_and_lock(session)
    with lock:
        executor = engine.executor
        before = executor.state, executor.runs
        try:
            if prefetch:
                return engine.run(engine.checked(inputs), prefetch)
            if (outputs := executor.repeat(inputs)) is None:
                arrays = engine.checked(inputs)
                if (outputs := executor.repeat(arrays)) is None:  # tensors or a tuple, which are arrays by name now
                    return engine.run(arrays)
            return outputs
        except BaseException:  # Ctrl-C may come after the state has advanced, and the caller then gets no outputs
            executor.state, executor.runs = before
            raise


def read_state(session: Session, names: Iterable[str] | None = None) -> dict[str, Array]:
    """Returns copies of the named states, or of all."""
    engine, lock = engine_and_lock(session)
    with translate_cl_errors("reading the state"), lock:
        executor = engine.executor
        return {name: executor.read_state(name) for name in (executor.state if names is None else names)}


def training_states(session: Session) -> "Mapping[str, TrainingState]":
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
