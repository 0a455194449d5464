"""The one builder of new nodes. Patches, opset changes, decompositions and gradients all extend it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from netconv.ir.inference import infer_in_scope
from netconv.ir.names import Names
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Known
from netconv.ir.types import FLOAT32, INT64, Array

T = TypeVar("T")
# Numbers that stand among a node's inputs, and become a constant.
Numbers = int | float | list[int] | tuple[int, ...]


@dataclass(frozen=True)
class TypeScope:
    """Where a builder infers the type of each new tensor, from those that are known already."""

    opset: int
    known: MutableMapping[str, Known]


class NodeBuilder(ABC, Generic[T]):
    """Collects new operations in execution order, with the constants that they read.

    `T` is how its users refer to a tensor. A subclass may change how nodes and their outputs are named.
    """

    def __init__(
        self,
        prefix: str = "",
        names: Names | None = None,
        constants: dict[str, Array] | None = None,
        types: TypeScope | None = None,
    ) -> None:
        self.prefix = prefix  # of new names
        self.names = Names(()) if names is None else names
        self.constants = {} if constants is None else constants
        self.operations: list[Operation] = []
        self._type_scope = types

    @abstractmethod
    def tensor(self, name: str) -> T:
        """Returns the tensor that the operations know by this name."""

    @abstractmethod
    def name_of(self, tensor: T) -> str:
        """Returns the name by which the operations know this tensor."""

    def add(self, op: str, *inputs: T | Numbers | None, **attrs: Any) -> T:
        """Adds a node with one output, and returns that. An input of None is omitted."""
        return self.add_several(1, op, *inputs, **attrs)[0]

    def add_several(self, count: int, op: str, *inputs: T | Numbers | None, **attrs: Any) -> list[T]:
        """Adds a node with `count` outputs, and returns them."""
        return self.add_node(op, [self.operand(given) for given in inputs], attrs, [""] * count)

    def add_node(
        self,
        op: str,
        inputs: Iterable[T | None],
        attrs: Mapping[str, Any],
        outputs: Sequence[str | None] = ("",),
        name: str | None = None,
    ) -> list[T]:
        """Adds a node, and returns its outputs. `outputs` has a name for each, "" to choose one, or None to omit it."""
        name = name or self.node_name(op)
        read = ["" if tensor is None else self.name_of(tensor) for tensor in inputs]
        written = ["" if given is None else given or self.output_name(name, p) for p, given in enumerate(outputs)]
        self.record(Operation(name, op, read, written, dict(attrs)))
        return [self.tensor(output) for output in written]

    def add_constant(self, name: str, values: Array) -> T:
        """Adds a constant under this name, or under a variation of it that is still free."""
        name = self.fresh_name(name)
        self.constants[name] = values
        if self._type_scope:
            self._type_scope.known[name] = Known.of(values)
        return self.tensor(name)

    def record(self, operation: Operation) -> None:
        """Appends an operation whose names are all chosen."""
        if self._type_scope:
            infer_in_scope(operation, self._type_scope.opset, self._type_scope.known)
        self.operations.append(operation)

    def operand(self, given: T | Numbers | None) -> T | None:
        """Turns a float into a float32 constant, and an integer or a list into an int64 one."""
        if isinstance(given, int | float | list | tuple):
            values = np.array(given, FLOAT32 if isinstance(given, float) else INT64)
            return self.add_constant(f"{self.prefix}/number", values)
        return given

    def fresh_name(self, wanted: str) -> str:
        return self.names.fresh(wanted)

    def node_name(self, op: str) -> str:
        return self.fresh_name(f"{self.prefix}/{op.rpartition('.')[2]}")

    def output_name(self, node: str, position: int) -> str:
        return self.fresh_name(f"{node}:{position}")


class NameBuilder(NodeBuilder[str]):
    """A builder whose users refer to tensors by their names."""

    def tensor(self, name: str) -> str:
        return name

    def name_of(self, tensor: str) -> str:
        return tensor
