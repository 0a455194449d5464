"""A model as segments, which run without waiting for the host, and the control layers between them."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Self

from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.types import TensorType


@dataclass(frozen=True, eq=False)
class Segment:
    """Layers whose shapes all follow from the shapes of their inputs, and from the values of a few short ones."""

    groups: Sequence[Sequence[Operation]]  # fused, in order
    inputs: Sequence[str]
    outputs: Sequence[str]
    measured: Collection[str] = ()  # further outputs, of which only the shape is wanted
    dense: Collection[str] = ()  # outputs that must lie in C order
    scope: str = ""  # tells a body's tensors from those of any other
    is_whole: bool = False  # it is all of the model
    to_host: Collection[str] = ()  # outputs that only the caller reads
    states: Mapping[str, str] = field(default_factory=dict)  # by a state's input: the output that is its next value

    @classmethod
    def whole(cls, model: Model) -> Self:
        inputs, outputs = ([tensor.name for tensor in side] for side in (model.graph.inputs, model.graph.outputs))
        groups = [list(map(Operation.of, group)) for group in model.layers()]
        return cls(groups, inputs, outputs, dense=frozenset(outputs), is_whole=True, to_host=frozenset(outputs))


@dataclass(frozen=True, eq=False)
class Control:
    """A branch, a loop, or a step on a sequence. The host directs it, and computes nothing."""

    operation: Operation  # with its own inputs alone
    bodies: Mapping[str, "PartitionedGraph"]


@dataclass(frozen=True, eq=False)
class PartitionedGraph:
    parts: Sequence[Segment | Control]
    inputs: Sequence[str]  # all that it reads and does not compute, but for weights
    outputs: Sequence[str]
    output_types: Sequence[TensorType]  # as far as they are known
