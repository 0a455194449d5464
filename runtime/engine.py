"""Binds, schedules and prepares a model for each set of input shapes, and keeps the recent plans."""

import logging
import shlex
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

from netconv.model.binding import Binder
from netconv.model.errors import abridged
from netconv.model.graph import Model
from netconv.model.types import Array, static_shape
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import device_faults
from netconv.runtime.execution.allocation import Uploaded
from netconv.runtime.execution.plan import Plan
from netconv.runtime.lowering.table import LOWERINGS
from netconv.runtime.options import RuntimeOptions
from netconv.runtime.planning.faults import KernelError
from netconv.runtime.planning.layer_work import NO_PROBE, Probe
from netconv.runtime.planning.precision import half_tensors
from netconv.runtime.planning.schedule import Schedule, make_schedule
from netconv.runtime.planning.selection import Selector
from netconv.runtime.planning.tuning_cache import Winner

log = logging.getLogger(__name__)

MOST_PLANS = 8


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
        self._out_of_range: set[str] = set()  # the layers that a notice has named
        self._binder = Binder(model, LOWERINGS)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._weights: WeakValueDictionary[Hashable, Uploaded] = WeakValueDictionary()
        self._inputs_read: set[str] = set()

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
            plan = self.plan_for(inputs)
            try:
                outputs = plan.run(inputs, meanwhile)
                break
            except KernelError as error:
                self._give_way(error)
                self._plans.clear()
        self.first_overflow = self.first_overflow or plan.first_overflow
        for problem, layer in (("overflows", plan.first_overflow), ("underflows", plan.first_underflow)):
            if layer is not None and layer not in self._out_of_range:
                self._out_of_range.add(layer)
                flag = shlex.quote(f"--keep-fp32={layer}")
                log.warning(f"Layer {layer!r} {problem} half precision, so the outputs may be wrong. Add {flag}.")
        return outputs

    def probe(self, inputs: Mapping[str, Array], probe: Probe) -> dict[str, Array]:
        with device_faults("running the model"):
            return self.new_plan(inputs, self.selector.tuned, probe).run(inputs) if probe.watched else {}

    def plan_for(self, inputs: Mapping[str, Array]) -> Plan:
        key = self._key(inputs)
        if key not in self._plans:
            plan = self.new_plan(inputs, self.selector.tuned)
            key = self._key(inputs)  # binding may have found more inputs that decide a shape
            self._plans[key] = plan
            if len(self._plans) > MOST_PLANS:
                self._plans.popitem(last=False)
        self._plans.move_to_end(key)
        return self._plans[key]

    def new_plan(self, inputs: Mapping[str, Array], tuned: Mapping[str, Winner], probe: Probe = NO_PROBE) -> Plan:
        binding = self._binder.bind({name: array.shape for name, array in inputs.items()}, inputs)
        self._inputs_read |= binding.inputs_read
        while True:
            schedule = make_schedule(self.model, binding, replace(self.selector, tuned=tuned), self.half, probe)
            try:
                return self.prepare(schedule)
            except KernelError as error:
                self._give_way(error)

    def prepare(self, schedule: Schedule) -> Plan:
        return Plan(schedule, self.device, self._weights, self.options)

    def _give_way(self, error: KernelError) -> None:
        self.selector = self.selector.avoiding(error)
        layers = defaultdict(list)
        for fault in dict.fromkeys(error.faults):
            if fault.largest_group is None:
                layers[str(fault)].append(repr(fault.layer))
        for problem, names in layers.items():
            log.warning(f"Trying the next kernel for {abridged(names)}, because {problem}")

    def _key(self, inputs: Mapping[str, Array]) -> Hashable:
        return tuple(
            (array.shape, array.tobytes() if name in self._inputs_read else None) for name, array in inputs.items()
        )
