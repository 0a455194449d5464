"""Runs candidates on the device beside the float model: for their time, each layer's time, and their outputs."""

import statistics
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from netconv.analysis.states import named_states
from netconv.data.array_files import as_named_arrays
from netconv.data.samples import Samples
from netconv.formats.native.document import stored_arrays
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.runtime.compiler.schedule import Task
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.session import Session
from netconv.workflows.benchmark.rounds import launch_times, rounds
from netconv.workflows.benchmark.timing import milliseconds_of
from netconv.workflows.conversion.saving import Format, written_temporarily
from netconv.workflows.optimization.judging import Run

_SECONDS = 1.0  # after which no further round starts
_RUNS_IN_A_ROUND = 3  # of which the first is not counted, as it brings the weights back into the cache
_MOST_KEPT_BYTES = 256 << 20  # of the float model's outputs. Past that it runs again for each candidate.


class Bench:
    def __init__(self, reference: Model, open_session: Callable[[Model], Session], search: Samples, batch: int) -> None:
        self.reference = open_session(reference)
        self._batch = batch
        self._search = search
        self._inputs = next(search.batches(batch))[0]
        states = named_states(reference).values()
        self._outputs = [tensor.name for tensor in reference.graph.outputs if tensor.name not in states]
        self._kept: list[dict[str, Array]] = []  # for the first batches of the search
        self._kept_bytes = 0
        with inspecting(self.reference) as inspector:
            self.device = str(inspector.device)

    def runs(self, session: Session, samples: Samples) -> Iterator[Run]:
        is_search = samples is self._search
        for number, (batch, places) in enumerate(samples.batches(self._batch)):
            is_kept = is_search and number < len(self._kept)
            expected = self._kept[number] if is_kept else self._run(self.reference, batch)
            if is_search and not is_kept and self._kept_bytes < _MOST_KEPT_BYTES:
                self._kept.append(expected)
                self._kept_bytes += sum(array.nbytes for array in expected.values())
            found = expected if session is self.reference else self._run(session, batch)
            size = 0 if samples.reader.is_stream else samples.reader.fixed_size or len(places)
            yield Run(expected, found, places, size)

    def _run(self, session: Session, batch: dict[str, Array]) -> dict[str, Array]:
        outputs = session.run(batch)
        return as_named_arrays({name: outputs[name] for name in self._outputs})

    def speed(self, session: Session) -> tuple[float, float]:
        """Returns the median milliseconds of a run, and how many times as fast as the float model that is."""

        def timed(one: Session) -> float:
            return min([milliseconds_of(lambda: one.run(self._inputs)) for _ in range(_RUNS_IN_A_ROUND)][1:])

        pairs = [(timed(session), timed(self.reference)) for _ in rounds(_SECONDS)]
        ratio = 1.0 if session is self.reference else statistics.median(other / own for own, other in pairs)
        return statistics.median(own for own, _ in pairs), ratio

    def layer_times(
        self, session: Session, layers: Collection[str]
    ) -> tuple[dict[str, float], dict[str, float], float]:
        """Returns the milliseconds of these layers in the float model and in the other, and the former's total."""
        with inspecting(self.reference) as before, inspecting(session) as after:
            replays = before.replay(self._inputs), after.replay(self._inputs)
            times = [np.median(side, 0) for side in launch_times(*replays, _SECONDS)]
            tasks = [replay.tasks for replay in replays]
        old, new = (_shared_out(layers, *side) for side in zip(tasks, times, strict=True))
        return old, new, float(times[0].sum())


def _shared_out(layers: Collection[str], tasks: Sequence[Task], times: Array) -> dict[str, float]:
    """Shares each launch's time equally among the layers whose work it does."""
    shares = dict.fromkeys(layers, 0.0)
    for task, milliseconds in zip(tasks, times.tolist(), strict=True):
        for name in (names := shares.keys() & task.layer.names):
            shares[name] += milliseconds / len(names)
    return shares


def file_bytes(model: Model, kind: Format) -> int:
    with written_temporarily(model, kind) as files:
        return sum(file.stat().st_size for file in files)


def weight_bytes(model: Model, layers: Collection[str]) -> dict[str, float]:
    """Returns how much of the file each of these source layers takes."""
    sizes = dict.fromkeys(layers, 0.0)
    stored = stored_arrays(model)
    for tensor in (tensor for tensor in model.tensors() if tensor.name in stored):
        owners = {name for reader in tensor.outputs for name in model.source_names(reader)} & sizes.keys()
        values = stored[tensor.name]
        for name in owners:
            sizes[name] += values.nbytes / (2 if values.dtype.name == "int4" else 1) / len(owners)
    return sizes
