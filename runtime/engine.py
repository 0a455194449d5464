"""Binds, schedules and prepares a model for each set of input shapes, and keeps the recent plans."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import replace
from weakref import WeakValueDictionary

from netconv.model.binding import Binder
from netconv.model.graph import Model
from netconv.model.types import Array, static_shape
from netconv.runtime.devices import Device
from netconv.runtime.lowering.table import LOWERINGS
from netconv.runtime.plan import Plan, Progress, Uploaded
from netconv.runtime.schedule import Schedule, make_schedule
from netconv.runtime.selection import Selector

MOST_PLANS = 8


class Engine:
    def __init__(self, model: Model, device: Device, selector: Selector, progress: Progress) -> None:
        self.device = device
        self._model = model
        sizes_vary = any(t.shape is None or static_shape(t.shape[1:]) is None for t in model.graph.inputs)
        self.selector = replace(selector, target=replace(selector.target, sizes_vary=sizes_vary))
        self._progress = progress
        self._binder = Binder(model, LOWERINGS)
        self._plans: OrderedDict[Hashable, Plan] = OrderedDict()
        self._weights: WeakValueDictionary[Hashable, Uploaded] = WeakValueDictionary()
        self._inputs_read: set[str] = set()

    def plan_for(self, inputs: Mapping[str, Array]) -> Plan:
        key = self._key(inputs)
        if key not in self._plans:
            plan = self.new_plan(inputs, self.selector)
            key = self._key(inputs)  # binding may have found more inputs that decide a shape
            self._plans[key] = plan
            if len(self._plans) > MOST_PLANS:
                self._plans.popitem(last=False)
        self._plans.move_to_end(key)
        return self._plans[key]

    def new_plan(self, inputs: Mapping[str, Array], selector: Selector) -> Plan:
        binding = self._binder.bind({name: array.shape for name, array in inputs.items()}, inputs)
        self._inputs_read |= binding.inputs_read
        return self.prepare(make_schedule(self._model, binding, selector))

    def prepare(self, schedule: Schedule) -> Plan:
        return Plan(schedule, self.device, self._weights, self._progress)

    def _key(self, inputs: Mapping[str, Array]) -> Hashable:
        return tuple(
            (array.shape, array.tobytes() if name in self._inputs_read else None) for name, array in inputs.items()
        )
