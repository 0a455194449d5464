"""Binds, schedules and prepares a segment, which for most models is all of them."""

import logging
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from weakref import WeakValueDictionary

from netconv.analysis.binding import Binder
from netconv.analysis.bound import BoundTensor
from netconv.analysis.partition.program import Segment
from netconv.analysis.states import check_state
from netconv.base.errors import abridged
from netconv.ir.graph import Model
from netconv.ir.sizes.trace import Trace, traced
from netconv.ir.types import Shape, TensorType
from netconv.runtime.compiler.faults import KernelError
from netconv.runtime.compiler.input_sizes import InputFacts
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.lowering.segment import NO_PROBE, Probe
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.precision import half_tensors
from netconv.runtime.compiler.schedule import Schedule, make_schedule
from netconv.runtime.compiler.selection import Selector
from netconv.runtime.compiler.support import check_float64
from netconv.runtime.compiler.tuning_cache import TunedConfig
from netconv.runtime.device.devices import Device
from netconv.runtime.execution.plan import Plan
from netconv.runtime.execution.weights import Uploaded
from netconv.runtime.options import RuntimeOptions

log = logging.getLogger(__name__)


class Planner:
    def __init__(self, model: Model, device: Device, selector: Selector, options: RuntimeOptions) -> None:
        self._model, self._device, self._options, self.selector = model, device, options, selector
        self.half = half_tensors(model, frozenset(options.keep_fp32)) if options.precision == "fp16" else frozenset()
        self.widened: list[str] = []  # the layers that did not fit half precision, and so have left it
        self.isolates = False  # as in `Target`
        self._kept = set(options.keep_fp32)
        self.weights: WeakValueDictionary[Hashable, Uploaded] = WeakValueDictionary()
        self._binder = Binder(model, LOWERINGS)

    def plan(
        self,
        segment: Segment,
        facts: InputFacts,
        inputs: Callable[[Trace], Sequence[BoundTensor]],
        *,
        tuned: Mapping[str, TunedConfig],
        probe: Probe = NO_PROBE,
        pairs: Mapping[str, str] | None = None,
    ) -> Plan:
        def scheduled(trace: Trace) -> Schedule:
            value = partial(facts.traced_value, trace, is_counted=not segment.is_whole)
            binding = self._binder.bind_stage(segment, inputs(trace), value)
            selector = replace(self.selector, tuned=tuned, target=replace(self.selector.target, isolates=self.isolates))
            schedule = make_schedule(self._model, binding, selector, self.half, probe, pairs)
            for name, output in (pairs or {}).items():
                check_state(self._model, name, output, TensorType.of(schedule.states[name].after))
            trace.close()
            return replace(schedule, trace=trace)

        while True:
            schedule = traced(scheduled, facts)
            if not self._device.has_float64:
                check_float64(schedule, self._device)
            try:
                return self.prepare(schedule)
            except KernelError as error:
                self.give_way(error)

    def prepare(self, schedule: Schedule) -> Plan:
        return Plan(schedule, self._device, self.weights, self._options)

    def output_shapes(self, shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self._binder.bind(shapes).tensors.items()}

    def widen(self, layer: LayerWork) -> None:
        """Later plans store this layer's results as float32. If its names do not achieve that, they store all so."""
        self._kept.update(layer.names)
        half = half_tensors(self._model, self._kept)
        self.half = half if half < self.half else frozenset()
        self.widened.append(layer.name)

    def give_way(self, error: KernelError) -> None:
        """Later plans avoid the kernels that have failed."""
        self.selector = self.selector.avoiding(error)
        layers = defaultdict(list)
        for fault in dict.fromkeys(error.faults):
            if fault.largest_group is None:
                layers[str(fault)].append(repr(fault.layer))
        for problem, names in layers.items():
            log.warning(f"Trying the next kernel for {abridged(names)}, because {problem}")
