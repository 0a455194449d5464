"""Moves layers from one float type to another. Casts keep the type of whatever other layers read.

Layers change in place, so their results keep their names. The casts between two such layers cancel.
"""

import math
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import onnx

from netconv.ir.graph import Model, detach, producer, redirect_readers
from netconv.ir.half import half_values, store_as_half
from netconv.ir.inference import infer_node, infer_operation, known_of
from netconv.ir.node import Constant, Node, Tensor, Variable
from netconv.ir.operation import Operation, subgraphs_in
from netconv.ir.ops.record import Known
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32, SMALL_TENSOR, DType, TensorType

_TYPE_OPTIONS = ("dtype", "output_dtype", "precision")


def cast_to(dtype: DType) -> dict[str, Any]:
    """Returns the attributes of a Cast."""
    return {"to": onnx.helper.np_dtype_to_tensor_dtype(dtype)}


def is_cast(layer: Node | Operation | None, dtype: DType) -> bool:
    return layer is not None and layer.op == "Cast" and layer.attrs["to"] == cast_to(dtype)["to"]


def all_readers(tensor: Tensor) -> list[Operation]:
    """Lists the layers that read the tensor. A branch or a loop counts only if it reads or returns it itself."""
    layers = map(Operation.of, dict.fromkeys(tensor.outputs))
    return [reader for layer in layers for reader in _readers_inside(layer, tensor.name)]


def _readers_inside(layer: Operation, name: str) -> Iterator[Operation]:
    own = layer.own_count
    if name in layer.inputs[:own]:
        yield layer
    for body in layer.subgraphs.values():
        for inner_name, given in zip(body.captured, layer.inputs[own:], strict=True):
            if inner_name and given == name:
                if inner_name in body.outputs:
                    yield layer
                for inner in (inner for inner in body.operations if inner_name in inner.inputs):
                    yield from _readers_inside(inner, inner_name)


def as_cast_of(node: Node, source: Tensor, reason: str = "") -> Patch:
    """Returns the patch that computes a cast's result from `source`."""
    patch = Patch([node], reason)
    (result,) = node.outputs
    assert result.dtype is not None
    if source.dtype == result.dtype:
        return patch.replace(result, source)
    return patch.replace(result, patch.add("Cast", [source], node.attrs | cast_to(result.dtype)))


@dataclass(frozen=True)
class Retyping:
    """The change of a model's layers between float16 and float32, in either direction."""

    model: Model
    old: DType
    new: DType
    # Whether the readers of a Cast to the old type may read its input instead.
    may_skip: Callable[[Node], bool] = lambda cast: True

    def is_possible(self, node: Node, positions: Collection[int]) -> bool:
        """Tells whether new types at these inputs change the results of the old type to the new one, and no others."""
        inputs: list[Known | None] = []
        for position, tensor in enumerate(node.inputs):
            if position in positions:
                inputs.append(Known(TensorType(self.new, None)))
            else:
                inputs.append(known_of(self.model, tensor) if tensor.name else None)
        results = infer_operation(replace(Operation.of(node), attrs=self._attrs(node)), self.model.opset, inputs)
        return all(
            old.dtype is not None and new.type.dtype == (self.new if old.dtype == self.old else old.dtype)
            for old, new in zip(node.outputs, results, strict=True)
            if old.name
        )

    def change_layer(self, node: Node, positions: Collection[int]) -> None:
        """Lets the node read these inputs in the new type, and compute in it."""
        model = self.model
        for position in positions:
            before = node.inputs[position]
            node.inputs[position] = self._operand(before, node)
            self.drop_if_unread(before)
        node.attrs = self._attrs(node)
        casts = []
        for position, result in enumerate(list(node.outputs)):
            if not result.name or result.dtype != self.old or not model.readers(result):
                continue
            if model.is_output(result):  # which keeps its name and its type
                node.outputs[position] = self._variable(result, self.new)
                casts.append(self._cast(node.outputs[position], result, self.old, node))
            else:
                rounded = self._variable(result, self.old)
                redirect_readers(result, rounded)
                casts.append(self._cast(result, rounded, self.old, node))
        model.settle([node], node)
        for changed in (node, *casts):
            infer_node(model, changed)

    def constants_only_cast(self, node: Node) -> list[Constant]:
        """Lists the constants of the old type that a Cast or a subgraph reads, and that are only ever cast."""
        if node.op != "Cast" and not subgraphs_in(node.attrs):
            return []
        constants = {t.name: t for t in node.inputs if isinstance(t, Constant) and t.dtype == self.old}
        return [
            constant
            for constant in constants.values()
            if self.model.readers(constant) == len(constant.outputs)
            and all(is_cast(reader, self.new) for reader in all_readers(constant))
        ]

    def change_constants(self, constants: Iterable[Constant]) -> None:
        """Gives such constants the new type, and removes their Casts from this graph."""
        for constant in constants:
            self._convert(constant)
            for cast in [reader for reader in constant.outputs if reader.op == "Cast"]:
                if not self.model.is_output(result := cast.outputs[0]):
                    redirect_readers(result, constant)
                    self._remove(cast)

    def skipped(self, tensor: Tensor) -> Tensor | None:
        """Returns what a tensor of the old type is cast from, if its readers may read that."""
        cast = producer(tensor)
        return cast.inputs[0] if cast and is_cast(cast, self.old) and self.may_skip(cast) else None

    def drop_if_unread(self, tensor: Tensor) -> None:
        """Removes a Cast that no layer of the source stands for. `simplify` removes and logs any other."""
        cast = producer(tensor)
        if cast and cast.op == "Cast" and cast.name not in self.model.source_layers and not self.model.readers(tensor):
            self._remove(cast)

    def _attrs(self, node: Node) -> dict[str, Any]:
        old, new = cast_to(self.old)["to"], cast_to(self.new)["to"]
        return {name: new if name in _TYPE_OPTIONS and value == old else value for name, value in node.attrs.items()}

    def _operand(self, tensor: Tensor, reader: Node) -> Tensor:
        """Returns the tensor's value in the new type."""
        model = self.model
        source = self.skipped(tensor) or tensor
        if source.dtype == self.new:
            return source
        if isinstance(source, Constant) and source.dtype == self.old:
            if model.readers(source) == 1 and source is tensor:
                return self._convert(source)
            if math.prod(source.shape) <= SMALL_TENSOR:
                return model.new_constant(source.name, source.values.astype(self.new))
        if twin := next((cast for cast in source.outputs if is_cast(cast, self.new)), None):
            return twin.outputs[0]
        result = self._variable(tensor, self.new)
        infer_node(model, self._cast(source, result, self.new, reader))
        return result

    def _convert(self, constant: Constant) -> Constant:
        if (half := half_values(constant)) is not None:
            constant.values = half
        elif self.new == FLOAT32 and math.prod(constant.shape) > SMALL_TENSOR:
            store_as_half(constant, constant.values)
        else:
            constant.values = constant.values.astype(self.new)
        return constant

    def _variable(self, like: Tensor, dtype: DType) -> Tensor:
        return Variable(self.model.names.fresh(f"{like.name}.{dtype.name}"))

    def _cast(self, source: Tensor, result: Tensor, dtype: DType, layer: Node) -> Node:
        model = self.model
        cast = Node("Cast", model.names.fresh(f"{layer.name}/Cast"), cast_to(dtype), [source], [result])
        model.folded[cast.name] = model.source_names(layer)
        model.settle([cast], layer)
        return cast

    def _remove(self, cast: Node) -> None:
        self.model.folded.pop(cast.name, None)
        detach(cast)
