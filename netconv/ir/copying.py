"""Copies of a model that can be changed without changing the original. Arrays are shared, as nothing writes to them."""

import copy
from enum import Enum
from typing import Any, TypeVar

import numpy as np

from netconv.ir.assembly import assemble
from netconv.ir.graph import Model
from netconv.ir.node import Constant, Graph, Node
from netconv.ir.operation import Operation
from netconv.ir.types import TensorType

_Part = TypeVar("_Part")

_NOT_COPIED = ("nodes", "inputs", "outputs", "inferred")
_PLAIN = frozenset({str, int, float, bool, type(None)})  # most of what a model consists of


def copy_model(model: Model) -> Model:
    """Copies a model with its groups, placement, decisions and all else, which then refer to the new nodes."""
    return _Copier(model).copy(model)


def copy_graph(model: Model) -> Graph:
    """Copies only the model's nodes and tensors. The new nodes are in no fused group."""
    graph = _Copier(model).copy(model.graph)
    for node in graph.nodes:
        node.fusion = None
    return graph


class _Copier:
    """Copies a model's parts. `copy.deepcopy` would copy the weights, and overflow the stack along the data flow."""

    def __init__(self, model: Model) -> None:
        old = model.graph
        inputs, outputs = ({t.name: TensorType.of(t) for t in side} for side in (old.inputs, old.outputs))
        constants = {t.name: np.empty(0) for t in model.tensors() if isinstance(t, Constant)}  # filled in below
        new = assemble(model.opset, inputs, outputs, constants, list(map(Operation.of, old.nodes)))
        nodes = {node.name: node for node in new.nodes}
        new.nodes = [nodes[node.name] for node in old.nodes]
        pairs: dict[int, tuple[Any, Any]] = {}
        holders: list[tuple[Any, Any]] = [(old, new), *zip(old.nodes, new.nodes, strict=True)]
        for original, twin in holders:
            tensors = zip([*original.inputs, *original.outputs], [*twin.inputs, *twin.outputs], strict=True)
            pairs |= {id(pair[0]): pair for pair in [(original, twin), *tensors]}
        self._copies: dict[int, Any] = {key: twin for key, (_, twin) in pairs.items()}
        for original, twin in pairs.values():
            twin.__class__ = type(original)  # a constant may be packed
            vars(twin).update(
                {name: self.copy(part) for name, part in vars(original).items() if name not in _NOT_COPIED}
            )

    def copy(self, value: _Part) -> _Part:
        """Copies a part once, so that what was shared stays shared, such as the list of a group's members."""
        if type(value) in _PLAIN:
            return value
        if id(value) not in self._copies:
            self._copies[id(value)] = self._rebuilt(value)
        twin: _Part = self._copies[id(value)]
        return twin

    def _rebuilt(self, value: Any) -> Any:
        if type(value) in (list, tuple, set):
            return type(value)(map(self.copy, value))
        if isinstance(value, dict):
            twin = copy.copy(value)  # keeps a defaultdict's factory
            twin.update({key: self.copy(part) for key, part in value.items()})
            return twin
        # A node that is not yet copied has left the graph, and nothing changes it any more.
        is_ours = type(value).__module__.startswith("netconv.") and not isinstance(value, Enum | Node)
        if not is_ours or not hasattr(value, "__dict__"):
            return value
        twin = copy.copy(value)
        vars(twin).update({name: self.copy(part) for name, part in vars(value).items()})
        return twin
