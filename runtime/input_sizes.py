"""Which sizes of a call's inputs a new plan takes as symbols, and the facts that its guards are checked against."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from netconv.model.graph import Model
from netconv.model.sizes.trace import Trace
from netconv.model.types import Array, Shape


class InputFacts(dict[Hashable, Sequence[Any]]):
    """Shapes by input name. An input's elements are read only if a plan asks for them, as `(name,)`."""

    def __init__(self, shapes: Mapping[str, Shape], read: Callable[[str], Array]) -> None:
        super().__init__(shapes.items())
        self.shapes, self._read = shapes, read

    def __missing__(self, key: tuple[str]) -> Sequence[Any]:
        elements: list[Any] = self._read(*key).ravel().tolist()
        return self.setdefault(key, elements)

    def traced_shapes(self, trace: Trace, model: Model, *, first_axes_vary: bool) -> dict[str, Shape]:
        shapes = {}
        for tensor in model.graph.inputs:
            shape = self.shapes[tensor.name]
            declared = (None,) * len(shape) if tensor.shape is None else tensor.shape
            is_open = [not isinstance(dim, int) and (axis > 0 or first_axes_vary) for axis, dim in enumerate(declared)]
            labels = [dim or "" if varies else None for dim, varies in zip(declared, is_open, strict=True)]
            shapes[tensor.name] = trace.given(tensor.name, shape, labels)
        return shapes

    def traced_value(self, trace: Trace, name: str) -> Array:
        """An integer that decides a shape, such as a position, varies as a size does."""
        elements = self[name,]
        labels = [(name, position) if type(element) is int else None for position, element in enumerate(elements)]
        return np.array(trace.given((name,), elements, labels), object).reshape(self.shapes[name])
