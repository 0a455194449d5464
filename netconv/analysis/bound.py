"""A model at given input shapes: tensors with exact shapes, and the steps that compute them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from netconv.analysis.dependence import Origin as Origin
from netconv.analysis.partition.graph import Segment
from netconv.analysis.tables import Tables
from netconv.ir.node import Constant, Node
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Call, Known
from netconv.ir.ops.table import record_of
from netconv.ir.rules import specialize_known
from netconv.ir.types import SMALL_TENSOR, UNKNOWN, Array, DType, Shape, TensorType


@dataclass(eq=False)
class BoundTensor:
    name: str
    dtype: DType
    shape: Shape
    origin: Origin
    producer: "Step | None" = field(default=None, repr=False)
    weights: Constant | None = None  # read only when needed, as they may have to be unpacked
    evaluated: Known | None = None  # with `sizes` in place of a value, if that follows sizes that vary
    order: Shape | None = None  # of an input's axes in memory, if that is not C's

    @property
    def is_known(self) -> bool:
        return self.weights is not None or self.evaluated is not None

    @property
    def value(self) -> Array | None:
        """The tensor's value, if the host has it. Reading it specializes any sizes that it follows."""
        if self.weights:
            return self.weights.values
        return specialize_known(self.evaluated).value if self.evaluated else None

    def known(self, *, in_full: bool = True) -> Known:
        """What is known of the tensor. Without `in_full`, large weights stay unread, as shape rules need none."""
        if self.weights and (in_full or self.size <= SMALL_TENSOR):
            return Known.of(self.weights.values)
        return self.evaluated or Known(TensorType(self.dtype, self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_constant(self) -> bool:
        """Whether the host has computed it. An input that decides a shape has a value too, but is not constant."""
        return self.is_known and self.origin <= Origin.SHAPES


@dataclass(eq=False)
class Step:
    """One operation, with its tensors bound."""

    operation: Operation
    attrs: Mapping[str, Any]  # with ONNX's defaults
    inputs: list[BoundTensor | None]
    outputs: list[BoundTensor | None] = field(default_factory=list)
    # In a branch: the layer that it computes, and the first layer of that one's fused group.
    inner: tuple[Operation, Operation] | None = None
    key: Sequence[int] = ()  # of a random operator's draws, in this run

    @property
    def op(self) -> str:
        return self.operation.op

    @property
    def result(self) -> BoundTensor:
        """The first output."""
        assert self.outputs[0] is not None
        return self.outputs[0]

    def input(self, position: int) -> BoundTensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def output(self, position: int) -> BoundTensor | None:
        return self.outputs[position] if position < len(self.outputs) else None

    def value(self, position: int) -> Array | None:
        """The value of a structural input, or None if it is omitted."""
        tensor = self.input(position)
        return None if tensor is None else tensor.value

    def integers(self, position: int) -> list[int]:
        """A structural input as a list, which is empty if the input is omitted."""
        return Call(self.op, self.attrs, self.known_inputs(in_full=False), ()).integers(position)

    def known_inputs(self, *, in_full: bool = True) -> list[Known | None]:
        structural = record_of(self.op).structural
        return [t.known(in_full=in_full or p in structural) if t else None for p, t in enumerate(self.inputs)]

    def call(self) -> Call:
        outputs = [TensorType.of(tensor) if tensor else UNKNOWN for tensor in self.outputs]
        return Call(self.op, self.attrs, self.known_inputs(), outputs)

    def data_inputs(self) -> list[BoundTensor]:
        structural = record_of(self.op).structural
        return [t for position, t in enumerate(self.inputs) if t is not None and position not in structural]


@dataclass
class Binding:
    """One segment at given input shapes."""

    segment: Segment
    tensors: dict[str, BoundTensor]
    groups: list[list[tuple[Operation, list[Step]]]]  # as the segment has them
    tables: Tables

    @cached_property
    def steps(self) -> dict[str, list[Step]]:
        """The steps of each node, by the node's name."""
        return {operation.name: steps for group in self.groups for operation, steps in group}

    def call(self, node: Node, opset: int) -> Call:
        """The node as its operator's rules see it. Constants that are newer than the binding count too."""
        inputs = [
            Known.of(t.values) if isinstance(t, Constant) else b.known() if (b := self.tensors.get(t.name)) else None
            for t in node.inputs
        ]
        outputs = [TensorType.of(self.tensors[tensor.name]) if tensor.name else UNKNOWN for tensor in node.outputs]
        return Call(node.op, Operation.of(node).attributes(opset), inputs, outputs)
