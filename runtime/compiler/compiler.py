"""Compiles the segments of one model: binds, lowers and schedules each, and writes it down as a specialization."""

import gc
import math
import threading
import weakref
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import partial

from netconv.analysis.binding import Binder
from netconv.analysis.partition.graph import Segment
from netconv.analysis.partition.partitioning import partition_model
from netconv.ir.graph import Model
from netconv.ir.node import Constant
from netconv.ir.sizes.trace import Trace, traced
from netconv.ir.types import Shape
from netconv.kernels.core.target import Target
from netconv.runtime.compiler.constants import ConstantPool
from netconv.runtime.compiler.dispatch import choose_dispatch
from netconv.runtime.compiler.input_sizes import InputSizes
from netconv.runtime.compiler.lowering.segment import NO_PROBE, Probe
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.ownership import is_handed_over
from netconv.runtime.compiler.schedule import Schedule, make_schedule
from netconv.runtime.compiler.selection import KernelSelector
from netconv.runtime.compiler.skeleton import PlanSkeleton, make_skeleton
from netconv.runtime.compiler.tables import make_specialization
from netconv.runtime.plan.guard_inputs import GuardInputs
from netconv.runtime.plan.specialization import Specialization

_WORTH_COLLECTING = 32 << 20  # bytes of weights


@dataclass(frozen=True)
class CompileSettings:
    """All that decides how a segment is compiled, besides the sizes of its inputs."""

    selector: KernelSelector
    half: frozenset[str] = frozenset()  # the tensors that are stored in half precision
    probe: Probe = NO_PROBE
    merges_launches: bool = False  # where that is estimated to be faster


class Compiler:
    """The sessions of a model share one compiler, and hold its `lock` while they call it.

    The model must be the compiler's own, because packed weights take the place of its arrays.
    """

    def __init__(self, model: Model, constants: ConstantPool | None = None, copied_from: Model | None = None) -> None:
        self.model = model
        self._original = None if copied_from is None else weakref.ref(copied_from)
        self.constants = constants or ConstantPool(owns_arrays=is_handed_over(model))
        self.lock = threading.RLock()
        self._partitioned = partition_model(model, LOWERINGS)
        self._binder = Binder(model, LOWERINGS)
        self._skeletons: dict[Hashable, PlanSkeleton] = {}

    def skeleton(self, pairs: Mapping[str, str]) -> PlanSkeleton:
        """Returns the plan without specializations, for the states that `pairs` makes of inputs and outputs."""
        key = tuple(pairs.items())
        if key not in self._skeletons:
            self._skeletons[key] = make_skeleton(self.model, self._partitioned, pairs)
        return self._skeletons[key]

    def schedule(self, segment: Segment, inputs: GuardInputs, sizes: InputSizes, settings: CompileSettings) -> Schedule:
        """Schedules the segment for these inputs, and for all others for which its guards hold."""

        def scheduled(trace: Trace) -> Schedule:
            tensors, capacities = sizes.traced(inputs, trace)
            binding = self._binder.bind_segment(segment, tensors, partial(sizes.traced_value, inputs, trace))
            schedule = make_schedule(self.model, binding, settings.selector, settings.half, settings.probe, capacities)
            if settings.merges_launches:
                dispatch = choose_dispatch(schedule, settings.selector.target, is_whole_model=segment.is_whole)
                schedule = replace(schedule, dispatch=dispatch)
            trace.close()
            return replace(schedule, trace=trace)

        sizes.note(inputs)
        return traced(scheduled, inputs)

    def specialization(self, schedule: Schedule, target: Target) -> Specialization:
        self._collect_original()
        return make_specialization(schedule, partial(self.constants.pack, target=target))

    def _collect_original(self) -> None:
        """Frees the caller's graph if the caller has dropped it, so that each array goes as soon as it is packed.

        A graph refers to itself, so only the garbage collector frees it. That takes a moment, which few weights do not
        repay.
        """
        if self._original and self._original() is None:
            self._original = None
            weights = (tensor for tensor in self.model.tensors() if isinstance(tensor, Constant))
            if sum(math.prod(tensor.shape) * tensor.dtype.itemsize for tensor in weights) > _WORTH_COLLECTING:
                gc.collect()

    def tensor_shapes(self, input_shapes: Mapping[str, Shape]) -> dict[str, Shape]:
        return {name: tensor.shape for name, tensor in self._binder.bind(input_shapes).tensors.items()}
