"""The bodies of the operators that ONNX defines as functions of other operators."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx

from netconv.ir.operation import Operation, Subgraph
from netconv.ir.ops.record import Known
from netconv.ir.protos import operations_of
from netconv.ir.rules import element_types
from netconv.ir.schemas import schema_of
from netconv.ir.types import NARROW_FLOATS, TensorType


def _versions(op: str, opset: int) -> tuple[list[int], list[int]]:
    """Lists the opsets up to this one that have a body for given input types, and those that have one for all types."""
    schema: Any = schema_of(op, opset)
    if schema is None:
        return [], []
    typed, plain = schema.context_dependent_function_opset_versions, schema.function_opset_versions
    return [version for version in typed if version <= opset], [version for version in plain if version <= opset]


def has_function_body(op: str, opset: int) -> bool:
    return any(_versions(op, opset))


def function_body(operation: Operation, opset: int, types: Mapping[str, TensorType]) -> Subgraph | None:
    typed, plain = _versions(operation.op, opset)
    if not typed and not plain:
        return None
    if any(kind.dtype in NARROW_FLOATS for kind in types.values()):
        return in_float32(operation, opset, types)
    schema: Any = schema_of(operation.op, opset)
    node = operation.to_proto(opset)
    if typed:
        given = [(types[name].to_proto() if name else onnx.TypeProto()).SerializeToString() for name in node.input]
        body = schema.get_context_dependent_function_with_opset_version(max(typed), node.SerializeToString(), given)
    else:
        body = schema.get_function_with_opset_version(max(plain))
    function = onnx.FunctionProto.FromString(body)
    if not function.node:
        return None
    attributes = {name: spec.default_value for name, spec in schema.attributes.items() if spec.default_value.name}
    attributes |= {attribute.name: attribute for attribute in node.attribute}
    return Subgraph(operations_of(function.node, attributes), list(function.output), list(function.input))


def in_float32(operation: Operation, opset: int, types: Mapping[str, TensorType]) -> Subgraph:
    """Puts the operator between casts, so that it rounds to its narrow type only once, as a kernel would."""

    def cast(source: str, result: str, to: int) -> Operation:
        return Operation(operation.name, "Cast", [source], [result], {"to": to})

    kinds = element_types(operation, opset, [Known(types[name]) if name else None for name in operation.inputs])
    body = Subgraph(
        [], [f"output {p}" for p in range(len(kinds))], [f"input {p}" for p in range(len(operation.inputs))]
    )
    inner = replace(operation, inputs=list(body.parameters), outputs=[""] * len(kinds))
    for position, name in enumerate(operation.inputs):
        if name and types[name].dtype in NARROW_FLOATS:
            inner.inputs[position] = f"wide input {position}"
            body.operations.append(cast(body.parameters[position], inner.inputs[position], onnx.TensorProto.FLOAT))
    body.operations.append(inner)
    for position, (name, kind) in enumerate(zip(operation.outputs, kinds, strict=True)):
        inner.outputs[position] = body.outputs[position] if name else ""
        if name and kind.dtype is not None and kind.dtype in NARROW_FLOATS:
            inner.outputs[position] = f"wide output {position}"
            narrow = onnx.helper.np_dtype_to_tensor_dtype(kind.dtype)
            body.operations.append(cast(inner.outputs[position], body.outputs[position], narrow))
    return body
