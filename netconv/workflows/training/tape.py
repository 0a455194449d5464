"""The builder of a training step's layers. Arithmetic on a `TapeValue` is the short way to add one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from netconv.ir.builder import NodeBuilder, Numbers, TypeScope
from netconv.ir.inference import NOTHING_KNOWN
from netconv.ir.names import Names
from netconv.ir.ops.gradients import SUM_TO_SHAPE
from netconv.ir.ops.record import Known
from netconv.ir.types import Array, Dimensions, TensorType


class NoGradientError(Exception):
    """A layer has no rule for its gradient. The message says why."""


class Tape(NodeBuilder["TapeValue"]):
    """Builds layers with inferred types, and records the source layers that each comes from."""

    def __init__(self, opset: int, names: Names, known: dict[str, Known], constants: dict[str, Array]) -> None:
        super().__init__("", names, constants, TypeScope(opset, known))
        self.opset = opset
        self.known = known
        self.origins: dict[str, Sequence[str]] = {}  # the source layers behind each new one
        self.origin: Sequence[str] = ()

    def begin(self, prefix: str, origin: Sequence[str]) -> None:
        """Sets the start of the names, and the source layers, of the layers that are added from now on."""
        self.prefix = prefix
        self.origin = origin

    def tensor(self, name: str) -> "TapeValue":
        return TapeValue(self, name)

    def name_of(self, tensor: "TapeValue") -> str:
        return tensor.name

    def node_name(self, op: str) -> str:
        name = super().node_name(op)
        self.origins[name] = self.origin
        return name


@dataclass(frozen=True, eq=False)
class TapeValue:
    """A tensor on a tape. Its methods and operators add layers there."""

    tape: Tape
    name: str

    @property
    def type(self) -> TensorType:
        return self.tape.known.get(self.name, NOTHING_KNOWN).type

    @property
    def dims(self) -> Dimensions:
        if (shape := self.type.shape) is None:
            raise NoGradientError(f"the rank of {self.name!r} is not known. Give the sizes with --input-shape")
        return shape

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def numbers(self) -> list[Any]:
        if (values := self.tape.known.get(self.name, NOTHING_KNOWN).value) is None:
            raise NoGradientError(f"{self.name!r} is computed, where its rule needs a constant")
        return list(values.ravel().tolist())

    def then(self, op: str, *others: "Argument", **attrs: Any) -> "TapeValue":
        return self.tape.add(op, self, *others, **attrs)

    def shape(self) -> "TapeValue":
        return self.then("Shape")

    def extent(self, axis: int) -> "TapeValue":
        """Returns the size of an axis, as a vector of one element."""
        return self.then("Shape", start=axis % self.rank, end=axis % self.rank + 1)

    def as_float(self) -> "TapeValue":
        return self.then("Cast", to=onnx.TensorProto.FLOAT)

    def count(self) -> "TapeValue":
        return self.then("Size").as_float()

    def shaped_like(self, other: "TapeValue") -> "TapeValue":
        return self.then("Reshape", other.shape(), allowzero=1)

    def sum(self, axes: Sequence[int], *, keepdims: bool = True) -> "TapeValue":
        return self.then("ReduceSum", list(axes), keepdims=int(keepdims), noop_with_empty_axes=1)

    def summed_to(self, other: "TapeValue") -> "TapeValue":
        """Sums this gradient over the axes along which `other` was broadcast."""
        is_same = self.type.shape is not None and None not in self.dims and self.type.shape == other.type.shape
        return self if is_same else self.then(SUM_TO_SHAPE, other.shape())

    def per_channel(self, rank: int) -> "TapeValue":
        return self.then("Unsqueeze", list(range(1, rank - 1))) if rank > 2 else self

    def __add__(self, other: "Argument") -> "TapeValue":
        return self.then("Add", other)

    def __sub__(self, other: "Argument") -> "TapeValue":
        return self.then("Sub", other)

    def __rsub__(self, other: float) -> "TapeValue":
        return self.tape.add("Sub", other, self)

    def __mul__(self, other: "Argument") -> "TapeValue":
        return self.then("Mul", other)

    def __truediv__(self, other: "Argument") -> "TapeValue":
        return self.then("Div", other)

    def __neg__(self) -> "TapeValue":
        return self.then("Neg")


Argument = TapeValue | Numbers | None
