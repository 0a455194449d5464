"""The model: an ONNX graph, its fusion groups and in-place marks, and the decisions behind them."""

import itertools
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np

from netconv.ir.assembly import execution_order, released
from netconv.ir.fusion import Fusion
from netconv.ir.names import Names
from netconv.ir.node import Constant, Graph, Node, Tensor, Variable
from netconv.ir.operation import Operation, nested
from netconv.ir.ops.record import Known
from netconv.ir.ops.table import VIEWS
from netconv.ir.placement import Placement
from netconv.ir.records import Decision, Source, SourceLayer, TrainingState
from netconv.ir.types import Array, TensorType


@dataclass(eq=False, repr=False)
class Model:
    """A converted network. Make one with `convert` or `load`; its attributes are private.

    Nodes are in execution order and uniquely named. The members of a fused group stay
    ordinary nodes, so that the graph is always plain ONNX.
    """

    graph: Graph
    source_layers: dict[str, SourceLayer] = field(default_factory=dict)
    folded: dict[str, list[str]] = field(default_factory=dict)
    placement: Placement = field(default_factory=Placement)
    decisions: list[Decision] = field(default_factory=list)
    source: Source | None = None
    metadata: dict[str, str] = field(default_factory=dict)  # of the source, such as class names
    domains: dict[str, int] = field(default_factory=dict)  # the version of each domain but the default one
    training_states: dict[str, TrainingState] = field(default_factory=dict)  # by input; only a training step has any
    source_opset: int | None = None
    target_opset: int | None = None  # the opset that an ONNX file is to have, which passes must keep to
    # The source's types of the outputs, and of what opaque layers give. They fill in what inference leaves open.
    declared: dict[str, TensorType] = field(default_factory=dict)
    read_from: tuple[Path, ...] = ()  # the resolved paths of the files that it was read from
    grown_bytes: int = 0  # how much larger the passes have made the constants
    known: dict[str, Known] = field(default_factory=dict)  # of inputs and computed tensors, by `infer_types`
    # In a subgraph: what is known of its inputs, and the constants that are read outside it too.
    captured: dict[str, Known] = field(default_factory=dict)
    shared: Collection[str] = ()

    def __post_init__(self) -> None:
        self._groups: dict[str, list[Node]] = {}
        self._output_names = {tensor.name for tensor in self.graph.outputs}
        self._inserted: dict[Node, list[Node]] = {}  # the new nodes that stand before each old one
        self._is_out_of_order = False
        self.tidy()

    @cached_property
    def names(self) -> Names:
        taken = [*(tensor.name for tensor in self.tensors()), *self.source_layers]
        return Names(taken, map(Operation.of, self.graph.nodes))

    @property
    def opset(self) -> int:
        return self.graph.opset

    def tensors(self) -> Iterator[Tensor]:
        """Yields every tensor once, in order of first appearance."""
        seen = {""}
        operands = (tensor for node in self.graph.nodes for tensor in node.inputs + node.outputs)
        for tensor in itertools.chain(self.graph.inputs, operands, self.graph.outputs):
            if tensor.name not in seen:
                seen.add(tensor.name)
                yield tensor

    def operations(self) -> Iterator[Operation]:
        """Yields every layer, including those inside subgraphs."""
        return nested(map(Operation.of, self.graph.nodes))

    def constants(self) -> dict[str, Array]:
        return {tensor.name: tensor.values for tensor in self.tensors() if isinstance(tensor, Constant)}

    def source_names(self, node: Node) -> list[str]:
        """Lists the source layers whose work the node does."""
        return [node.name, *self.folded.get(node.name, ())]

    def source_layer(self, node: Node) -> str:
        """Returns the node's name or, if a pass added it, the name of the layer that it came from."""
        return next((name for name in self.source_names(node) if name in self.source_layers), node.name)

    def layers_rewritten_by(self, pass_name: str) -> list[str]:
        """Lists the source layers to which a pass was applied."""
        applied = (made for made in self.decisions if made.pass_name == pass_name and made.outcome == "applied")
        return [name for decision in applied for name in decision.layers]

    def position(self, node: Node) -> int:
        return self._positions[node.name]

    def is_output(self, tensor: Tensor) -> bool:
        return tensor.name in self._output_names

    def readers(self, tensor: Tensor) -> int:
        """Counts how often the value is read, also as an output or outside a subgraph."""
        count = len(tensor.outputs)
        if self.is_output(tensor):
            count += 1
        if tensor.name in self.shared:
            count += 1
        return count

    def escape(self, tensor: Tensor, inside: Collection[Node]) -> str | None:
        """Says how the value is read outside the given nodes, or returns None if it is not."""
        if self.is_output(tensor):
            return f"{tensor.name!r} is an output of the model"
        reader = next((node for node in tensor.outputs if node not in inside), None)
        return None if reader is None else f"{tensor.name!r} is also read by {reader.name!r}"

    def group(self, node: Node) -> list[Node]:
        """Returns the members of the node's fused group in order, or the node alone."""
        return self._groups.get(node.name, [node])

    def fuse(self, members: Sequence[Node], fusion: Fusion) -> None:
        """Makes one group of the nodes. They must include all members of any group that they are in already."""
        group = list(members)
        for member in group:
            member.fusion = fusion
            self._groups[member.name] = group

    def unfuse(self) -> None:
        """Dissolves all groups."""
        self._groups = {}
        for node in self.graph.nodes:
            node.fusion = None

    def layers(self) -> list[list[Node]]:
        """Lists the groups in execution order. A group runs where its last member stands."""
        return [group for node in self.graph.nodes if (group := self.group(node))[-1] is node]

    def all_layers(self) -> Iterator[list[Operation]]:
        """Yields every group, with those of a subgraph before the layer that holds it. They all name a tensor alike."""
        return _with_inner([Operation.of(node) for node in group] for group in self.layers())

    def new_constant(self, name: str, values: Array) -> Constant:
        """Makes a constant under `name`, or under a variation of it that is still free."""
        return Constant(self.names.fresh(name), np.asarray(values))

    def set_constant_input(self, node: Node, position: int, name: str, values: Array) -> None:
        """Gives the node new values at an input, leaving other readers of the old ones as they are."""
        while len(node.inputs) <= position:
            node.inputs.append(Variable(""))
        old = node.inputs[position]
        if isinstance(old, Constant) and self.readers(old) == 1:
            old.values = np.asarray(values)
        else:
            node.inputs[position] = self.new_constant(name, values)

    def absorb(self, node: Node, others: Sequence[Node]) -> None:
        """Removes `others`, whose work `node` now does."""
        for other in others:
            self.folded.setdefault(node.name, []).extend([other.name, *self.folded.pop(other.name, [])])
            detach(other)

    def settle(self, nodes: Sequence[Node], anchor: Node) -> None:
        """Takes in nodes that are new or rewired. New ones stand before `anchor`, until `tidy` finds their place."""
        for node in nodes:
            if self._positions.setdefault(node.name, -1) < 0:
                self._inserted.setdefault(anchor, []).append(node)
                self._positions[node.name] = self.position(anchor)
                self._is_out_of_order = True
        for node in nodes:
            writers = [writer for tensor in node.inputs for writer in tensor.inputs]
            readers = [reader for tensor in node.outputs for reader in tensor.outputs]
            self._is_out_of_order |= any(self.position(writer) > self.position(node) for writer in writers)
            self._is_out_of_order |= any(self.position(reader) < self.position(node) for reader in readers)

    def tidy(self) -> None:
        """Drops detached nodes, places new ones, and brings the members of each group together."""
        if self._is_out_of_order:
            nodes = [node for old in self.graph.nodes for node in (*self._inserted.pop(old, ()), old) if node.outputs]
            nodes += [node for added in self._inserted.values() for node in added if node.outputs]
            order = execution_order([(op.name, op.inputs, op.outputs) for op in map(Operation.of, nodes)])
            self.graph.nodes = [nodes[index] for index in order]
            self._inserted = {}
            self._is_out_of_order = False
        self.graph.nodes = [node for group in self.layers() for node in group if node.outputs]
        self._positions = {node.name: position for position, node in enumerate(self.graph.nodes)}


def _with_inner(groups: Iterable[list[Operation]]) -> Iterator[list[Operation]]:
    for group in groups:
        for body in (body for operation in group for body in released(operation).subgraphs.values()):
            yield from _with_inner(body.layers())
        yield group


def detach(node: Node) -> None:
    """Takes a node out of the data flow. `Model.tidy` then drops all such nodes in one sweep."""
    node.inferred = None
    node.inputs.clear()
    node.outputs.clear()


def producer(tensor: Tensor) -> Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def readers_behind_views(tensor: Tensor) -> Iterator[Node]:
    """Yields the layers other than views that read the tensor, or a view of it."""
    pending = list(tensor.outputs)
    while pending:
        if (reader := pending.pop()).op in VIEWS:
            pending += [node for result in reader.outputs for node in result.outputs]
        else:
            yield reader


def optional_input(node: Node, position: int) -> Tensor | None:
    return node.inputs[position] if position < len(node.inputs) and node.inputs[position].name else None


def constant_value(tensor: Tensor | None) -> Array | None:
    return np.asarray(tensor.values) if isinstance(tensor, Constant) else None


def values_of(tensor: Tensor) -> Array:
    """Returns the values of a tensor that is known to be constant."""
    assert isinstance(tensor, Constant)
    return tensor.values


def redirect_readers(old: Tensor, new: Tensor) -> None:
    for reader, count in Counter(old.outputs).items():
        reader.replace_input(old, new, count)
