"""The nodes and tensors that passes see. They are onnx-graphsurgeon's, which declares no types for them."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, cast

import numpy as np
import onnx_graphsurgeon as gs

from netconv.ir.fusion import Fusion
from netconv.ir.ops.record import Known
from netconv.ir.types import Array, Dimensions, DType, Shape

if TYPE_CHECKING:

    class Tensor:
        """A value in the graph. An omitted optional input or output has an empty name."""

        name: str
        dtype: DType | None
        shape: Dimensions | None
        container: bytes  # as in TensorType, and only set where there is one
        inputs: list["Node"]  # the node that writes it, if one does
        outputs: list["Node"]  # its readers, once for each time that they read it

    class Variable(Tensor):
        def __init__(self, name: str, dtype: DType | None = None, shape: Dimensions | None = None) -> None: ...

    class Constant(Tensor):
        dtype: DType
        shape: Shape
        values: Array

        def __init__(self, name: str, values: Array) -> None: ...
else:
    Tensor, Variable, Constant = gs.Tensor, gs.Variable, gs.Constant


@dataclass(frozen=True)
class Packed:
    """Weights that exist only in another form, such as the order in which a kernel reads them."""

    shape: Shape
    dtype: DType
    unpack: Callable[[], Array]

    @property
    def nbytes(self) -> int:
        """The size of the unpacked array."""
        return math.prod(self.shape) * self.dtype.itemsize


Stored = Array | Packed  # what a constant holds


def unpacked(stored: Stored) -> Array:
    return stored.unpack() if isinstance(stored, Packed) else stored


class _PackedConstant(gs.Constant):  # type: ignore[misc]
    """A constant that unpacks its values at each use. graphsurgeon's own lazy values would stay in memory."""

    values = property(lambda self: unpacked(self._values), gs.Constant.values.fset)


def keep_packed(constant: Any, unpack: Callable[[], Array]) -> None:
    """Drops a constant's array. The constant calls `unpack` whenever its values are asked for."""
    set_stored_values(constant, Packed(constant.shape, constant.dtype, unpack))


def stored_values(constant: Any) -> Stored:
    """Returns the constant's array or its packed form, without unpacking it."""
    return cast("Stored", constant._values)


def set_stored_values(constant: Any, stored: Stored) -> None:
    """Gives the constant an array or a packed form, such as `stored_values` returns."""
    if isinstance(stored, Packed):
        constant.__class__ = _PackedConstant
    constant.values = stored


def make_constant(name: str, stored: Stored) -> Constant:
    constant = Constant(name, np.empty(0))
    set_stored_values(constant, stored)
    return constant


def turn_into_constant(tensor: Any, stored: Stored) -> None:
    """Makes a computed tensor a constant, which keeps its name and its readers."""
    set_stored_values(tensor.to_constant(stored), stored)


def constant_like(other: Constant) -> Constant:
    """Makes a constant with the same name and stored values, for another graph."""
    return make_constant(other.name, stored_values(other))


def lazy_constant(name: str, shape: Shape, dtype: DType, compute: Callable[[], Array]) -> Constant:
    """Makes a constant that takes memory only while its values are in use."""
    return make_constant(name, Packed(shape, dtype, compute))


def break_cycles(constant: Any) -> None:
    """Lets a constant that has left the graph be freed at once, and not when the garbage collector next runs."""
    constant.inputs.parent_obj = constant.outputs.parent_obj = None


class Node(gs.Node):  # type: ignore[misc]
    """A layer in the graph. Changing its `inputs` or `outputs` updates those tensors too."""

    op: str  # `domain.Name` outside ONNX's default domain
    name: str
    attrs: dict[str, Any]  # without ONNX's defaults
    inputs: list[Tensor]
    outputs: list[Tensor]
    fusion: Fusion | None = None  # of the fused group that it is in
    inferred: tuple[object, list[Known], object] | None = None  # the last inference: its key, its result and its inputs

    # graphsurgeon finds a node among a tensor's readers with `==`, which would compare all that both nodes hold.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __init__(
        self, op: str, name: str, attrs: dict[str, Any], inputs: Sequence[Tensor], outputs: Sequence[Tensor]
    ) -> None:
        super().__init__(op, name, attrs, inputs, outputs)
        # The positions of each input. Any pass may have changed them since, so they are checked before use.
        self._last_seen: dict[str, list[int]] = defaultdict(list)

    def replace_input(self, old: Tensor, new: Tensor, count: int) -> None:
        """Reads `new` at each of the `count` positions where it reads `old`. A wide node is searched only once."""
        positions = {p for p in self._last_seen.pop(old.name, ()) if p < len(self.inputs) and self.inputs[p] is old}
        if len(positions) < count:
            self._last_seen.clear()
            for position, tensor in enumerate(self.inputs):
                self._last_seen[tensor.name].append(position)
            positions = {p for p in self._last_seen.pop(old.name) if self.inputs[p] is old}
        for position in positions:
            self.inputs[position] = new
        self._last_seen[new.name] += positions


@dataclass(eq=False)
class Graph:
    nodes: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    opset: int
