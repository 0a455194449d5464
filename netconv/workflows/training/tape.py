"""Writes new layers, with arithmetic on `Value`s as the short way to do so."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from netconv.ir.inference import NOTHING_KNOWN, infer_in_scope
from netconv.ir.names import Names
from netconv.ir.operation import Operation
from netconv.ir.ops.gradients import SUM_TO_SHAPE
from netconv.ir.ops.record import Known
from netconv.ir.types import FLOAT32, INT64, Array, Dimensions, TensorType


class NoGradientError(Exception):
    """The text says what about a layer has no rule."""


@dataclass
class Tape:
    opset: int
    names: Names
    known: dict[str, Known]
    constants: dict[str, Array]
    operations: list[Operation] = field(default_factory=list)
    origins: dict[str, Sequence[str]] = field(default_factory=dict)  # the source layers behind each new one
    prefix: str = ""  # of new names
    origin: Sequence[str] = ()

    def begin(self, prefix: str, origin: Sequence[str]) -> None:
        self.prefix, self.origin = prefix, origin

    def value(self, name: str) -> "Value":
        return Value(self, name)

    def record(self, operation: Operation) -> None:
        infer_in_scope(operation, self.opset, self.known)
        self.operations.append(operation)

    def constant(self, values: Array) -> "Value":
        name = self.names.fresh(f"{self.prefix}/number")
        self.constants[name], self.known[name] = values, Known.of(values)
        return self.value(name)

    def add(self, op: str, *inputs: "Operand", **attrs: Any) -> "Value":
        """A float among the inputs is float32, and an integer or a list is int64."""
        return self.add_several(1, op, *inputs, **attrs)[0]

    def add_several(self, count: int, op: str, *inputs: "Operand", **attrs: Any) -> list["Value"]:
        name = self.names.fresh(f"{self.prefix}/{op.rpartition('.')[2]}")
        outputs = [self.names.fresh(f"{name}:{position}") for position in range(count)]
        self.origins[name] = self.origin
        self.record(Operation(name, op, list(map(self._name_of, inputs)), outputs, attrs))
        return list(map(self.value, outputs))

    def _name_of(self, operand: "Operand") -> str:
        if isinstance(operand, Value | None):
            return operand.name if operand else ""
        return self.constant(np.array(operand, FLOAT32 if isinstance(operand, float) else INT64)).name


@dataclass(frozen=True, eq=False)
class Value:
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

    def then(self, op: str, *others: "Operand", **attrs: Any) -> "Value":
        return self.tape.add(op, self, *others, **attrs)

    def shape(self) -> "Value":
        return self.then("Shape")

    def extent(self, axis: int) -> "Value":
        """As a vector of one element."""
        return self.then("Shape", start=axis % self.rank, end=axis % self.rank + 1)

    def as_float(self) -> "Value":
        return self.then("Cast", to=onnx.TensorProto.FLOAT)

    def count(self) -> "Value":
        return self.then("Size").as_float()

    def shaped_like(self, other: "Value") -> "Value":
        return self.then("Reshape", other.shape(), allowzero=1)

    def sum(self, axes: Sequence[int], *, keepdims: bool = True) -> "Value":
        return self.then("ReduceSum", list(axes), keepdims=int(keepdims), noop_with_empty_axes=1)

    def summed_to(self, other: "Value") -> "Value":
        """The gradient of broadcasting `other`."""
        is_same = self.type.shape is not None and None not in self.dims and self.type.shape == other.type.shape
        return self if is_same else self.then(SUM_TO_SHAPE, other.shape())

    def per_channel(self, rank: int) -> "Value":
        return self.then("Unsqueeze", list(range(1, rank - 1))) if rank > 2 else self

    def __add__(self, other: "Operand") -> "Value":
        return self.then("Add", other)

    def __sub__(self, other: "Operand") -> "Value":
        return self.then("Sub", other)

    def __rsub__(self, other: float) -> "Value":
        return self.tape.add("Sub", other, self)

    def __mul__(self, other: "Operand") -> "Value":
        return self.then("Mul", other)

    def __truediv__(self, other: "Operand") -> "Value":
        return self.then("Div", other)

    def __neg__(self) -> "Value":
        return self.then("Neg")


Operand = Value | float | Sequence[int] | None
