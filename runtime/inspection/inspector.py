"""What validation, profiles and tuning may do with a session. None of it advances the state, but `run`."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from netconv.ir.graph import Model
from netconv.ir.types import Array, Shape
from netconv.kernels.core.view import Storage
from netconv.runtime.checking.alone import run_alone
from netconv.runtime.compiler.compiler import Compiler, CompileSettings
from netconv.runtime.compiler.lowering.segment import NO_PROBE, Probe
from netconv.runtime.compiler.schedule import Schedule, Task
from netconv.runtime.compiler.selection import KernelSelector
from netconv.runtime.compiler.tuning_cache import TunedConfig
from netconv.runtime.device.opencl import translate_cl_errors
from netconv.runtime.engine import Engine, first_settings
from netconv.runtime.inspection.description import describe_plan
from netconv.runtime.inspection.probing import ProbingExecution
from netconv.runtime.inspection.replay import Replay, whole_schedule
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan_engine import PlanEngine
from netconv.runtime.session import Session, engine_and_lock


@contextmanager
def inspecting(session: Session) -> Iterator["Inspector"]:
    """Holds the session's lock, so other threads wait meanwhile, and so would `session.run` inside the block.

    Nothing that the inspector gives may be used after the block. Ctrl-C can land as a context manager enters or leaves
    its block, and would then leave the lock held, so this is only for a session that is dropped after Ctrl-C.
    """
    with inspecting_plan(session) as inspector:
        assert isinstance(inspector, Inspector)
        yield inspector


@contextmanager
def inspecting_plan(session: Session) -> Iterator["PlanInspector"]:
    """The same for a session that may be one of a compiled plan, which has neither a model nor a compiler."""
    engine, lock = engine_and_lock(session)
    with lock:
        yield Inspector(engine) if isinstance(engine, Engine) else PlanInspector(engine)


class PlanInspector:
    """What needs nothing but the plan."""

    def __init__(self, engine: Engine | PlanEngine) -> None:
        self._engine = engine
        self.device, self.options, self.pairs = engine.device, engine.options, engine.pairs
        self.precision = engine.options.precision or "fp32"
        self.output_names = engine.executor.plan.outputs  # with those of the states

    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self._engine.run(inputs)

    def plan(self) -> Plan:
        """Returns the plan, with the specializations that the session has at present."""
        return self._engine.plan()

    def describe_last_run(self) -> dict[str, Any]:
        """Describes the plan, with the specializations that the last run took."""
        launchers = self._engine.last_run.launchers if self._engine.last_run else ()
        described = describe_plan(self.plan(), {launcher.specialization: launcher.sizes for launcher in launchers})
        return {"device": str(self.device), "kernel_family": self._engine.kernel_family, **described}

    def replay(self, inputs: Mapping[str, Any]) -> Replay:
        """It has no `schedule`."""
        return Replay(self._engine.executor, self._engine.runner, self._engine.with_first_state(inputs), None, {})


class Inspector(PlanInspector):
    _engine: Engine

    def __init__(self, engine: Engine) -> None:
        super().__init__(engine)
        self.model = engine.model

    @property
    def selector(self) -> KernelSelector:
        return self._engine.settings.selector

    @property
    def uses_half(self) -> bool:
        return bool(self._engine.settings.half)

    @property
    def first_overflow(self) -> str | None:
        """The first layer whose values were too large for half precision, in any run so far."""
        return self._engine.first_overflow

    @property
    def has_merged(self) -> bool:
        """Whether the last run had merged launches, which probes and trials never have."""
        last = self._engine.last_run
        return last is not None and any(each.specialization.dispatch.merged for each in last.launchers)

    def stop_merging(self) -> None:
        """For a session that runs too seldom to repay a program of its own, which takes seconds to build."""
        self._engine.stop_merging()

    def start_training_states(self) -> None:
        """Gives the states of a training step their initial values, as its first run would."""
        self._engine.start_training_states()

    def last_schedule(self) -> Schedule | None:
        last = self._engine.last_run
        if last is None:
            return None
        return whole_schedule(last, self._engine.on_demand.schedules.__getitem__, self._layer_types())

    def replay(self, inputs: Mapping[str, Any]) -> Replay:
        engine = self._engine
        inputs = engine.with_first_state(inputs)
        return Replay(
            engine.executor, engine.runner, inputs, engine.on_demand.schedules.__getitem__, self._layer_types()
        )

    def run_alone(self, task: Task, data: Mapping[Storage, Array]) -> Array:
        """Runs one of this model's tasks, with the weights that are already packed. Returns its output's storage."""
        compiler = self._engine.compiler
        with compiler.lock:
            return run_alone(task, data, self.device, partial(compiler.constants.pack, target=self.selector.target))

    def _layer_types(self) -> dict[str, str]:
        return {operation.name: operation.op for operation in self.model.operations()}

    def probe(self, inputs: Mapping[str, Array], probe: Probe) -> dict[str, Array]:
        """Returns each watched tensor as it first was."""
        found: dict[str, Array] = {}
        for _, copies in self.probe_iterations(inputs, probe):
            found |= {name: array for name, array in copies.items() if name not in found}
        return found

    def probe_iterations(self, inputs: Mapping[str, Array], probe: Probe) -> list[tuple[Shape, Mapping[str, Array]]]:
        """Returns what each step gave, with the iterations of the loops around it. The draws are the last run's.

        A state is taken as a plain input, since a probe may overwrite any tensor.
        """
        if not probe.watched:
            return []
        options = self.options if self.model.training_states else replace(self.options, state={})
        with translate_cl_errors("running the model"):
            engine = self._sibling(replace(self._engine.settings, probe=probe), options)
            unprobed = engine.new_segment_runner(replace(engine.settings, probe=NO_PROBE))
            execution = ProbingExecution(engine.executor, engine.runner, unprobed, probe)
            execution.run(engine.executor.plan.main, engine.executor.scope_of(engine.with_first_state(inputs)))
        return execution.found

    def with_selector(self, selector: KernelSelector) -> "Inspector":
        """Returns an inspector of a further engine, which chooses other kernels."""
        return Inspector(self._sibling(replace(self._engine.settings, selector=selector), self.options))

    def with_tuned(self, tuned: Mapping[str, TunedConfig]) -> "Inspector":
        return self.with_selector(replace(self.selector, tuned=tuned))

    def in_float32(self) -> "Inspector":
        options = replace(self.options, precision="fp32", keep_fp32=())
        return Inspector(self._sibling(CompileSettings(self.selector), options))

    def for_model(self, model: Model, *, shares_weights: bool) -> "Inspector":
        """Returns an untuned inspector of another conversion. The two may share weights that have equal names."""
        compiler = Compiler(model, self._engine.compiler.constants if shares_weights else None)
        selector = KernelSelector(self.selector.target, failures=self.selector.failures)
        options = replace(self.options, merge_launches=False)  # as in `_sibling`
        return Inspector(Engine(compiler, self.device, first_settings(model, selector, options), options))

    def _sibling(self, settings: CompileSettings, options: RuntimeOptions) -> Engine:
        """Makes an engine of the same model that goes on from this one's last run.

        It merges no launches, since each trial would then build all the programs again.
        """
        engine = self._engine
        other = Engine(engine.compiler, self.device, replace(settings, merges_launches=False), options)
        other.executor.state, other.executor.runs = engine.executor.state, engine.executor.runs
        other.is_outlier_safe = engine.is_outlier_safe
        return other
