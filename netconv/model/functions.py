"""The bodies of the operators that ONNX defines as functions of other operators."""

from collections.abc import Mapping
from typing import Any

import onnx

from netconv.model.operators import Operation, Subgraph, schema_of
from netconv.model.types import TensorType


def _versions(op: str, opset: int) -> tuple[list[int], list[int]]:
    """The opsets up to this one with a body for given input types, and with one for all."""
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
    attributes = {name: each.default_value for name, each in schema.attributes.items() if each.default_value.name}
    attributes |= {attribute.name: attribute for attribute in node.attribute}
    for inner in function.node:
        _resolve_references(inner, attributes)
    return Subgraph(list(function.input), list(map(Operation.from_proto, function.node)), list(function.output))


def _resolve_references(node: onnx.NodeProto, attributes: Mapping[str, onnx.AttributeProto]) -> None:
    for attribute in list(node.attribute):
        for inner in attribute.g.node:
            _resolve_references(inner, attributes)
        if attribute.ref_attr_name in attributes:
            name = attribute.name
            attribute.CopyFrom(attributes[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            node.attribute.remove(attribute)
