"""Checks a patch against a model, names what it adds, and edits the graph."""

from dataclasses import replace

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model, detach, producer, redirect_readers
from netconv.ir.inference import infer_operation, known_of, known_without_weights, set_known
from netconv.ir.node import (
    Constant,
    Node,
    Tensor,
    break_cycles,
    make_constant,
    set_stored_values,
    stored_values,
    turn_into_constant,
)
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Known
from netconv.ir.patch import UNNAMED, Patch, removed_layers
from netconv.ir.types import contradict


class Application:
    """One patch on its way into a model. Making one checks the patch, and changes nothing."""

    def __init__(self, model: Model, patch: Patch) -> None:
        self._model = model
        self._patch = patch
        self._builder = patch.builder
        self._removed = dict.fromkeys(removed_layers(patch))  # an ordered set
        self._removed_names = {layer.name for layer in self._removed}
        self._origins = [name for layer in self._removed for name in model.source_names(layer)]
        self._known: dict[int, Known] = {}  # by the id of each new node's output
        self._placed: dict[int, Tensor] = {}  # by the id of each new tensor: the one that stands for it in the graph
        self.obstacle: str | None = None  # why the target opset cannot express the patch
        for operation in self._builder.operations:
            self._infer(operation)
        for old, new in patch.replacements:
            before, after = self._known_of(old).type, self._known_of(new).type
            if producer(old) not in self._removed:
                raise NetconvError(f"it replaces {old.name!r}, which none of the layers that it removes writes.")
            if contradict(before, after):
                raise NetconvError(f"it would turn {old.name!r} from {before} into {after}.")

    def _known_of(self, tensor: Tensor) -> Known:
        return self._known.get(id(tensor)) or known_without_weights(self._model, tensor)

    def _infer(self, added: Operation) -> None:
        model = self._model
        read = self._builder.inputs_of(added)
        if gone := [tensor.name for tensor in read if producer(tensor) in self._removed]:
            raise NetconvError(f"its new {added.op} reads {gone[0]!r}, which it removes.")
        name = added.name or self._patch.layers[-1].name
        written = self._builder.outputs_of(added)
        operation = replace(
            added,
            name=name,
            inputs=[f"{name}:{position}" if tensor.name else "" for position, tensor in enumerate(read)],
            outputs=[str(id(tensor)) if tensor.name else "" for tensor in written],
        )
        operation.check(model.opset)
        inputs = [self._known_of(tensor) if tensor.name else None for tensor in read]
        for tensor, known in zip(written, infer_operation(operation, model.opset, inputs), strict=True):
            if tensor.name:
                self._known[id(tensor)] = known
        if model.target_opset and self._is_new(added):
            from netconv.ir.opsets.downgrading import obstacle_in_opset  # few conversions need it

            opsets = model.opset, model.target_opset, model.source_opset or model.opset
            in_full = [known_of(model, t) if isinstance(t, Constant) else k for t, k in zip(read, inputs, strict=True)]
            self.obstacle = self.obstacle or obstacle_in_opset(operation, in_full, *opsets)

    def _is_new(self, added: Operation) -> bool:
        """Tells a new node from a layer that only moves out of a branch, and so is as expressible as it was."""
        return not added.name or added.name in self._removed_names

    def apply(self, *, folds: bool) -> None:
        """Edits the model. With `folds`, the removed layers count as folded into the one that takes their place."""
        model = self._model
        reused = self._reused_nodes()
        inputs = (tensor for layer in self._removed for tensor in layer.inputs)
        read = {id(t): (t, stored_values(t)) for t in inputs if isinstance(t, Constant)}
        for layer in self._removed:
            detach(layer)
        forwarded = self._take_over_tensors()
        self._place_constants()
        nodes = [self._node(added, reused.get(position)) for position, added in enumerate(self._builder.operations)]
        nodes += filter(None, (self._forward(old, new) for old, new in forwarded))
        if folds and reused:
            model.absorb(next(iter(reused.values())), [layer for layer in self._removed if not layer.outputs])
        model.settle(nodes, max(self._patch.layers, key=model.position))
        freed = (values for t, values in read.values() if stored_values(t) is not values or not model.readers(t))
        model.grown_bytes += sum(values.nbytes for values in self._builder.stored.values())
        model.grown_bytes -= sum(values.nbytes for values in freed)
        for constant, _ in read.values():
            if not model.readers(constant):
                break_cycles(constant)

    def _reused_nodes(self) -> dict[int, Node]:
        """Finds the removed layer whose place each new node takes, by the new node's position.

        That is the layer whose name it asks for, or else the one whose output it replaces.
        """
        operations = self._builder.operations
        free = {layer.name: layer for layer in self._removed}
        reused = {position: free.pop(added.name) for position, added in enumerate(operations) if added.name in free}
        writers = {id(new): old.inputs[0].name for old, new in self._patch.replacements}
        for position, added in enumerate(operations):
            writer = writers.get(id(self._builder.tensor(added.outputs[0])))
            if not added.name and writer in free:
                reused[position] = free.pop(writer)
        return reused

    def _take_over_tensors(self) -> list[tuple[Tensor, Tensor]]:
        """Lets each new tensor become the one that it replaces, which so keeps its name and its readers.

        It returns the replacements for which that is not possible.
        """
        new_tensors = {*self._known, *(id(self._builder.tensor(key)) for key in self._builder.stored)}
        forwarded = []
        for old, new in self._patch.replacements:
            if id(new) not in new_tensors or self._placed.setdefault(id(new), old) is not old:
                forwarded.append((old, new))
        return forwarded

    def _place_constants(self) -> None:
        """Puts the new constants into the graph. One takes an old one's place if nothing else needs that."""
        builder = self._builder
        needed = {id(tensor) for added in builder.operations for tensor in builder.inputs_of(added)}
        for key, values in builder.stored.items():
            new = builder.tensor(key)
            old = self._patch.superseded.get(key)
            if id(new) in self._placed:
                turn_into_constant(self._placed[id(new)], values)
            elif isinstance(old, Constant) and id(old) not in needed and self._model.readers(old) == 0:
                set_stored_values(old, values)
                self._placed[id(new)] = old
                needed.add(id(old))
            else:
                self._placed[id(new)] = make_constant(self._model.names.fresh(new.name), values)

    def _node(self, added: Operation, reused: Node | None) -> Node:
        node = reused or self._new_node(added.op, added.name)
        written = self._builder.outputs_of(added)
        for tensor in written:
            if tensor.name and id(tensor) not in self._placed:
                if tensor.name == UNNAMED:
                    tensor.name = self._model.names.fresh(f"{node.name}:0")
                set_known(self._model, tensor, self._known[id(tensor)])
                self._placed[id(tensor)] = tensor
            elif tensor.name and self._placed[id(tensor)].dtype is None:  # it was the result of an opaque layer
                set_known(self._model, self._placed[id(tensor)], self._known[id(tensor)])
        node.op = added.op
        node.attrs = added.attrs
        node.inputs = [self._placed.get(id(tensor), tensor) for tensor in self._builder.inputs_of(added)]
        node.outputs = [self._placed.get(id(tensor), tensor) for tensor in written]
        return node

    def _new_node(self, op: str, name: str = "") -> Node:
        if name not in self._model.source_layers:
            name = self._model.names.fresh(name or f"{self._origins[0]}/{op}")
            self._model.folded[name] = list(self._origins)
        return Node(op, name, {}, [], [])

    def _forward(self, old: Tensor, given: Tensor) -> Node | None:
        """Gives the readers of `old` the value of `given`.

        An output of the model keeps its name: the value's writer takes that name over, or else a new Identity does.
        """
        model = self._model
        new = self._placed.get(id(given), given)
        if not model.is_output(old):
            redirect_readers(old, new)
        elif (writer := producer(new)) and not model.is_output(new):
            redirect_readers(new, old)
            position = next(position for position, tensor in enumerate(writer.outputs) if tensor is new)
            writer.outputs[position] = old
            self._placed[id(given)] = old
            model.settle([writer], writer)
        else:
            node = self._new_node("Identity")
            node.inputs = [new]
            node.outputs = [old]
            return node
        return None
