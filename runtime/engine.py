"""Runs a model at any input shapes. It keeps the recent plans, the state, and the count of runs."""

import gc
import hashlib
import logging
import shlex
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from netconv.analysis.binding import RANDOM_KEY
from netconv.analysis.partition.partitioning import partition
from netconv.analysis.partition.program import Segment
from netconv.analysis.signature import input_types
from netconv.analysis.states import check_state, starting_shapes, unchanged_marks
from netconv.base.errors import DeviceError, NetconvError, OutOfMemoryError
from netconv.ir.graph import Model
from netconv.ir.types import Array, Shape, TensorType, static_shape
from netconv.runtime.compiler.faults import KernelError
from netconv.runtime.compiler.input_sizes import InputFacts
from netconv.runtime.compiler.lowering.segment import NO_PROBE, Probe
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.selection import Selector
from netconv.runtime.compiler.tuning_cache import TunedConfig
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import device_faults
from netconv.runtime.execution.course import Course, Runnable, Staged
from netconv.runtime.execution.plan import MOST_PLANS, Plan
from netconv.runtime.execution.range_flags import NO_FINDINGS, Findings
from netconv.runtime.execution.stage_plans import StagePlans
from netconv.runtime.execution.state import DeviceState, Held
from netconv.runtime.execution.values import Mover, Value, Weights
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.planner import Planner

log = logging.getLogger(__name__)

# The first batch sizes get plans of their own, which can run the batch in slices.
MOST_FIXED_BATCHES = 2

Meanwhile = Callable[[], object] | None
_Attempt = tuple[Runnable, dict[str, Any], Callable[[], None]]  # what ran, its outputs, and what advances the state


class Engine:
    """Not safe for threads: its session's lock guards it, its siblings and their plans."""

    def __init__(self, model: Model, device: Device, selector: Selector, options: RuntimeOptions) -> None:
        if model.states and options.precision != "fp32":
            raise NetconvError("A training step runs in float32 only. Leave out --precision.")
        self.device = device
        self.model = model
        self.options = options
        sizes_vary = any(t.shape is None or static_shape(t.shape[1:]) is None for t in model.graph.inputs)
        selector = replace(selector, target=replace(selector.target, sizes_vary=sizes_vary))
        self.planner = Planner(model, device, selector, options)
        self.first_overflow: str | None = None  # the layer, in any run so far
        self.last_run: Runnable | None = None
        self.pairs = {} if isinstance(options.state, str) else dict(options.state)
        self.state = DeviceState(device)
        self._noticed: set[str] = set()
        self._input_types = input_types(model)
        self._batches: set[Hashable] = set()
        program = partition(model, LOWERINGS)
        self._staged = Staged(model, program, Weights(model), device) if program else None
        self._unchanged = unchanged_marks(model, self.pairs) if program else {}
        self._mover = Mover(device, may_borrow=selector.target.family == "cpu")
        self._forget_plans()
        self._runs = 0  # since the last reset, each with draws of its own

    @property
    def selector(self) -> Selector:
        return self.planner.selector

    @property
    def _plans(self) -> list[Plan]:
        """Of a model of one segment, the most recently used first."""
        return self._whole_plans[self.planner.isolates]

    @property
    def _stage_plans(self) -> StagePlans:
        return self._plans_of_stages[self.planner.isolates]

    def _forget_plans(self) -> None:
        """Inputs with outliers have plans of their own, so that they do not slow the others."""
        self._whole_plans: dict[bool, list[Plan]] = {False: [], True: []}
        self._plans_of_stages = {isolates: self._new_stage_plans(self.selector.tuned) for isolates in (False, True)}
        self.last_run = None

    def for_model(self, model: Model, shares_weights: bool) -> "Engine":
        """An untuned engine with these settings, for another conversion. The two may share equally named weights."""
        selector = Selector(self.selector.target, faults=self.selector.faults)
        other = Engine(model, self.device, selector, self.options)
        other.planner.weights = self.planner.weights if shares_weights else other.planner.weights
        return other

    def in_float32(self) -> "Engine":
        other = Engine(self.model, self.device, self.selector, replace(self.options, precision="fp32", keep_fp32=()))
        other._runs, other.planner.isolates = self._runs, self.planner.isolates
        return other

    def reset(self) -> None:
        self.state.clear()
        self._runs = 0

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that takes back the next run, if that is still the last."""
        runs, restore = self._runs, self.state.checkpoint()

        def take_back() -> None:
            if self._runs == runs + 1:
                self._runs = runs
                restore()

        return take_back

    def run(self, inputs: Mapping[str, Any], meanwhile: Meanwhile = None) -> dict[str, Any]:
        """A run whose results cannot be trusted is repeated with safer plans, before it changes the state."""
        self._runs += 1
        self.planner.isolates = False
        meanwhile, has_made_room = meanwhile and cache(meanwhile), False  # once, however many tries it takes
        while True:
            try:
                with device_faults("running the model"):
                    done, outputs, commit = (self._run_stages if self._staged else self._run_whole)(inputs, meanwhile)
                    if done.findings is NO_FINDINGS or not self._avoid(done.findings):
                        commit()
                        self.last_run = done
                        return outputs
                done.let_arrays_go()
                continue
            except KernelError as error:
                self.planner.give_way(error)
            except OutOfMemoryError:
                if has_made_room:
                    raise
                has_made_room = True
            self._forget_plans()
            gc.collect()  # plans refer to themselves, and hold their buffers until then

    def _avoid(self, findings: Findings) -> bool:
        """Changes later plans so that they avoid the first problem. False if there is none that they can."""
        if (layer := findings.overflow or findings.underflow) and self.planner.half:
            problem, flag = "overflows" if findings.overflow else "underflows", shlex.quote(f"--keep-fp32={layer.name}")
            self._notice(f"Layer {layer.name!r} {problem} half precision, so it runs in float32, as with {flag}.")
            self.first_overflow = self.first_overflow or (layer.name if findings.overflow else None)
            self.planner.widen(layer)
            self._forget_plans()
            return True
        if not (layer := findings.mixing):
            return False
        opening = f"Layer {layer.name!r} has met a NaN, an infinity or an outlier"
        if self.planner.isolates:
            self._notice(f"{opening}, which the kernel that --kernel asks for spreads to nearby outputs.")
            return False
        self._notice(f"{opening}. Such an input runs again, on slower kernels that keep it from nearby outputs.")
        self.planner.isolates = True
        return True

    def _notice(self, text: str) -> None:
        if text not in self._noticed:
            self._noticed.add(text)
            log.warning(text)

    def let_arrays_go(self) -> None:
        """Drops the references to the last run's arrays, which would be kept for running again."""
        if done := self._plans[0] if self._plans else self.last_run:
            done.let_arrays_go()

    def probe(self, inputs: Mapping[str, Array], probe: Probe) -> dict[str, Array]:
        """Each watched tensor as it first was."""
        found: dict[str, Array] = {}
        for _, copied in self.probe_turns(inputs, probe):
            found |= {name: array for name, array in copied.items() if name not in found}
        return found

    def probe_turns(self, inputs: Mapping[str, Array], probe: Probe) -> list[tuple[Shape, Mapping[str, Array]]]:
        """What each segment gave, with the turns of the loops around it. The random draws are the last run's."""
        if not probe.watched:
            return []
        with device_faults("running the model"):
            made = self.new_plan(inputs, self.selector.tuned, probe)
            return made.probed if isinstance(made, Course) else [((), made.run(inputs))]

    def plan_for(self, inputs: Mapping[str, Array]) -> Runnable:
        """It stays at these sizes until the next call. Running it does not advance the state."""
        if not self._staged:
            return self._ready_for(inputs)[0]
        return self._course(self._with_state(inputs), lambda turns: self._stage_plans, repeatable=True)

    def new_plan(
        self, inputs: Mapping[str, Array], tuned: Mapping[str, TunedConfig], probe: Probe = NO_PROBE
    ) -> Runnable:
        """Without state: it takes all inputs, and gives all outputs. But a model's own state stays where it is."""
        if self.model.states and not self._staged:
            shapes = {name: held.shape for name, held in self.state.held.items()}
            shapes |= {name: array.shape for name, array in inputs.items()}
            facts = InputFacts(shapes, partial(self._read, inputs))
            self.state.attach(plan := self._whole_plan(facts, tuned=tuned, pairs=self.pairs), inputs)
            return plan
        if self._staged:
            first = self._new_stage_plans(tuned, probe)
            later = first if probe.in_every_turn or not probe.watched else self._new_stage_plans(tuned)
            return self._course(inputs, lambda turns: later if any(turns) else first, probe=probe, repeatable=True)
        facts = InputFacts({name: array.shape for name, array in inputs.items()}, partial(self._read, inputs))
        return self._whole_plan(facts, tuned=tuned, probe=probe)

    def _with_first_state(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        """Zeros stand for each state that is neither given nor held."""
        if all(name in inputs or name in self.state.held for name in self.pairs):
            return inputs
        if self.model.states:
            self.start_own_state()
            return inputs
        shapes = {name: held.shape for name, held in self.state.held.items()}
        shapes |= {name: array.shape for name, array in inputs.items() if isinstance(array, np.ndarray)}
        starts = starting_shapes(self.model, self.pairs, shapes, self.planner.output_shapes)
        return {**inputs, **{name: np.zeros(shape, self._input_types[name].dtype) for name, shape in starts.items()}}

    def start_own_state(self) -> None:
        for tensor in self.model.graph.inputs:
            if (own := self.model.states.get(tensor.name)) and tensor.name not in self.state.held:
                zeros = np.zeros(static_shape(tensor.shape) or (), tensor.dtype)
                self.state.write(tensor.name, zeros if own.initial is None else own.initial)

    def take_initial_state(self) -> None:
        """Moves it from the model to the device, so that it is not kept twice."""
        for name, own in self.model.states.items():
            if own.initial is not None:
                self.model.states[name] = replace(own, initial=None)
                self.state.write(name, own.initial)

    # A model of one segment.

    def _run_whole(self, inputs: Mapping[str, Array], meanwhile: Meanwhile) -> _Attempt:
        plan, state = self._ready_for(inputs)
        return plan, plan.run(inputs, meanwhile), partial(self.state.commit, state)

    def _read(self, inputs: Mapping[str, Array], name: str) -> Array:
        if name == RANDOM_KEY:
            return _random_key(self.options.seed, self._runs, ())
        return inputs[name] if name in inputs else self.state.read(name)

    def _ready_for(self, inputs: Mapping[str, Array]) -> tuple[Plan, dict[str, Held]]:
        inputs = self._with_first_state(inputs)
        shapes = {name: held.shape for name, held in self.state.held.items()}
        shapes |= {name: array.shape for name, array in inputs.items()}
        facts = InputFacts(shapes, partial(self._read, inputs))
        plan = next((plan for plan in self._plans if plan.resize(facts)), None) or self._add_plan(facts, inputs)
        self._plans[:] = [plan, *(other for other in self._plans if other is not plan)][:MOST_PLANS]
        return plan, self.state.attach(plan, inputs)

    def _add_plan(self, facts: InputFacts, given: Mapping[str, Array]) -> Plan:
        if len(self._batches) <= MOST_FIXED_BATCHES:
            self._batches.add(tuple(facts.shapes[name][:1] for name in self._input_types))
        try:
            return self._whole_plan(facts, tuned=self.selector.tuned, pairs=self.pairs)
        except NetconvError as error:
            if isinstance(error, DeviceError) or self.model.states or self.state.held.keys() <= given.keys():
                raise
            raise type(error)(f"{error} If the state of the last run does not fit these inputs, reset it.") from error

    def _whole_plan(self, facts: InputFacts, **choices: Any) -> Plan:
        inputs = partial(facts.traced_inputs, self.model, first_axes_vary=len(self._batches) > MOST_FIXED_BATCHES)
        return self.planner.plan(Segment.whole(self.model), facts, inputs, **choices)

    # A model of several.

    def _run_stages(self, inputs: Mapping[str, Any], meanwhile: Meanwhile) -> _Attempt:
        given = self._with_state(inputs)
        course = self._course(given, lambda turns: self._stage_plans, meanwhile, repeatable=False)
        if self.last_run is None and (self.options.kernels or self.options.local_sizes):
            self.selector.check_overrides(layers := [layer.work for layer in course.schedule.layers])
            if idle := self.selector.idle_override(self.model, layers):
                log.warning(idle)  # and no error, as other data may give the layer work
        outputs, after = course.download(without=[*self.pairs.values()]), {}
        for name, output in self.pairs.items():
            value = course.results.get(output)
            if not isinstance(value, Value) or value.shape in self._unchanged.get(name, ()):
                value = given[name] if isinstance(given[name], Value) else Value.of(given[name])
            check_state(self.model, name, output, TensorType.of(value))
            after[name] = self._mover.owned(value)
        return course, outputs, partial(self.state.hold, after)

    def _with_state(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        inputs = self._with_first_state(inputs)
        held = self.state.held.items()
        return {**{name: self.state.read(name) if own.value is None else own.value for name, own in held}, **inputs}

    def _new_stage_plans(self, tuned: Mapping[str, TunedConfig], probe: Probe = NO_PROBE) -> StagePlans:
        return StagePlans(partial(self.planner.plan, tuned=tuned, probe=probe), self._mover)

    def _course(
        self,
        inputs: Mapping[str, Any],
        plans: Callable[[Shape], StagePlans],
        meanwhile: Meanwhile = None,
        *,
        probe: Probe = NO_PROBE,
        repeatable: bool,
    ) -> Course:
        assert self._staged is not None
        key = partial(_random_key, self.options.seed, self._runs)
        course = Course(self._staged, plans, key, probe, repeatable=repeatable and not probe.watched)
        course.upload(inputs)
        course.compute(meanwhile)
        return course


def _random_key(seed: int, run: int, turns: Shape) -> Array:
    """Two numbers from 2 up, so that a plan takes them as it does sizes that vary."""
    digest = hashlib.blake2b(repr((seed, run, turns)).encode(), digest_size=8).digest()
    return np.frombuffer(digest, "<u4").astype(np.int64) % (2**31 - 2) + 2
