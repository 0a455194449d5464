"""What upgrading and downgrading the opset share: the attributes that became inputs, and the editor of one layer."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from netconv.ir.builder import NameBuilder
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
    """The other opset cannot express a layer. The message says why."""


@dataclass
class LayerEditor(NameBuilder):
    """Edits a copy of one operation on its way to or from an old opset, and builds the nodes that it needs around it.

    `add` puts a node before the operation, and `follow` puts one after it.
    """

    operation: Operation
    opset: int  # the old one
    model_opset: int
    scope: Mapping[str, Known]
    constants: dict[str, Array]
    names: Names
    source_opset: int  # no layer uses a feature of a later opset
    is_native: bool = False  # whether a source of the old opset has the layer in this form, so that it needs no check
    after: list[Operation] = field(default_factory=list)

    def __post_init__(self) -> None:
        super().__init__(self.operation.name, self.names, self.constants)

    @property
    def before(self) -> list[Operation]:
        return self.operations

    def output_name(self, node: str, position: int) -> str:
        return node

    @property
    def attrs(self) -> dict[str, Any]:
        return self.operation.attrs

    def input(self, position: int) -> str:
        """Returns the name of an input, or "" if it is omitted."""
        return self.operation.inputs[position] if position < len(self.operation.inputs) else ""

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
        """Adds a constant that is named after the layer. Without a `dtype`, it gets the type of the first input."""
        wanted = dtype or self.known().type.dtype
        with np.errstate(over="ignore"):
            values = np.asarray(value, dtype or FLOAT32).astype(wanted or FLOAT32)
        name = self.add_constant(f"{self.prefix}.{part}", values)
        return name if wanted else self.add("CastLike", name, self.input(0))

    def follow(self, op: str, others: Sequence[str] = (), position: int = 0, **attrs: Any) -> None:
        """Passes an output through one more operation, which takes over its name."""
        outputs = self.operation.outputs
        name = self.node_name(op)
        inner = self.fresh_name(f"{outputs[position]}/inner")
        self.after.append(Operation(name, op, [inner, *others], [outputs[position]], attrs))
        outputs[position] = inner


Edit = Callable[[LayerEditor], object]


def below(opset: int, edit: Edit) -> Edit:
    """Limits an edit to the opsets below the given one."""
    return lambda layer: layer.opset < opset and edit(layer)


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise NoSuchFormError(otherwise)
