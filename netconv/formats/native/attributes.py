"""Layers, their attributes and tensor types as strict JSON, and back.

ONNX's schema says which type an attribute has. One that has no schema, or no plain value, is ONNX's own message.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from google.protobuf import json_format

from netconv.base.errors import NetconvError, suggestion
from netconv.base.limits import check_nesting
from netconv.formats.native.migration import FIRST_VERSION_WITH_KINDS, kind_in_old_file
from netconv.formats.native.schema import BranchEntry, GroupEntry, OperationEntry, TensorEntry
from netconv.ir.fusion import Fusion, kind_of_group
from netconv.ir.operation import Operation, Subgraph, own_opset, split_op
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.schemas import attribute_proto, attribute_value, schema_of
from netconv.ir.types import STORABLE_TYPES, UNKNOWN, TensorType, type_name, type_named

Json = dict[str, Any]
_Kind = onnx.defs.OpSchema.AttrType


def filled(**entries: Any) -> Json:
    """Returns the entries that are not empty, since the file leaves the others out."""
    return {key: value for key, value in entries.items() if value}


def encode_type(name: str, kind: TensorType) -> Json:
    entry: Json = {"name": name, "dtype": type_name(kind.dtype), "shape": None if kind.shape is None else [*kind.shape]}
    return entry | ({"container": json_format.MessageToDict(kind.to_proto())} if kind.container else {})


def decode_types(entries: Iterable[TensorEntry]) -> dict[str, TensorType]:
    def decode(entry: TensorEntry) -> TensorType:
        if entry.container:
            return TensorType.from_proto(_message(entry.container, onnx.TypeProto(), f"The type of {entry.name!r}"))
        return TensorType(
            type_named(entry.dtype) if entry.dtype else None, None if entry.shape is None else (*entry.shape,)
        )

    return {entry.name: decode(entry) for entry in entries}


def _message(content: Any, empty: Any, what: str) -> Any:
    try:
        return json_format.ParseDict(content, empty)
    except json_format.ParseError as error:
        raise NetconvError(f"{what} is not an ONNX {type(empty).__name__}: {str(error).splitlines()[0]}") from error


class Encoder:
    """Writes layers as JSON, and notes which format version they need."""

    def __init__(self, opset: int, folded: Mapping[str, list[str]]) -> None:
        self._opset = opset
        self._folded = folded
        self.version = 1  # the oldest that holds all that has been encoded

    def require_version(self, version: int) -> None:
        self.version = max(self.version, version)

    def operation(self, operation: Operation) -> Json:
        has_schema = schema_of(operation.op, self._opset) is not None
        if not has_schema:
            self.require_version(2)
        options = {name: self._option(operation, name, has_schema) for name in sorted(operation.attrs)}
        entry = {"name": operation.name, "type": operation.op, "inputs": operation.inputs, "outputs": operation.outputs}
        return entry | filled(options=options, folded=self._folded.get(operation.name))

    def group(self, operations: Sequence[Operation]) -> Json:
        entry, *members = map(self.operation, operations)
        # The default kind is left out, so that a model without fused patterns opens in earlier releases too.
        if (kind := kind_of_group(operations)) != "sequential":
            self.require_version(FIRST_VERSION_WITH_KINDS)
            entry["kind"] = kind
        return entry | filled(fused=members)

    def _option(self, operation: Operation, name: str, has_schema: bool) -> Any:
        value = operation.attrs[name]
        if isinstance(value, Subgraph):
            layers = [{**entry, "options": entry.get("options", {})} for entry in map(self.group, value.layers())]
            if any(inner.fusion for inner in value.operations):
                self.require_version(2)
            entry = {"inputs": value.captured, "layers": layers, "outputs": value.outputs}
            if operation.op == "If":
                return entry
            self.require_version(2)
            types = [encode_type(tensor, kind) for tensor, kind in value.declared.items() if kind != UNKNOWN]
            return entry | {"parameters": value.parameters, "types": types}
        is_odd = isinstance(value, np.ndarray) and value.dtype.name not in STORABLE_TYPES
        if has_schema and not is_odd and not isinstance(value, onnx.AttributeProto):
            return _encode(value)
        self.require_version(2)
        return {"onnx": json_format.MessageToDict(attribute_proto(name, value))}


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": list(value.shape), "values": _encode(value.ravel().tolist())}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            return str(value)
        # The shortest text that gives the same float32: 1e-05, not 9.999999747378752e-06.
        return float(str(np.float32(value))) if float(np.float32(value)) == value else value
    return value


class Decoder:
    """Reads layers from JSON, and collects the source layers that are folded into each."""

    def __init__(self, version: int, opset: int, domains: Iterable[str]) -> None:
        self._version = version
        self._opset = opset
        self._domains = set(domains)
        self.folded: dict[str, list[str]] = {}

    def group(self, entry: GroupEntry, depth: int = 0) -> list[Operation]:
        """Returns the layer and those that are fused with it, each with the group's record."""
        members = [self._operation(member, depth) for member in (entry, *entry.fused)]
        if not entry.fused:
            return members
        # The format puts the layers that dequantize a group's operands before its head.
        start = next((p for p, member in enumerate(members) if member.op != DEQUANTIZE), len(members) - 1)
        kind = entry.kind
        if kind is None and self._version < FIRST_VERSION_WITH_KINDS:
            kind = kind_in_old_file([member.op for member in members[start:]])
        fusion = Fusion(kind or "sequential", members[start].name)
        for member in members:
            member.fusion = fusion
        return members

    def _operation(self, entry: OperationEntry, depth: int) -> Operation:
        schema = schema_of(entry.type, self._opset)
        if schema is None and split_op(entry.type)[0] not in self._domains and not own_opset(entry.type):
            hint = suggestion(entry.type, (known.name for known in onnx.defs.get_all_schemas()))
            raise NetconvError(f"Layer {entry.name!r}: ONNX has no operator {entry.type!r}.{hint}")
        attrs = {name: self._option(entry, name, schema, depth) for name in entry.options}
        if schema and attrs.get("auto_pad", "NOTSET") != "NOTSET" and "pads" in attrs:
            raise NetconvError(f"Layer {entry.name!r} has both auto_pad and pads. Remove one.")
        if entry.folded:
            self.folded[entry.name] = entry.folded
        return Operation(entry.name, entry.type, entry.inputs, entry.outputs, attrs)

    def _option(self, entry: OperationEntry, name: str, schema: onnx.defs.OpSchema | None, depth: int) -> Any:
        value = entry.options[name]
        what = f"Layer {entry.name!r}: the option {name!r}"
        if schema and name not in schema.attributes:
            hint = suggestion(name, schema.attributes)
            raise NetconvError(f"Layer {entry.name!r}: {entry.type} has no option {name!r}.{hint}")
        kind: Any = schema.attributes[name].type if schema else _Kind.GRAPH
        try:
            if isinstance(value, dict) and list(value) == ["onnx"]:
                return attribute_value(_message(value["onnx"], onnx.AttributeProto(), what), has_schema=bool(schema))
            return self._subgraph(value, depth + 1) if kind == _Kind.GRAPH else _decode(kind, value)
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            wanted = f"of type {kind.name}" if schema else 'a subgraph, or an attribute under the key "onnx"'
            raise NetconvError(f"{what} must be {wanted}.") from error

    def _subgraph(self, value: Any, depth: int) -> Subgraph:
        check_nesting(depth)
        body = BranchEntry.model_validate(value)
        operations = [member for layer in body.layers for member in self.group(layer, depth)]
        return Subgraph(operations, body.outputs, body.parameters, body.inputs, decode_types(body.types))


def _decode(kind: Any, value: Any) -> Any:
    items = {_Kind.INTS: _Kind.INT, _Kind.FLOATS: _Kind.FLOAT, _Kind.STRINGS: _Kind.STRING}
    if kind in items and isinstance(value, list):
        return [_decode(items[kind], item) for item in value]
    if kind == _Kind.FLOAT and (isinstance(value, int | float) or value in ("inf", "-inf", "nan")):
        return float(np.float32(value))
    if (kind == _Kind.INT and isinstance(value, int)) or (kind == _Kind.STRING and isinstance(value, str)):
        return value
    if kind == _Kind.TENSOR:
        return np.array(value["values"], value["dtype"]).reshape(value["shape"])
    raise TypeError(kind)
