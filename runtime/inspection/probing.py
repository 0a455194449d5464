"""A run that copies out the results of chosen layers, and may replace them."""

from collections.abc import Mapping, MutableMapping
from functools import partial

from netconv.ir.types import Array, Shape
from netconv.runtime.compiler.lowering.segment import Probe
from netconv.runtime.execution.execution import Execution, Scope
from netconv.runtime.execution.executor import Executor
from netconv.runtime.execution.segments import SegmentRunner
from netconv.runtime.execution.values import Item, Value
from netconv.runtime.plan.plan import ControlStep


class ProbingExecution(Execution):
    """The `probed` runner compiles with the probe. `unprobed` runs the iterations that the probe leaves out."""

    def __init__(self, executor: Executor, probed: SegmentRunner, unprobed: SegmentRunner, probe: Probe) -> None:
        super().__init__(probed, executor.copier, executor.random_keys(executor.runs))
        self._unprobed, self._probe = unprobed, probe
        self.found: list[tuple[Shape, Mapping[str, Array]]] = []  # the copies of each step, with its iterations

    def _is_probed(self, iterations: Shape) -> bool:
        return self._probe.in_every_iteration or not any(iterations)

    def run_segment(self, segment: int, scope: Scope, iterations: Shape) -> Scope:
        runner = self._runner if self._is_probed(iterations) else self._unprobed
        run = runner.prepare(segment, scope, partial(self._random_key, iterations))
        run.run(self._on_warning)
        if run.probes:
            self.found.append((iterations, run.probes))
        return run.outputs

    def run_control(self, step: ControlStep, scope: MutableMapping[str, Item], iterations: Shape) -> Scope:
        results = dict(super().run_control(step, scope, iterations))
        if not self._is_probed(iterations):
            return results
        watched = {
            name: item for name, item in results.items() if name in self._probe.watched and isinstance(item, Value)
        }
        self.found.append((iterations, {name: self._copier.new_array(value) for name, value in watched.items()}))
        for name, value in watched.items():
            other = self._probe.replacements.get(name)
            if other is not None and (other.dtype, other.shape) == (value.dtype, value.shape):
                results[name] = Value.of(other)
        return results
