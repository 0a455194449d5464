"""An ONNX graph as operations: functions inlined, constants taken out, names unique, and subgraphs closed."""

import itertools
import math
from collections import ChainMap
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from netconv.base.errors import NetconvError, gist
from netconv.base.limits import check_generated, check_layers, check_nesting
from netconv.formats.onnx.module_paths import module_paths
from netconv.formats.protos.parsing import read_stored, read_tensor
from netconv.ir.assembly import capture, execution_order
from netconv.ir.names import Names
from netconv.ir.node import Packed
from netconv.ir.operation import Operation, Subgraph, listed_subgraph, nested, op_name, split_op
from netconv.ir.ops.generators import constant_of
from netconv.ir.protos import attributes_of
from netconv.ir.records import SourceLayer
from netconv.ir.schemas import OLDEST_OPSET, attribute_value, default_opset, schema_of
from netconv.ir.types import Array, TensorType


@dataclass(frozen=True)
class _Scope:
    """Where nodes stand: in the main graph, in a subgraph, or in the body of one call of a function."""

    opset: int
    names: MutableMapping[str, str] = field(default_factory=dict)  # tensors that the model knows by another name
    # The call's attributes, each with the scope that its subgraph would read.
    arguments: Mapping[str, tuple[onnx.AttributeProto, "_Scope"]] = field(default_factory=dict)
    suffix: str = ""
    depth: int = 0

    def name_of(self, tensor: str) -> str:
        return self.names.get(tensor, tensor)


class GraphReader:
    """Reads a graph, and makes the names of tensors and layers unique. Those of the main graph keep theirs."""

    def __init__(self, proto: onnx.ModelProto, folder: Path) -> None:
        self.constants: dict[str, Array] = {}
        self.packed: dict[str, Packed] = {}  # 4-bit weights, which are not among `constants`
        self.source_layers: dict[str, SourceLayer] = {}
        self.opsets: dict[str, int] = {}  # by layer, as a function may have another than its model
        self.declared: dict[str, TensorType] = {}  # the types that the file gives for computed tensors
        self._folder = folder
        self._functions = {(f.domain, f.name, f.overload): f for f in proto.functions}
        self._calls = itertools.count(1)
        self._sparse_bytes = 0
        self._origins: dict[int, tuple[onnx.NodeProto, int]] = {}  # by the id of each operation
        self._names = Names(_defined(proto.graph))
        self._weight_names = {tensor.name for tensor in proto.graph.initializer}
        scope = _Scope(default_opset(proto) or OLDEST_OPSET)
        self._take_tables(proto.graph, scope)
        operations = self._nodes(proto.graph.node, scope)
        self._name_layers(operations)
        self.operations = _arranged(operations)

    def is_weight(self, name: str) -> bool:
        return name in self.constants or name in self.packed

    def _take_tables(self, graph: onnx.GraphProto, scope: _Scope) -> None:
        self.declared |= {scope.name_of(info.name): TensorType.from_proto(info.type) for info in graph.value_info}
        for tensor in graph.initializer:
            if isinstance(stored := read_stored(tensor, self._folder), Packed):
                self.packed[scope.name_of(tensor.name)] = stored
            else:
                self.constants[scope.name_of(tensor.name)] = stored
        self.constants |= {scope.name_of(t.values.name): self._dense(t) for t in graph.sparse_initializer}

    def _nodes(self, nodes: Iterable[onnx.NodeProto], scope: _Scope) -> list[Operation]:
        check_nesting(scope.depth)
        operations = []
        for node in nodes:
            inputs, outputs = (list(map(scope.name_of, side)) for side in (node.input, node.output))
            given = {name: attribute for name, (attribute, _) in scope.arguments.items()}
            homes = {a.name: scope.arguments[a.ref_attr_name][1] for a in node.attribute if a.ref_attr_name in given}
            arguments = {name: (value, homes.get(name, scope)) for name, value in attributes_of(node, given).items()}
            if function := self._functions.get((node.domain, node.op_type, node.overload)):
                operations += self._call(function, inputs, outputs, replace(scope, arguments=arguments))
                continue
            op = op_name(node.domain, node.op_type)
            operation = Operation(node.name and node.name + scope.suffix, op, inputs, outputs or [""])
            for name, (attribute, home) in arguments.items():
                _check_type(node, name, attribute, schema_of(op, scope.opset))
                operation.attrs |= self._values(op, name, attribute, replace(home, depth=scope.depth))
            if operation.op == "Constant" and len(operation.attrs) == len(outputs) == 1:
                self.constants[outputs[0]] = constant_of(operation.attrs)
            operations.append(self._noted(operation, node, scope))
        return operations

    def _noted(self, operation: Operation, node: onnx.NodeProto, scope: _Scope) -> Operation:
        self._origins[id(operation)] = node, scope.opset
        check_layers(len(self._origins))
        return operation

    def _call(self, function: onnx.FunctionProto, inputs: list[str], outputs: list[str], at: _Scope) -> list[Operation]:
        if len(inputs) > len(function.input) or len(outputs) > len(function.output):
            raise NetconvError(f"a call of the function {function.name!r} has more inputs or outputs than it takes.")
        suffix = f"__{next(self._calls)}"
        names = dict(zip(function.input, itertools.chain(inputs, itertools.repeat("")), strict=False))
        copies = []
        for own, name in zip(function.output, outputs, strict=False):
            if name and names.setdefault(own, name) != name:  # it returns an input, or one tensor twice
                copies.append(self._noted(Operation("", "Identity", [names[own]], [name]), onnx.NodeProto(), at))
        for own in (own for node in function.node for own in node.output if own and own not in names):
            names[own] = self._names.fresh(own + suffix)
        scope = _Scope(default_opset(function) or at.opset, names, {}, suffix, at.depth + 1)
        defaults = {attribute.name: (attribute, scope) for attribute in function.attribute_proto}
        return self._nodes(function.node, replace(scope, arguments=defaults | dict(at.arguments))) + copies

    def _values(self, op: str, name: str, attribute: onnx.AttributeProto, scope: _Scope) -> dict[str, Any]:
        if attribute.type == attribute.GRAPH:
            body = self._subgraph(attribute.g, scope)
            # A branch's declared shapes would only go stale. A loop that never runs needs its body's.
            body.declared = {n: replace(kind, shape=None) if op == "If" else kind for n, kind in body.declared.items()}
            return {name: body}
        if attribute.graphs:
            return {listed_subgraph(name, p): self._subgraph(graph, scope) for p, graph in enumerate(attribute.graphs)}
        if attribute.type == attribute.SPARSE_TENSOR and op == "Constant":
            return {name: self._dense(attribute.sparse_tensor)}
        if attribute.type == attribute.TENSOR:
            return {name: read_tensor(attribute.t, self._folder)}
        return {name: attribute_value(attribute, has_schema=schema_of(op, scope.opset) is not None)}

    def _subgraph(self, graph: onnx.GraphProto, outer: _Scope) -> Subgraph:
        own = {name: self._names.fresh(name + outer.suffix) for name in _defined(graph)}
        scope = replace(outer, names=ChainMap(own, outer.names), depth=outer.depth + 1)
        self._take_tables(graph, scope)
        declared = {scope.name_of(i.name): TensorType.from_proto(i.type) for i in (*graph.input, *graph.output)}
        parameters = [own[info.name] for info in graph.input if not self.is_weight(own[info.name])]
        outputs = [scope.name_of(info.name) for info in graph.output]
        return Subgraph(self._nodes(graph.node, scope), outputs, parameters, declared=declared)

    def _dense(self, sparse: onnx.SparseTensorProto) -> Array:
        self._sparse_bytes += 4 * abs(math.prod(sparse.dims))
        check_generated(self._sparse_bytes, "its sparse weights")
        values, indices = read_tensor(sparse.values, self._folder), read_tensor(sparse.indices, self._folder)
        try:
            dense = np.zeros(tuple(sparse.dims), values.dtype)
            dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
        except (ValueError, IndexError, TypeError) as error:
            raise NetconvError(f"the sparse weight {sparse.values.name!r} is damaged: {gist(error)}") from error
        return dense

    def _name_layers(self, operations: Sequence[Operation]) -> None:
        """Names the unnamed layers, and renames all but the first layer of each name."""
        inner = [
            op for operation in operations for body in operation.subgraphs.values() for op in nested(body.operations)
        ]
        taken = {operation.name for operation in (*operations, *inner)}
        seen = {""}
        for index, operation in enumerate((*operations, *inner)):
            if operation.name in seen:
                operation.name = f"{operation.name or split_op(operation.op)[1]}_{index}"
                while operation.name in taken:
                    operation.name += "_"
            taken.add(operation.name)
            seen.add(operation.name)
            node, self.opsets[operation.name] = self._origins[id(operation)]
            weights = [name for name in operation.inputs if name in self._weight_names]
            tensors = tuple(dict.fromkeys([*filter(None, operation.outputs), *weights]))
            self.source_layers[operation.name] = SourceLayer(
                operation.name, node.op_type or operation.op, tensors, module_paths(node, weights)
            )


def _check_type(
    node: onnx.NodeProto, name: str, attribute: onnx.AttributeProto, schema: onnx.defs.OpSchema | None
) -> None:
    """An attribute of another type than its schema's would be read from a field that is empty."""
    declared: Any = schema.attributes.get(name) if schema else None
    if declared and attribute.type != int(declared.type):
        layer = node.name or next(iter(node.output), "")
        raise NetconvError(
            f"Layer {layer!r} ({node.op_type}): its attribute {name!r} must have the type {declared.type.name}, "
            f"and has {attribute.AttributeType.Name(attribute.type)}. Export the model again."
        )


def _defined(graph: onnx.GraphProto) -> list[str]:
    names = [tensor.name for tensor in (*graph.input, *graph.initializer)]
    names += [tensor.values.name for tensor in graph.sparse_initializer]
    return list(dict.fromkeys(names + [name for node in graph.node for name in node.output if name]))


def _arranged(operations: Sequence[Operation]) -> list[Operation]:
    """The operations in execution order, without the Constants, whose values are weights now."""
    kept = [op for op in operations if op.op != "Constant" or not len(op.attrs) == len(op.outputs) == 1]
    for operation in kept:
        for body in operation.subgraphs.values():
            body.operations = _arranged(body.operations)
        capture(operation)
    return [kept[index] for index in execution_order([(op.name, op.inputs, op.outputs) for op in kept])]
