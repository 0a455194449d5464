"""Binds, schedules and prepares a model for each class of input shapes, and keeps the recent plans and the state."""

import logging
import shlex
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

import numpy as np

from netconv.model.binding import Binder
from netconv.model.errors import DeviceError, NetconvError, abridged
from netconv.model.graph import Model
from netconv.model.signature import fits, input_types
from netconv.model.sizes.trace import Trace
from netconv.model.states import misfit, starting_shapes
from netconv.model.types import Array, Shape, TensorType, static_shape
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import device_faults
from netconv.runtime.execution.plan import Plan
from netconv.runtime.execution.state import DeviceState, Held
from netconv.runtime.execution.weights import Uploaded
from netconv.runtime.input_sizes import InputFacts
from netconv.runtime.lowering.table import LOWERINGS
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.planning.faults import KernelError
from netconv.runtime.planning.layer_work import NO_PROBE, Probe
from netconv.runtime.planning.precision import half_tensors
from netconv.runtime.planning.schedule import Schedule, make_schedule
from netconv.runtime.planning.selection import Selector
from netconv.runtime.planning.tuning_cache import Winner

log = logging.getLogger(__name__)

MOST_PLANS = 12
# The first batch sizes get plans of their own, which can run the batch in slices.
MOST_FIXED_BATCHES = 2


class Engine:
    """Not safe for threads: its session's lock guards it, its siblings and their plans."""

    def __init__(self, model: Model, device: Device, selector: Selector, options: RuntimeOptions) -> None:
        self.device = device
        self.model = model
        self.options = options
        self.half = half_tensors(model, frozenset(options.keep_fp32)) if options.precision == "fp16" else frozenset()
        sizes_vary = any(t.shape is None or static_shape(t.shape[1:]) is None for t in model.graph.inputs)
        self.selector = replace(selector, target=replace(selector.target, sizes_vary=sizes_vary))
        self.first_overflow: str | None = None  # the layer, in any run so far
        self.pairs = {} if isinstance(options.state, str) else dict(options.state)
        self.state = DeviceState(device)
        self._out_of_range: set[str] = set()  # the layers that a notice has named
        self._input_types = input_types(model)
        self._binder = Binder(model, LOWERINGS)
        self._plans: list[Plan] = []  # the most recently used first
        self._weights: WeakValueDictionary[Hashable, Uploaded] = WeakValueDictionary()
        self._batches: set[Hashable] = set()

    def for_model(self, model: Model, shares_weights: bool) -> "Engine":
        """An untuned engine with these settings, for another conversion. The two may share equally named weights."""
        selector = Selector(self.selector.target, faults=self.selector.faults)
        other = Engine(model, self.device, selector, self.options)
        other._weights = self._weights if shares_weights else other._weights
        return other

    def in_float32(self) -> "Engine":
        return Engine(self.model, self.device, self.selector, replace(self.options, precision="fp32", keep_fp32=()))

    def run(self, inputs: Mapping[str, Array], meanwhile: Callable[[], object] | None = None) -> dict[str, Array]:
        while True:
            plan, state = self._ready_for(inputs)
            try:
                outputs = plan.run(inputs, meanwhile)
                break
            except KernelError as error:
                self._give_way(error)
                self._plans.clear()
        self.state.commit(state)
        self.first_overflow = self.first_overflow or plan.first_overflow
        for problem, layer in (("overflows", plan.first_overflow), ("underflows", plan.first_underflow)):
            if layer is not None and layer not in self._out_of_range:
                self._out_of_range.add(layer)
                flag = shlex.quote(f"--keep-fp32={layer}")
                log.warning(f"Layer {layer!r} {problem} half precision, so the outputs may be wrong. Add {flag}.")
        return outputs

    @property
    def last_plan(self) -> Plan:
        return self._plans[0]

    def let_arrays_go(self) -> None:
        """Those of the last run, which its plan would keep for running again."""
        for plan in self._plans[:1]:
            plan.let_arrays_go()

    def probe(self, inputs: Mapping[str, Array], probe: Probe) -> dict[str, Array]:
        with device_faults("running the model"):
            return self.new_plan(inputs, self.selector.tuned, probe).run(inputs) if probe.watched else {}

    def plan_for(self, inputs: Mapping[str, Array]) -> Plan:
        """It stays at these sizes until the next call. Running it does not advance the state."""
        return self._ready_for(inputs)[0]

    def new_plan(self, inputs: Mapping[str, Array], tuned: Mapping[str, Winner], probe: Probe = NO_PROBE) -> Plan:
        """Without state: it takes all inputs, and gives all outputs."""
        facts = InputFacts({name: array.shape for name, array in inputs.items()}, inputs.__getitem__)
        return self._planned(facts, tuned, probe, {})

    def prepare(self, schedule: Schedule) -> Plan:
        return Plan(schedule, self.device, self._weights, self.options)

    def _ready_for(self, inputs: Mapping[str, Array]) -> tuple[Plan, dict[str, Held]]:
        shapes = {name: held.shape for name, held in self.state.held.items()}
        shapes |= {name: array.shape for name, array in inputs.items()}
        if len(shapes) < len(self._input_types):
            starts = starting_shapes(self.model, self.pairs, shapes, self._output_shapes)
            inputs = {**inputs, **{name: np.zeros(s, self._input_types[name].dtype) for name, s in starts.items()}}
            shapes |= starts
        facts = InputFacts(shapes, lambda name: inputs[name] if name in inputs else self.state.read(name))
        plan = next((plan for plan in self._plans if plan.resize(facts)), None) or self._add_plan(facts, inputs)
        self._plans = [plan, *(other for other in self._plans if other is not plan)][:MOST_PLANS]
        return plan, self.state.attach(plan, inputs)

    def _add_plan(self, facts: InputFacts, given: Mapping[str, Array]) -> Plan:
        if len(self._batches) <= MOST_FIXED_BATCHES:
            self._batches.add(tuple(facts.shapes[name][:1] for name in self._input_types))
        try:
            return self._planned(facts, self.selector.tuned, NO_PROBE, self.pairs)
        except NetconvError as error:
            if isinstance(error, DeviceError) or self.state.held.keys() <= given.keys():
                raise
            raise type(error)(f"{error} If the state of the last run does not fit these inputs, reset it.") from error

    def _planned(self, facts: InputFacts, tuned: Mapping[str, Winner], probe: Probe, pairs: Mapping[str, str]) -> Plan:
        while True:
            trace = Trace()
            shapes = facts.traced_shapes(trace, self.model, first_axes_vary=len(self._batches) > MOST_FIXED_BATCHES)
            binding = self._binder.bind(shapes, partial(facts.traced_value, trace))
            schedule = make_schedule(self.model, binding, replace(self.selector, tuned=tuned), self.half, probe, pairs)
            for name, views in schedule.states.items():
                if not fits(views.after.shape, (declared := self._input_types[name]).shape):
                    raise misfit(name, declared, pairs[name], TensorType.of(views.after))
            trace.close()
            try:
                return self.prepare(replace(schedule, trace=trace))
            except KernelError as error:
                self._give_way(error)

    def _output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self._binder.bind(shapes).tensors.items()}

    def _give_way(self, error: KernelError) -> None:
        self.selector = self.selector.avoiding(error)
        layers = defaultdict(list)
        for fault in dict.fromkeys(error.faults):
            if fault.largest_group is None:
                layers[str(fault)].append(repr(fault.layer))
        for problem, names in layers.items():
            log.warning(f"Trying the next kernel for {abridged(names)}, because {problem}")
