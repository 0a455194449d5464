"""The model: an ONNX graph, its fusion groups and in-place marks, and the decisions behind them."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import onnx_graphsurgeon as gs

from netconv.model.ops.record import Known
from netconv.model.placement import Placement
from netconv.model.records import Decision, Source, SourceLayer
from netconv.model.types import Array, TensorType


@dataclass(eq=False, repr=False)
class Model:
    """A converted network. Make one with `convert` or `load`; its attributes are private.

    Nodes are in execution order and uniquely named. The members of a fused group stay
    ordinary nodes, so that the graph is always plain ONNX.
    """

    graph: gs.Graph
    source_layers: dict[str, SourceLayer] = field(default_factory=dict)
    folded: dict[str, list[str]] = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)
    decisions: list[Decision] = field(default_factory=list)
    source: Source | None = None
    metadata: dict[str, str] = field(default_factory=dict)  # the source's, such as class names
    # The source's types of the outputs. They name dynamic sizes and fill in what inference leaves open.
    declared: dict[str, TensorType] = field(default_factory=dict)
    read_from: tuple[Path, ...] = ()  # the files, resolved
    grown_bytes: int = 0  # by folding constants
    known: dict[str, Known] = field(default_factory=dict)  # of inputs and computed tensors, by `infer_types`

    def __post_init__(self) -> None:
        self._groups: dict[str, list[gs.Node]] = {}
        self._output_names = {tensor.name for tensor in self.graph.outputs}
        self._tensor_names = {tensor.name for tensor in self.tensors()}
        self.tidy()

    @property
    def opset(self) -> int:
        return int(self.graph.opset)

    def tensors(self) -> Iterator[gs.Tensor]:
        """Every tensor once, in order of first appearance."""
        seen = {""}
        operands = (tensor for node in self.graph.nodes for tensor in node.inputs + node.outputs)
        for tensor in itertools.chain(self.graph.inputs, operands, self.graph.outputs):
            if tensor.name not in seen:
                seen.add(tensor.name)
                yield tensor

    def constants(self) -> dict[str, Array]:
        return {tensor.name: tensor.values for tensor in self.tensors() if isinstance(tensor, gs.Constant)}

    def source_names(self, node: gs.Node) -> list[str]:
        """The source layers whose work the node does."""
        return [node.name, *self.folded.get(node.name, ())]

    def position(self, node: gs.Node) -> int:
        return self._positions[node.name]

    def is_output(self, tensor: gs.Tensor) -> bool:
        return tensor.name in self._output_names

    def escape(self, tensor: gs.Tensor, inside: Sequence[gs.Node]) -> str | None:
        """How the value is seen from outside the given nodes, if it is."""
        if self.is_output(tensor):
            return f"{tensor.name!r} is an output of the model"
        names = {node.name for node in inside}
        reader = next((node for node in tensor.outputs if node.name not in names), None)
        return None if reader is None else f"{tensor.name!r} is also read by {reader.name!r}"

    def group(self, node: gs.Node) -> list[gs.Node]:
        """The nodes that run as one kernel with this one, head first."""
        return self._groups.get(node.name, [node])

    def fuse(self, node: gs.Node, followers: Sequence[gs.Node]) -> None:
        """Appends `followers` to the group of `node`."""
        group = [*self.group(node), *followers]
        self._groups.update((member.name, group) for member in group)

    def layers(self) -> list[list[gs.Node]]:
        """The groups in execution order. A group runs where its last member stands."""
        return [group for node in self.graph.nodes if (group := self.group(node))[-1] is node]

    def new_constant(self, name: str, values: Array) -> gs.Constant:
        """A constant under `name`, or a variation of it that is still free."""
        variations = itertools.chain([name], (f"{name}_{number}" for number in itertools.count(1)))
        free = next(variation for variation in variations if variation not in self._tensor_names)
        self._tensor_names.add(free)
        return gs.Constant(free, np.asarray(values))

    def set_constant_input(self, node: gs.Node, position: int, name: str, values: Array) -> None:
        """Gives the node new values at an input, leaving other readers of the old ones as they are."""
        while len(node.inputs) <= position:
            node.inputs.append(gs.Variable.empty())
        old = node.inputs[position]
        if isinstance(old, gs.Constant) and len(old.outputs) == 1 and not self.is_output(old):
            old.values = np.asarray(values)
        else:
            node.inputs[position] = self.new_constant(name, values)

    def absorb(self, node: gs.Node, others: Sequence[gs.Node]) -> None:
        """Removes `others`, whose work `node` now does."""
        for other in others:
            self.folded.setdefault(node.name, []).extend([other.name, *self.folded.pop(other.name, [])])
            detach(other)

    def tidy(self) -> None:
        """Drops detached nodes, and brings the members of each group together."""
        self.graph.nodes = [node for group in self.layers() for node in group if node.outputs]
        self._positions = {node.name: position for position, node in enumerate(self.graph.nodes)}


def detach(node: gs.Node) -> None:
    """Takes a node out of the data flow. `Model.tidy` then drops all such nodes in one sweep."""
    node.inputs.clear()
    node.outputs.clear()


def producer(tensor: gs.Tensor) -> gs.Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def optional_input(node: gs.Node, position: int) -> gs.Tensor | None:
    return node.inputs[position] if position < len(node.inputs) and node.inputs[position].name else None


def constant_value(tensor: gs.Tensor | None) -> Array | None:
    return np.asarray(tensor.values) if isinstance(tensor, gs.Constant) else None


def redirect_readers(old: gs.Tensor, new: gs.Tensor) -> None:
    for reader, count in Counter(old.outputs).items():
        reader.replace_input(old, new, count)
