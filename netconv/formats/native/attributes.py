"""A layer's attributes as strict JSON, and back. ONNX's schema says which type each has."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx

from netconv.formats.native.schema import BranchEntry, OperationEntry
from netconv.model.errors import NetconvError, suggestion
from netconv.model.limits import check_nesting
from netconv.model.operation import Operation, Subgraph
from netconv.model.schemas import schema_of

_Kind = onnx.defs.OpSchema.AttrType


def encode_options(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _encode(value) for name, value in sorted(attrs.items())}


def _encode(value: Any) -> Any:
    if isinstance(value, np.ndarray):
        return {"dtype": value.dtype.name, "shape": list(value.shape), "values": _encode(value.ravel().tolist())}
    if isinstance(value, Subgraph):
        layers = [
            {"name": each.name, "type": each.op, "inputs": each.inputs, "outputs": each.outputs}
            | {"options": encode_options(each.attrs)}
            for each in value.operations
        ]
        return {"inputs": value.captured, "layers": layers, "outputs": value.outputs}
    if isinstance(value, list | tuple):
        return [_encode(item) for item in value]
    if isinstance(value, float):
        if not math.isfinite(value):
            return str(value)
        # The shortest text that gives the same float32: 1e-05, not 9.999999747378752e-06.
        return float(str(np.float32(value))) if float(np.float32(value)) == value else value
    return value


def _decode_options(layer: str, op: str, opset: int, options: Mapping[str, Any], depth: int) -> dict[str, Any]:
    schema = schema_of(op, opset)
    if schema is None:
        known = (each.name for each in onnx.defs.get_all_schemas())
        raise NetconvError(f"Layer {layer!r}: ONNX has no operator {op!r}.{suggestion(op, known)}")
    attrs = {}
    for name, value in options.items():
        if name not in schema.attributes:
            raise NetconvError(f"Layer {layer!r}: {op} has no option {name!r}.{suggestion(name, schema.attributes)}")
        kind: Any = schema.attributes[name].type
        try:
            attrs[name] = _decode_branch(value, opset, depth + 1) if kind == _Kind.GRAPH else _decode(kind, value)
        except (TypeError, ValueError, KeyError, OverflowError) as error:
            raise NetconvError(f"Layer {layer!r}: the option {name!r} must be of type {kind.name}.") from error
    return attrs


def decode_operation(entry: OperationEntry, opset: int, depth: int = 0) -> Operation:
    attrs = _decode_options(entry.name, entry.type, opset, entry.options, depth)
    if attrs.get("auto_pad", "NOTSET") != "NOTSET" and "pads" in attrs:
        raise NetconvError(f"Layer {entry.name!r} has both auto_pad and pads. Remove one.")
    return Operation(entry.name, entry.type, entry.inputs, entry.outputs, attrs)


def _decode_branch(value: Any, opset: int, depth: int) -> Subgraph:
    check_nesting(depth)
    branch = BranchEntry.model_validate(value)
    return Subgraph(
        [decode_operation(entry, opset, depth) for entry in branch.layers], branch.outputs, [], branch.inputs
    )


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
