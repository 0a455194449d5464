"""One of ONNX Runtime's own layers, and a short way of writing the standard ones that take its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netconv.model.graph import optional_input
from netconv.model.node import Node, Tensor
from netconv.model.patch import Patch
from netconv.model.types import INT64, DType

Operand = Tensor | float | Sequence[int] | None


class NoExpansionError(Exception):
    """The text says what the layer uses that has no standard form here."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoExpansionError(otherwise)


@dataclass
class ContribLayer:
    """It notes what an expansion has read, so that no option or input is ever ignored."""

    node: Node
    patch: Patch
    _read: set[str | int] = field(default_factory=set)

    def option(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        require(default is not None or name in self.node.attrs, f"it lacks its {name}")
        return self.node.attrs.get(name, default)

    def options(self, *names: str) -> dict[str, Any]:
        """Those that it has, for a standard operator with the same defaults."""
        return {name: self.option(name) for name in names if name in self.node.attrs}

    def only(self, **usual: Any) -> None:
        for name, value in usual.items():
            require(self.option(name, value) == value, f"its {name} is {self.option(name, value)}")

    def optional(self, position: int) -> Tensor | None:
        self._read.add(position)
        return optional_input(self.node, position)

    def input(self, position: int) -> Tensor:
        if (tensor := self.optional(position)) is None:
            raise NoExpansionError(f"it lacks its input {position}")
        return tensor

    def wants(self, position: int) -> bool:
        return any(tensor.name for tensor in self.node.outputs[position : position + 1])

    def check_all_is_read(self) -> None:
        for name in self.node.attrs:
            require(name in self._read, f"it has the option {name}")
        for position, tensor in enumerate(self.node.inputs):
            require(position in self._read or not tensor.name, f"it has an input {position}, {tensor.name!r}")

    def dtype(self, tensor: Tensor) -> DType:
        if tensor.dtype is None:
            raise NoExpansionError(f"the type of {tensor.name!r} is not known")
        return tensor.dtype

    def rank(self, tensor: Tensor) -> int:
        require(tensor.shape is not None, f"the rank of {tensor.name!r} is not known")
        return len(tensor.shape or ())

    def extent(self, tensor: Tensor, axis: int) -> int:
        extent = (tensor.shape or ())[axis] if -self.rank(tensor) <= axis < self.rank(tensor) else None
        if not isinstance(extent, int):
            raise NoExpansionError(f"the size of {tensor.name!r} along its axis {axis} is not fixed")
        return extent

    def number(self, value: float, like: Tensor) -> Tensor:
        return self.patch.constant(f"{self.node.name}.number", np.array(value, self.dtype(like)))

    def add(self, op: str, *inputs: Operand, **attrs: Any) -> Tensor:
        """A number or a list among the inputs is int64."""
        return self.add_several(1, op, *inputs, **attrs)[0]

    def add_several(self, count: int, op: str, *inputs: Operand, **attrs: Any) -> list[Tensor]:
        given = [
            each
            if isinstance(each, Tensor | None)
            else self.patch.constant(f"{self.node.name}.sizes", np.array(each, INT64))
            for each in inputs
        ]
        while given and given[-1] is None:
            given.pop()
        return self.patch.add_with_outputs(op, given, attrs, [""] * count)

    def plus(self, x: Tensor, *others: Tensor | None) -> Tensor:
        for other in filter(None, others):
            x = self.add("Add", x, other)
        return x

    def size(self, x: Tensor, axis: int) -> Tensor:
        """As a scalar."""
        return self.add("Gather", self.add("Shape", x), axis)


# It returns the outputs in order. None stands for one that it cannot give.
Expansion = Callable[[ContribLayer], Sequence[Tensor | None]]
