"""Runs a model from its cached plan, and opens the model only for what that lacks. What it compiles joins the cache.

Until then it loads neither the compiler nor onnx, so that a process starts quickly.
"""

import os
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakSet

from netconv.base.arrays import Shape
from netconv.base.cache_folder import cache_folder
from netconv.base.errors import DeviceError
from netconv.runtime.device.devices import Device, find_device
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.device.processor import processor_flags
from netconv.runtime.execution.range_flags import NumericWarning
from netconv.runtime.execution.segments import MOST_SPECIALIZATIONS
from netconv.runtime.execution.standalone import NotCompiledError, StandalonePlan
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.plan.cache import entry_name, read_record, write_record
from netconv.runtime.plan.merging import merged
from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan.specialization import Specialization

if TYPE_CHECKING:
    from netconv.ir.graph import Model
    from netconv.runtime.engine import Engine

_MOST_UPDATES = 16  # of the cached plan by one session, since each may write all the weights


class CachedPlan(NamedTuple):
    plan: Plan
    # By segment, the batch sizes that it was compiled for. A later session goes on counting from these, so that the
    # third size gets a specialization for all batches, as it does within one session.
    batches: tuple[tuple[tuple[Shape, ...], ...], ...]


class _HazardError(Exception):
    """A kernel has met an overflow or an outlier, and the cached plan has no specializations that avoid those."""


class _StoredEngine(StandalonePlan):
    def _on_warning(self, warning: NumericWarning) -> None:
        raise _HazardError


class CachedEngine:
    """For a model without state. It is not safe for threads."""

    def __init__(self, open_model: "Callable[[], Model]", options: RuntimeOptions, model_digest: str | None) -> None:
        """`model_digest` must cover all that decides the model. Without one, the cache is left alone."""
        self._open_model, self._options = open_model, options
        self.device = find_device(options.device)
        self.device.refuse_if_forked()
        self._name = model_digest and _plan_name(model_digest, options, self.device)
        self._offered: WeakSet[Specialization] = WeakSet()
        self._updates = 0
        self._engine: _StoredEngine | Engine
        cached = read_record(self._name, CachedPlan) if self._name else None
        self._batches = cached.batches if cached else ()
        with translate_cl_errors("opening the cached plan"):
            self._engine = _StoredEngine(cached.plan, self.device, options.seed) if cached else self._compiling_engine()

    def _compiling_engine(self) -> "Engine":
        from netconv.runtime.engine import open_engine
        from netconv.runtime.sharing import compiler_for

        engine = open_engine(compiler_for(self._open_model()), self._options)
        for sizes, batches in zip(engine.on_demand.input_sizes, self._batches, strict=False):
            sizes.batches.update(batches)
        return engine

    def repeat(self, inputs: Any) -> dict[str, Any] | None:
        """Runs if the inputs are like those of the last runs, and so need no check. All outputs go to the host."""
        return self._engine.executor.repeat(inputs)

    def run(self, inputs: Mapping[str, Any], on_device: Collection[str] = ()) -> dict[str, Any]:
        """The inputs must have the model's types, and be in C order. The outputs named by `on_device` stay there."""
        engine = self._engine
        if isinstance(engine, _StoredEngine):
            engine.executor.on_device = on_device
            with suppress(NotCompiledError, _HazardError, DeviceError):
                return engine.run(inputs)
            runs, engine = engine.executor.runs, self._compiling_engine()
            engine.executor.runs = runs  # or random operators would draw the same numbers again
            self._engine = engine
        engine.executor.on_device = on_device
        outputs = engine.run(inputs)
        # Specializations that were chosen for one input's values would slow every later process.
        is_usual = not (engine.widened or engine.is_outlier_safe)
        if self._name and is_usual and self._updates < _MOST_UPDATES:
            added = self._new_specializations(engine)
            if added or not self._updates:  # the first update may add none, as a plan need not have a segment
                self._update(self._name, engine, added)
        return outputs

    def _new_specializations(self, engine: "Engine") -> set[Specialization]:
        """Those of the last run that have not been offered to the cache, and do not await their first-run check."""
        return {
            launcher.specialization
            for launcher in (engine.last_run.launchers if engine.last_run else ())
            if launcher.specialization not in self._offered and launcher not in engine.on_demand.unchecked
        }

    def _update(self, name: str, engine: "Engine", added: set[Specialization]) -> None:
        self._offered.update(added)
        self._updates += 1
        plan = engine.plan()
        segments = (
            segment._replace(specializations=tuple(each for each in segment.specializations if each in added))
            for segment in plan.segments
        )
        plan = replace(plan, segments=tuple(segments))
        if cached := read_record(name, CachedPlan):  # read again, since another process may have added to it
            plan = merged(cached.plan, plan, MOST_SPECIALIZATIONS)
            if plan is cached.plan:
                return
        write_record(name, CachedPlan(plan, tuple(tuple(sizes.batches) for sizes in engine.on_demand.input_sizes)))


def _plan_name(model_digest: str, options: RuntimeOptions, device: Device) -> str:
    tuning = []
    with suppress(OSError):
        tuning = sorted(file.read_bytes() for file in (cache_folder() / "tuning").glob("*.json"))
    return entry_name(
        model_digest,
        replace(options, device=None, seed=0, progress=iter),
        os.environ.get("NETCONV_CHECK_KERNELS"),
        os.environ.get("NETCONV_MERGE_LAUNCHES"),
        tuning if options.use_tuning else (),
        device.identity,
        device.description,
        processor_flags() if device.kind == "cpu" else "",
    )
