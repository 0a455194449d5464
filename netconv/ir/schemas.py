"""What ONNX itself defines: each operator's schema, and its attributes' types and defaults."""

import contextlib
import copy
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
import onnx

# In a model, operators have the form that they have in this opset or a later one.
OLDEST_OPSET = 21
OLDEST_WRITTEN_OPSET = 7

# Below opset 22, shape inference counts a ceil_mode pooling window that starts in the padding,
# which no engine computes. Opset 22 otherwise only adds element types.
INFERENCE_OPSET = 22

FIRST_IR_WITH_DEFAULTS = 4  # before it, every weight had to be listed as an input too

_PLAIN_ATTRIBUTES = {
    onnx.AttributeProto.AttributeType.Value(kind + s) for kind in ("FLOAT", "INT", "STRING") for s in ("", "S")
}


@cache
def schema_of(op: str, opset: int) -> onnx.defs.OpSchema | None:
    """Returns an operator's schema, or None outside ONNX's default domain, where `op` is written `domain.Name`."""
    return onnx.defs.get_schema(op, opset) if onnx.defs.has(op, opset) else None


@cache
def default_attributes(op: str, opset: int) -> Mapping[str, Any]:
    schema = schema_of(op, opset)
    declared = schema.attributes.items() if schema else ()
    return {name: attribute_value(attr.default_value) for name, attr in declared if attr.default_value.name}


def attribute_value(proto: onnx.AttributeProto, *, has_schema: bool = True) -> Any:
    """Converts an attribute to a number, a text, a list of those or an array. Any other stays ONNX's message."""
    with contextlib.suppress(UnicodeDecodeError):
        if proto.type == proto.TENSOR:
            return onnx.numpy_helper.to_array(proto.t)
        value = onnx.helper.get_attribute_value(proto) if proto.type in _PLAIN_ATTRIBUTES else []
        if value != [] or (has_schema and proto.type in _PLAIN_ATTRIBUTES):  # an empty list does not tell its type
            if proto.strings:
                return [item.decode() for item in value]
            return value.decode() if isinstance(value, bytes) else value
    return copy.deepcopy(proto)


def attribute_proto(name: str, value: Any, kind: Any = None) -> onnx.AttributeProto:
    """Converts a value to ONNX's attribute. `kind` is the type that the schema gives it."""
    if isinstance(value, onnx.AttributeProto):
        (proto := copy.deepcopy(value)).name = name
        return proto
    if isinstance(value, np.ndarray):
        value = onnx.numpy_helper.from_array(value)
    return onnx.helper.make_attribute(name, value, attr_type=kind if value == [] else None)


def default_opset(proto: onnx.ModelProto | onnx.FunctionProto) -> int | None:
    return next((entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")), None)
