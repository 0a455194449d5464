"""The patch builder: a pass describes new nodes and what they replace, and the builder edits the graph."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model, detach, producer, redirect_readers
from netconv.ir.inference import infer_operation, known_of, set_known
from netconv.ir.node import Constant, Node, Tensor, Variable
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Known
from netconv.ir.types import contradict


@dataclass(eq=False)
class _Addition:
    op: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    attrs: dict[str, Any]
    name: str | None = None  # without one, it is named after the layer that it comes from


@dataclass(eq=False)
class Patch:
    """A replacement for some layers. Nothing changes until netconv applies it.

    All of `layers` are removed, except those in `keeps`. So each of their outputs must be replaced, or be read by
    them alone; otherwise the patch is declined.
    """

    layers: Sequence[Node]
    reason: str = ""
    keeps: Sequence[Node] = ()
    _additions: list[_Addition] = field(default_factory=list, init=False)
    _constants: list[tuple[Constant, Tensor | None]] = field(default_factory=list, init=False)
    _replacements: list[tuple[Tensor, Tensor]] = field(default_factory=list, init=False)

    def constant(self, name: str, values: ArrayLike, *, instead_of: Tensor | None = None) -> Tensor:
        """A new constant. It takes the name of the one that it stands `instead_of`, if nothing else reads that."""
        self._constants.append((Constant(name, np.asarray(values)), instead_of))
        return self._constants[-1][0]

    def add(
        self,
        op: str,
        inputs: Iterable[Tensor | None],
        attrs: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
    ) -> Tensor:
        """A new node, and its output. None omits an optional input. `name` is that of a layer that is removed."""
        return self.add_with_outputs(op, inputs, attrs, [""], name=name)[0]

    def add_with_outputs(
        self,
        op: str,
        inputs: Iterable[Tensor | None],
        attrs: Mapping[str, Any] | None,
        outputs: Sequence[str | None],
        *,
        name: str | None = None,
    ) -> list[Tensor]:
        """`outputs` has a name for each that is free, "" to have one chosen, or None to omit it."""
        results: list[Tensor] = [Variable("" if given is None else given or _UNNAMED) for given in outputs]
        read = [Variable("") if tensor is None else tensor for tensor in inputs]
        self._additions.append(_Addition(op, read, results, dict(attrs or {}), name))
        return results

    def replace(self, old: Tensor, new: Tensor) -> "Patch":
        """Whatever reads `old`, an output of one of the layers, gets the value of `new`. Returns the patch."""
        self._replacements.append((old, new))
        return self


_UNNAMED = "\0"


def removed_layers(patch: Patch) -> list[Node]:
    return [layer for layer in patch.layers if layer not in patch.keeps]


def vanishing(patch: Patch) -> list[Tensor]:
    replaced = {id(old) for old, _ in patch._replacements}
    return [t for layer in removed_layers(patch) for t in layer.outputs if t.name and id(t) not in replaced]


class Application:
    """One patch on its way into a model. Making one checks the patch, and changes nothing."""

    def __init__(self, model: Model, patch: Patch) -> None:
        self._model, self._patch, self._removed = model, patch, removed_layers(patch)
        self._known: dict[int, Known] = {}  # of the new nodes' outputs
        self.obstacle: str | None = None
        for addition in patch._additions:
            self._infer(addition)
        for old, new in patch._replacements:
            before, after = self._known_of(old).type, self._known_of(new).type
            if producer(old) not in self._removed:
                raise NetconvError(f"it replaces {old.name!r}, which none of the layers that it removes writes.")
            if contradict(before, after):
                raise NetconvError(f"it would turn {old.name!r} from {before} into {after}.")

    def _known_of(self, tensor: Tensor) -> Known:
        return self._known.get(id(tensor)) or known_of(self._model, tensor)

    def _infer(self, addition: _Addition) -> None:
        model, name = self._model, addition.name or self._patch.layers[-1].name
        if gone := [t.name for t in addition.inputs if t.inputs and t.inputs[0] in self._removed]:
            raise NetconvError(f"its new {addition.op} reads {gone[0]!r}, which it removes.")
        names = [tensor.name and f"{name}:{position}" for position, tensor in enumerate(addition.inputs)]
        outputs = [tensor.name and f"{id(tensor)}" for tensor in addition.outputs]
        operation = Operation(name, addition.op, names, outputs, addition.attrs)
        inputs = [self._known_of(tensor) if tensor.name else None for tensor in addition.inputs]
        operation.check(model.opset)
        self._known.update(zip(map(id, addition.outputs), infer_operation(operation, model.opset, inputs), strict=True))
        if model.target_opset and self._is_new(addition):
            from netconv.ir.opsets.downgrading import obstacle_in_opset  # few conversions need it

            opsets = model.opset, model.target_opset, model.source_opset or model.opset
            self.obstacle = self.obstacle or obstacle_in_opset(operation, inputs, *opsets)

    def _is_new(self, addition: _Addition) -> bool:
        """A layer that only moves out of a branch is as expressible as it was."""
        return addition.name is None or any(layer.name == addition.name for layer in self._removed)

    def apply(self, *, folds: bool) -> None:
        """With `folds`, the layers that are removed count as folded into the one that takes their place."""
        model, patch = self._model, self._patch
        heirs = self._heirs()
        origins = [name for layer in self._removed for name in model.source_names(layer)]
        read = {id(t): (t, t.values) for layer in self._removed for t in layer.inputs if isinstance(t, Constant)}
        for layer in self._removed:
            detach(layer)
        # What is new takes over the very tensor that it replaces, so that keeps its name and readers.
        tensors: dict[int, Tensor] = {}
        is_new = {*self._known, *(id(new) for new, _ in patch._constants)}
        forwarded = [
            (old, new)
            for old, new in patch._replacements
            if id(new) not in is_new or tensors.setdefault(id(new), old) is not old
        ]
        for new, old in patch._constants:
            tensors[id(new)] = (
                tensors[id(new)].to_constant(new.values) if id(new) in tensors else self._constant(new, old)
            )
        nodes = [self._node(addition, heirs.get(addition), tensors, origins) for addition in patch._additions]
        nodes += filter(None, (self._forward(old, new, tensors, origins) for old, new in forwarded))
        if folds and heirs:
            model.absorb(next(iter(heirs.values())), [layer for layer in self._removed if not layer.outputs])
        model.settle(nodes, max(patch.layers, key=model.position))
        freed = (values for tensor, values in read.values() if tensor.values is not values or not model.readers(tensor))
        model.grown_bytes += sum(new.values.nbytes for new, _ in patch._constants) - sum(old.nbytes for old in freed)

    def _heirs(self) -> dict[_Addition, Node]:
        """A new node takes the place of the layer whose name it asks for, or else whose output it replaces."""
        free = {layer.name: layer for layer in self._removed}
        heirs = {new: free.pop(new.name) for new in self._patch._additions if new.name in free}
        writers = {id(new): old.inputs[0].name for old, new in self._patch._replacements}
        for addition in self._patch._additions:
            if addition.name is None and (name := writers.get(id(addition.outputs[0]))) in free:
                heirs[addition] = free.pop(name)
        return heirs

    def _constant(self, new: Constant, old: Tensor | None) -> Tensor:
        is_read = any(tensor is old for addition in self._patch._additions for tensor in addition.inputs)
        if isinstance(old, Constant) and not is_read and self._model.readers(old) == 0:
            old.values = new.values
            return old
        return self._model.new_constant(new.name, new.values)

    def _node(self, addition: _Addition, heir: Node | None, tensors: dict[int, Tensor], origins: list[str]) -> Node:
        model = self._model
        node = heir or self._new_node(addition.op, addition.name, origins)
        for tensor in addition.outputs:
            if tensor.name and id(tensor) not in tensors:
                tensor.name = model.names.fresh(f"{node.name}:0") if tensor.name == _UNNAMED else tensor.name
                tensors[id(tensor)] = tensor
        node.op, node.attrs = addition.op, addition.attrs
        node.inputs, node.outputs = (
            [tensors.get(id(t), t) for t in side] for side in (addition.inputs, addition.outputs)
        )
        for pending, tensor in zip(addition.outputs, node.outputs, strict=True):
            if tensor is pending and tensor.name:
                set_known(model, tensor, self._known[id(pending)])
        return node

    def _new_node(self, op: str, name: str | None, origins: list[str]) -> Node:
        if name not in self._model.source_layers:
            name = self._model.names.fresh(name or f"{origins[0]}/{op}")
            self._model.folded[name] = list(origins)
        assert name is not None
        return Node(op, name, {}, [], [])

    def _forward(self, old: Tensor, given: Tensor, tensors: dict[int, Tensor], origins: list[str]) -> Node | None:
        """An output of the model keeps its name. Its new writer takes that over, or else an Identity does."""
        model, new = self._model, tensors.get(id(given), given)
        if not model.is_output(old):
            redirect_readers(old, new)
        elif (writer := producer(new)) and not model.is_output(new):
            redirect_readers(new, old)
            writer.outputs[next(p for p, tensor in enumerate(writer.outputs) if tensor is new)] = tensors[id(given)] = (
                old
            )
            model.settle([writer], writer)
        else:
            node = self._new_node("Identity", None, origins)
            node.inputs, node.outputs = [new], [old]
            return node
        return None
