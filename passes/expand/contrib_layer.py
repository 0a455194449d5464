"""One of ONNX Runtime's own layers, and a short way of writing the standard ones that take its place."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from netconv.ir.graph import optional_input
from netconv.ir.node import Node, Tensor
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, INT64, NARROW_FLOATS, DType

Operand = Tensor | float | Sequence[int] | None


class NoExpansionError(Exception):
    """The text says what the layer uses that has no standard form here."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoExpansionError(otherwise)


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype in NARROW_FLOATS


@dataclass
class ContribLayer:
    """It notes what an expansion has read, so that no option or input is ever ignored.

    A layer of 16-bit floats rounds only its results. So `add` computes in float32, and an expansion ends in `rounded`.
    """

    node: Node
    patch: Patch
    _read: set[str | int] = field(default_factory=set)
    _widened: dict[str, Tensor] = field(default_factory=dict)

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

    def computed_type(self, tensor: Tensor) -> DType:
        return FLOAT32 if is_narrow(tensor) else self.dtype(tensor)

    def number(self, value: float, like: Tensor) -> Tensor:
        return self.patch.constant(f"{self.node.name}.number", np.array(value, self.computed_type(like)))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return self.patch.add("Cast", [x], {"to": onnx.helper.np_dtype_to_tensor_dtype(dtype)})

    def widened(self, x: Tensor) -> Tensor:
        """An input in the type that the layer computes in. Any other tensor has that type already."""
        if is_narrow(x) and x.name not in self._widened:
            self._widened[x.name] = self.cast(x, FLOAT32)
        return self._widened.get(x.name, x)

    def rounded(self, y: Tensor, like: Tensor | None = None) -> Tensor:
        """A result in the type of the input `like`, which is by default the first."""
        like = like or self.input(0)
        return self.cast(y, self.dtype(like)) if is_narrow(like) else y

    def looked_up(self, table: Tensor, indices: Tensor) -> Tensor:
        """Gathers rows and widens those, so that the table keeps its size."""
        rows = self.patch.add("Gather", [table, indices])
        return self.cast(rows, FLOAT32) if is_narrow(table) else rows

    def add(self, op: str, *inputs: Operand, **attrs: Any) -> Tensor:
        """A number or a list among the inputs is int64."""
        return self.add_several(1, op, *inputs, **attrs)[0]

    def add_alone(self, op: str, *inputs: Tensor | None, **attrs: Any) -> Tensor:
        """A node that is all of the layer's arithmetic. It rounds once by itself, so its inputs keep their types."""
        return self.patch.add(op, _without_trailing_gaps(inputs), attrs)

    def add_several(self, count: int, op: str, *inputs: Operand, **attrs: Any) -> list[Tensor]:
        given = [
            each and self.widened(each)
            if isinstance(each, Tensor | None)
            else self.patch.constant(f"{self.node.name}.sizes", np.array(each, INT64))
            for each in inputs
        ]
        return self.patch.add_with_outputs(op, _without_trailing_gaps(given), attrs, [""] * count)

    def plus(self, x: Tensor, *others: Tensor | None) -> Tensor:
        for other in filter(None, others):
            x = self.add("Add", x, other)
        return x

    def size(self, x: Tensor, axis: int) -> Tensor:
        """As a scalar."""
        return self.add("Gather", self.patch.add("Shape", [x]), axis)


def _without_trailing_gaps(inputs: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    while inputs and inputs[-1] is None:
        inputs = inputs[:-1]
    return inputs


# It returns the outputs in order. None stands for one that it cannot give.
Expansion = Callable[[ContribLayer], Sequence[Tensor | None]]
