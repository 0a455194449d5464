"""What lifting and downgrading share: the attributes that became inputs, and the editing of one layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netconv.ir.inference import NOTHING_KNOWN
from netconv.ir.names import Names
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Known
from netconv.ir.ops.table import REDUCTIONS
from netconv.ir.types import FLOAT32, INT64, Array, DType

# From these opsets on, these attributes are inputs, at these positions. None stands for the first input's type.
BECAME_INPUTS: Mapping[str, tuple[int, Mapping[str, tuple[int, DType | None]]]] = {
    "Clip": (11, {"min": (1, None), "max": (2, None)}),
    "DFT": (20, {"axis": (2, INT64)}),
    "Dropout": (12, {"ratio": (1, FLOAT32)}),
    "Pad": (11, {"pads": (1, INT64), "value": (2, None)}),
    "Reshape": (5, {"shape": (1, INT64)}),
    "Slice": (10, {"starts": (1, INT64), "ends": (2, INT64), "axes": (3, INT64)}),
    "Split": (13, {"split": (1, INT64)}),
    "TopK": (10, {"k": (1, INT64)}),
    **{op: (13 if op == "ReduceSum" else 18, {"axes": (1, INT64)}) for op in sorted(REDUCTIONS)},
    **dict.fromkeys(("Squeeze", "Unsqueeze"), (13, {"axes": (1, INT64)})),
}

HAMMING_BEFORE_29 = {"alpha": float(np.float32(25 / 46)), "beta": float(np.float32(21 / 46))}


class NoSuchFormError(Exception):
    """The other opset cannot express the layer. The text says why."""


@dataclass
class Layer:
    """A copy of one operation on its way to or from an old opset, with the operations that it needs around it."""

    operation: Operation
    opset: int  # the old one
    model_opset: int
    scope: Mapping[str, Known]
    constants: dict[str, Array]
    names: Names
    source_opset: int  # a layer uses nothing that came after it
    is_native: bool = False  # it stands so in a source of that very opset, and so needs no check
    before: list[Operation] = field(default_factory=list)
    after: list[Operation] = field(default_factory=list)

    @property
    def attrs(self) -> dict[str, Any]:
        return self.operation.attrs

    def input(self, position: int) -> str:
        return "".join(self.operation.inputs[position : position + 1])

    def set_input(self, position: int, name: str) -> None:
        self.operation.inputs += [""] * (position + 1 - len(self.operation.inputs))
        self.operation.inputs[position] = name

    def known(self, position: int = 0) -> Known:
        return self.known_as(self.input(position))

    def known_as(self, name: str) -> Known:
        return Known.of(self.constants[name]) if name in self.constants else self.scope.get(name, NOTHING_KNOWN)

    def value(self, position: int) -> Array:
        if (value := self.known(position).value) is None:
            raise NoSuchFormError(f"its input {position} had to be a constant")
        return value

    def rank(self, position: int = 0) -> int:
        if (shape := self.known(position).type.shape) is None:
            raise NoSuchFormError("the rank of its input is not known")
        return len(shape)

    def constant(self, part: str, value: Any, dtype: DType | None = INT64) -> str:
        """Without a type, it takes the first input's."""
        name, wanted = self.names.fresh(f"{self.operation.name}.{part}"), dtype or self.known().type.dtype
        with np.errstate(over="ignore"):
            self.constants[name] = np.asarray(value, dtype or FLOAT32).astype(wanted or FLOAT32)
        return name if wanted else self.precede("CastLike", [name, self.input(0)])

    def precede(self, op: str, inputs: Sequence[str], **attrs: Any) -> str:
        name = self.names.fresh(f"{self.operation.name}/{op}")
        self.before.append(Operation(name, op, list(inputs), [name], attrs))
        return name

    def follow(self, op: str, others: Sequence[str] = (), position: int = 0, **attrs: Any) -> None:
        """Passes an output through one more operation, which takes over its name."""
        outputs, name = self.operation.outputs, self.names.fresh(f"{self.operation.name}/{op}")
        inner = self.names.fresh(f"{outputs[position]}/inner")
        self.after.append(Operation(name, op, [inner, *others], [outputs[position]], attrs))
        outputs[position] = inner


Step = Callable[[Layer], object]


def below(opset: int, step: Step) -> Step:
    return lambda layer: layer.opset < opset and step(layer)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoSuchFormError(otherwise)
