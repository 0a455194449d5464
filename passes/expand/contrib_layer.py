"""One of ONNX Runtime's own layers, and the builder of the standard ones that take its place."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from netconv.ir.builder import Numbers
from netconv.ir.graph import optional_input
from netconv.ir.node import Node, Tensor
from netconv.ir.patch import Patch, PatchBuilder
from netconv.ir.types import FLOAT32, INT64, NARROW_FLOATS, DType


class NoExpansionError(Exception):
    """A layer uses something that has no standard form here. The message says what."""


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoExpansionError(otherwise)


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype is not None and tensor.dtype in NARROW_FLOATS


class ContribLayer(PatchBuilder):
    """Builds the patch for one layer. It notes what an expansion has read, so that no option or input is ignored.

    A layer of 16-bit floats rounds only its results. So `add` computes in float32, and an expansion ends in `rounded`.
    """

    def __init__(self, node: Node) -> None:
        super().__init__()
        self.node = node
        self.patch = Patch([node], "it is ONNX Runtime's own")
        self.patch.builder = self
        self._read: set[str | int] = set()
        self._widened: dict[str, Tensor] = {}

    def option(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        require(default is not None or name in self.node.attrs, f"it lacks its {name}")
        return self.node.attrs.get(name, default)

    def options(self, *names: str) -> dict[str, Any]:
        """Returns those of the options that the layer has, for a standard operator with the same defaults."""
        return {name: self.option(name) for name in names if name in self.node.attrs}

    def only(self, **usual: Any) -> None:
        """Requires that each of these options is absent, or has the given value."""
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
        """Tells whether the layer has an output at this position."""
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
        return self.add_constant(f"{self.node.name}.number", np.array(value, self.computed_type(like)))

    def cast(self, x: Tensor, dtype: DType) -> Tensor:
        return self.add_alone("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(dtype))

    def widened(self, x: Tensor) -> Tensor:
        """Returns an input in the type that the layer computes in. Any other tensor has that type already."""
        if any(x is given for given in self.node.inputs) and any(map(is_narrow, self.node.inputs)):
            self.dtype(x)  # an input of unknown type may be narrow too
        if is_narrow(x) and x.name not in self._widened:
            self._widened[x.name] = self.cast(x, FLOAT32)
        return self._widened.get(x.name, x)

    def rounded(self, y: Tensor, like: Tensor | None = None) -> Tensor:
        """Returns a result in the type of the input `like`, which is by default the first."""
        like = like or self.input(0)
        return self.cast(y, self.dtype(like)) if is_narrow(like) else y

    def looked_up(self, table: Tensor, indices: Tensor) -> Tensor:
        """Gathers rows and widens those, so that the table keeps its size."""
        rows = self.add_alone("Gather", table, indices)
        return self.cast(rows, FLOAT32) if is_narrow(table) else rows

    def operand(self, given: Tensor | Numbers | None) -> Tensor | None:
        """Widens a tensor of 16-bit floats, and turns a number or a list into an int64 constant."""
        if given is None:
            return None
        if isinstance(given, Tensor):
            return self.widened(given)
        return self.add_constant(f"{self.node.name}.sizes", np.array(given, INT64))

    def add_alone(self, op: str, *inputs: Tensor | None, **attrs: Any) -> Tensor:
        """Adds a node whose inputs keep their types, as suits one that is all of the layer's arithmetic."""
        return self.add_node(op, inputs, attrs)[0]

    def add_node(
        self,
        op: str,
        inputs: Iterable[Tensor | None],
        attrs: Mapping[str, Any],
        outputs: Sequence[str | None] = ("",),
        name: str | None = None,
    ) -> list[Tensor]:
        """Adds a node, without the omitted inputs at the end of its list."""
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        return super().add_node(op, given, attrs, outputs, name)

    def plus(self, x: Tensor, *others: Tensor | None) -> Tensor:
        for other in filter(None, others):
            x = self.add("Add", x, other)
        return x

    def size(self, x: Tensor, axis: int) -> Tensor:
        """Returns the size of an axis, as a scalar tensor."""
        return self.add("Gather", self.add_alone("Shape", x), axis)


# An expansion returns the outputs in order. None stands for one that it cannot give.
Expansion = Callable[[ContribLayer], Sequence[Tensor | None]]
