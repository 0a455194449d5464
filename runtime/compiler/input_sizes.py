"""Decides which sizes of a segment's inputs a new specialization takes as symbols, and which as fixed."""

from collections.abc import Hashable, Mapping

import numpy as np

from netconv.analysis import binding
from netconv.analysis.bound import BoundTensor, Origin
from netconv.ir.graph import Model
from netconv.ir.sizes.trace import DataDependent, Trace
from netconv.ir.types import Array, Dimensions, Shape
from netconv.runtime.plan.guard_inputs import RANDOM_KEY, GuardInputs, InputTensor, capacity_key, elements_key

# The first batch sizes get specializations of their own, which can run the batch in slices.
MOST_FIXED_BATCHES = 2


class InputSizes:
    """Remembers the shapes that one segment has been compiled for in one session.

    A size of a model's input varies if the model declares so. Any other varies if it did in the segment that computed
    it, or once it has been seen to change, as in a loop that appends.
    """

    def __init__(
        self, model: Model, growing_axes: Mapping[str, int], ranged: Mapping[str, Dimensions] | None = None
    ) -> None:
        """`growing_axes` has the states that may lie in a buffer with spare capacity along that axis.

        `ranged` is for compiling ahead of time. It has the inputs' shapes, with a name for each size that has a range.
        """
        self._is_ahead_of_time = ranged is not None
        self._declared = {tensor.name: tensor.shape for tensor in model.graph.inputs} | dict(ranged or {})
        self.last_trace: Trace | None = None  # kept ahead of time, to tell which other sizes end in the same error
        self._training_states = model.training_states.keys()
        self._growing_axes = growing_axes
        self.batches: set[tuple[Shape, ...]] = set()  # each has the first size of each input
        self._first_shapes: dict[str, Shape] = {}
        self._changed: set[tuple[str, int]] = set()  # the inputs and axes that have had several sizes

    def note(self, inputs: GuardInputs) -> None:
        if len(self.batches) <= MOST_FIXED_BATCHES:
            given = (name for name in inputs.tensors if name in self._declared and name not in self._training_states)
            self.batches.add(tuple(inputs.tensors[name].shape[:1] for name in given))
        for name, tensor in inputs.tensors.items():
            first = self._first_shapes.setdefault(name, tensor.shape)
            sizes = enumerate(zip(first, tensor.shape, strict=False))
            self._changed |= {(name, axis) for axis, (before, now) in sizes if before != now}

    def traced(self, inputs: GuardInputs, trace: Trace) -> tuple[list[BoundTensor], dict[str, Shape]]:
        """Returns the inputs with their sizes as symbols, and the capacities of those that may have one."""
        if self._is_ahead_of_time:
            self.last_trace = trace
            trace.is_ahead_of_time = True
        tensors, capacities = [], {}
        for name, tensor in inputs.tensors.items():
            labels = self._labels(name, tensor)
            layout = inputs[name]
            shape = trace.given(name, layout, labels + [None] * (len(layout) - len(labels)))[: len(labels)]
            tensors.append(BoundTensor(name, tensor.dtype, shape, Origin.DATA, order=tensor.order or None))
            if axes := self._padded_axes(name, tensor):
                # Like a size that depends on data, a capacity is not specialized at 0 or 1.
                own = [
                    DataDependent(f"capacity of {name}") if axis in axes else each for axis, each in enumerate(labels)
                ]
                capacities[name] = trace.given(capacity_key(name), inputs[capacity_key(name)], own)
        return tensors, capacities

    def _labels(self, name: str, tensor: InputTensor) -> list[Hashable]:
        """Returns None for each size that is taken as fixed."""
        if name in self._declared:
            first_axis_varies = self._is_ahead_of_time or len(self.batches) > MOST_FIXED_BATCHES
            return _declared_labels(self._declared[name], len(tensor.shape), first_axis_varies=first_axis_varies)
        labels: list[Hashable] = []
        for axis, label in enumerate(tensor.labels or [None] * len(tensor.shape)):
            if label:
                labels.append(DataDependent(label.name) if label.depends_on_data else label.name)
            elif (name, axis) in self._changed:
                labels.append(DataDependent(f"at first {self._first_shapes[name][axis]}"))
            else:
                labels.append(None)
        return labels

    def _padded_axes(self, name: str, tensor: InputTensor) -> list[int]:
        if name in self._growing_axes:
            return [self._growing_axes[name]]
        sizes = enumerate(zip(tensor.shape, tensor.capacity, strict=False))
        return [axis for axis, (extent, capacity) in sizes if extent != capacity]

    def traced_value(self, inputs: GuardInputs, trace: Trace, name: str) -> Array:
        """Returns the elements of an input that decides a shape. An integer among them varies as a size does."""
        is_given = (name in self._declared and not self._is_ahead_of_time) or name == binding.RANDOM_KEY
        name = RANDOM_KEY if name == binding.RANDOM_KEY else name
        elements = inputs[elements_key(name)]
        labels: list[Hashable] = []
        for position, element in enumerate(elements):
            label = f"{name}[{position}]"
            labels.append(None if type(element) is not int else label if is_given else DataDependent(label))
        return np.array(trace.given(elements_key(name), elements, labels), object).reshape(inputs.read(name).shape)


def _declared_labels(declared: Dimensions | None, rank: int, *, first_axis_varies: bool) -> list[Hashable]:
    labels: list[Hashable] = []
    for axis, dim in enumerate((None,) * rank if declared is None else declared):
        is_fixed = isinstance(dim, int) or (axis == 0 and not first_axis_varies)
        labels.append(None if is_fixed else dim or "")
    return labels
