"""Which sizes of a call's inputs a new plan takes as symbols, and the facts that its guards are checked against."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from netconv.analysis.bound import BoundTensor, Origin
from netconv.ir.graph import Model
from netconv.ir.sizes.trace import Counted, Trace
from netconv.ir.types import Array, Dimensions, Shape


class InputFacts(dict[Hashable, Sequence[Any]]):
    """Shapes by input name. An input's elements are read only if a plan asks for them, as `(name,)`."""

    def __init__(self, shapes: Mapping[str, Shape], read: Callable[[str], Array]) -> None:
        super().__init__(shapes.items())
        self.shapes, self._read = shapes, read

    def __missing__(self, key: tuple[str]) -> Sequence[Any]:
        elements: list[Any] = self._read(*key).ravel().tolist()
        return self.setdefault(key, elements)

    def traced_inputs(self, model: Model, trace: Trace, *, first_axes_vary: bool) -> list[BoundTensor]:
        inputs = []
        for tensor in model.graph.inputs:
            assert tensor.dtype is not None
            labels = declared_labels(tensor.shape, len(self.shapes[tensor.name]), first_axis_varies=first_axes_vary)
            shape = trace.given(tensor.name, self.shapes[tensor.name], labels)
            inputs.append(BoundTensor(tensor.name, tensor.dtype, shape, Origin.DATA))
        return inputs

    def traced_value(self, trace: Trace, name: str, *, is_counted: bool) -> Array:
        """An integer that decides a shape, such as a position, varies as a size does."""
        elements = self[name,]
        labels = [
            None if type(element) is not int else Counted((name, position)) if is_counted else (name, position)
            for position, element in enumerate(elements)
        ]
        return np.array(trace.given((name,), elements, labels), object).reshape(self._read(name).shape)


def declared_labels(declared: Dimensions | None, rank: int, *, first_axis_varies: bool) -> list[Hashable]:
    """None for a size that a plan takes as fixed."""
    return [
        None if isinstance(dim, int) or not (axis or first_axis_varies) else dim or ""
        for axis, dim in enumerate((None,) * rank if declared is None else declared)
    ]
