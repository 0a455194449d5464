"""What ONNX itself defines: each operator's schema, and its attributes' types and defaults."""

from collections.abc import Mapping
from functools import cache
from typing import Any

import onnx

# In a model, operators have the form that they have in this opset or a later one.
OLDEST_OPSET = 21

# Below opset 22, shape inference counts a ceil_mode pooling window that starts in the padding,
# which no engine computes. Opset 22 otherwise only adds element types.
INFERENCE_OPSET = 22


@cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    """None for an operator outside ONNX's default domain, whose `op` is written `domain.Name`."""
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


@cache
def default_attributes(op: str, opset: int) -> Mapping[str, Any]:
    schema = schema_of(op, opset)
    declared = schema.attributes.items() if schema else ()
    return {name: attribute_value(attr.default_value) for name, attr in declared if attr.default_value.name}


def attribute_value(proto: onnx.AttributeProto) -> Any:
    value = onnx.helper.get_attribute_value(proto)
    if proto.type == proto.STRING:
        return value.decode()
    if proto.type == proto.STRINGS:
        return [item.decode() for item in value]
    return onnx.numpy_helper.to_array(value) if proto.type == proto.TENSOR else value


def default_opset(proto: onnx.ModelProto | onnx.FunctionProto) -> int | None:
    return next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), None)
