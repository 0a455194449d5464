"""Computes in float32 what the model has in float64, for devices without it. Inputs and outputs keep their type.

Each layer goes between casts, and the casts between two such layers cancel.
"""

import numpy as np
import onnx

from netconv.ir.graph import Model, producer
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.operation import subgraphs_in
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import record_of
from netconv.ir.patch import Patch
from netconv.ir.schemas import schema_of
from netconv.ir.types import FLOAT32, FLOAT64, type_name
from netconv.passes.base import Match, Pass, Stage

_FLOAT, _DOUBLE = onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE
_TYPE_OPTIONS = ("dtype", "output_datatype", "to")


def _is_wide(tensor: Tensor) -> bool:
    return type_name(tensor.dtype) == "float64"


def _before_widening(tensor: Tensor) -> Tensor | None:
    writer = producer(tensor)
    return writer.inputs[0] if writer and writer.op == "Cast" and writer.inputs[0].dtype == FLOAT32 else None


def _match(model: Model, node: Node) -> Match:
    is_plain = schema_of(node.op, model.opset) and not subgraphs_in(node.attrs) and node.op != "BitCast"
    if not is_plain or record_of(node.op).kind == Kind.SEQUENCE or not any(map(_is_wide, node.inputs + node.outputs)):
        return None
    patch = Patch([node])
    if node.op == "Cast" and FLOAT32 in (node.inputs[0].dtype, node.outputs[0].dtype):
        source = _before_widening(node.inputs[0])
        return patch.replace(node.outputs[0], source) if source and _is_wide(node.inputs[0]) else None

    def narrowed(tensor: Tensor) -> Tensor | None:
        if not _is_wide(tensor):
            return tensor if tensor.name else None
        if isinstance(tensor, Constant):
            with np.errstate(over="ignore"):
                return patch.constant(tensor.name, tensor.values.astype(FLOAT32), instead_of=tensor)
        return _before_widening(tensor) or patch.add("Cast", [tensor], {"to": _FLOAT})

    attrs = {
        name: _FLOAT if name in _TYPE_OPTIONS and value == _DOUBLE else value for name, value in node.attrs.items()
    }
    attrs |= {n: v.astype(FLOAT32) for n, v in attrs.items() if isinstance(v, np.ndarray) and v.dtype == FLOAT64}
    names = ["" if tensor.name else None for tensor in node.outputs]
    results = patch.add_with_outputs(node.op, list(map(narrowed, node.inputs)), attrs, names, name=node.name)
    for old, new in zip(node.outputs, results, strict=True):
        if old.name:
            patch.replace(old, patch.add("Cast", [new], {"to": _DOUBLE}) if _is_wide(old) else new)
    return patch


NARROW_FLOAT64 = Pass(
    "narrow-float64",
    "Computes float64 in float32, which changes results.",
    Stage.CLEAN,
    _match,
    default=False,
    is_lossy=True,
)
