"""Infers what holds for every input size: types, and shape arithmetic as far as it is known."""

import contextlib
import math
from collections import ChainMap
from collections.abc import Mapping, MutableMapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.operation import Operation, Subgraph, fingerprint
from netconv.ir.ops.record import Call, Kind, Known, NotKnownError
from netconv.ir.ops.shapes import common_size
from netconv.ir.ops.table import record_of
from netconv.ir.rules import Inputs, element_types, output_types
from netconv.ir.types import (
    BOOL,
    INT32,
    INT64,
    SMALL_TENSOR,
    UNKNOWN,
    Array,
    TensorType,
    is_symbol,
    labelled,
    static_shape,
    symbol,
)

_MOST_SIZES = 64  # in one tensor of shape arithmetic
NOTHING_KNOWN = Known(UNKNOWN)


def infer_types(model: Model) -> None:
    """Sets the type of every computed tensor. Shapes that the source declared for them are not trusted."""
    model.known = {tensor.name: known_input(tensor.name, TensorType.of(tensor)) for tensor in model.graph.inputs}
    model.known |= model.captured
    for node in model.graph.nodes:
        infer_node(model, node)


def infer_node(model: Model, node: Node) -> None:
    """Sets the types of a node's outputs. It reuses the last result while the node and its inputs stay the same."""
    inputs = [known_without_weights(model, tensor) if tensor.name else None for tensor in node.inputs]
    described = [known and (known.type, id(known.value), id(known.sizes)) for known in inputs]
    question = node.op, fingerprint(node.attrs), described, [tensor.name for tensor in node.outputs]
    if node.inferred is None or node.inferred[0] != question:
        # Holding the inputs keeps their ids from going to other arrays.
        node.inferred = question, infer_operation(Operation.of(node), model.opset, inputs), inputs
    for tensor, known in zip(node.outputs, node.inferred[1], strict=True):
        if known.type.dtype is None and not known.type.container and tensor.name in model.declared:
            known = Known(replace(model.declared[tensor.name], shape=known.type.shape))
        if tensor.name:
            set_known(model, tensor, known)


def known_without_weights(model: Model, tensor: Tensor) -> Known:
    """Returns what is known of a tensor, without large weights, which no shape depends on and no node should hold."""
    is_large = isinstance(tensor, Constant) and math.prod(tensor.shape) > SMALL_TENSOR
    is_weights = is_large and tensor.dtype not in (BOOL, INT32, INT64)
    return Known(TensorType.of(tensor)) if is_weights else known_of(model, tensor)


def set_known(model: Model, tensor: Tensor, known: Known) -> None:
    model.known[tensor.name] = known
    shape = known.type.shape
    tensor.dtype = known.type.dtype
    tensor.shape = None if shape is None else labelled(shape)
    if known.type.container:
        tensor.container = known.type.container


def known_of(model: Model, tensor: Tensor) -> Known:
    if isinstance(tensor, Constant):
        return Known.of(tensor.values)
    return model.known.get(tensor.name) or known_input(tensor.name, TensorType.of(tensor))


def known_input(name: str, kind: TensorType) -> Known:
    """Gives a symbol to each dynamic size that has none."""
    if kind.shape is None or static_shape(kind.shape) is not None:
        return Known(kind)
    dims = (dim if isinstance(dim, int) or is_symbol(dim) else symbol(dim, name, a) for a, dim in enumerate(kind.shape))
    return Known(replace(kind, shape=tuple(dims)))


def infer_operation(operation: Operation, opset: int, inputs: Inputs) -> list[Known]:
    """Infers an operation's outputs.

    Inputs that do not fit leave them unknown, since the layer may lie in a branch that is not taken.
    """
    if operation.subgraphs:
        kinds = _subgraph_types(operation, opset, inputs)
    else:
        try:
            kinds = output_types(operation, opset, inputs)
        except NetconvError:
            kinds = [UNKNOWN] * len(operation.outputs)
            with contextlib.suppress(onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError):
                kinds = element_types(operation, opset, inputs)
    outputs = [known_input(name, kind) for name, kind in zip(operation.outputs, kinds, strict=True)]
    if (sizes := _sizes(operation, opset, inputs, outputs[0].type)) is not None:
        is_whole = all(isinstance(size, int) for size in sizes.flat)
        outputs[0] = Known(outputs[0].type, sizes.astype(outputs[0].type.dtype) if is_whole else None, sizes)
    return outputs


def _sizes(operation: Operation, opset: int, inputs: Inputs, kind: TensorType) -> Array | None:
    record = record_of(operation.op)
    shape = static_shape(kind.shape)
    if record.sizes is None or shape is None or not _holds_sizes(kind):
        return None
    data = [known for position, known in enumerate(inputs) if known and position not in record.structural]
    if record.kind == Kind.SHAPE_READER or all(_holds_sizes(known.type) for known in data):
        with contextlib.suppress(NotKnownError, ValueError, IndexError), np.errstate(all="ignore"):
            return record.sizes(Call(operation.op, operation.attributes(opset), inputs, [kind])).reshape(shape)
    return None


def _holds_sizes(kind: TensorType) -> bool:
    shape = static_shape(kind.shape)
    return kind.dtype is not None and kind.dtype.kind in "bi" and shape is not None and math.prod(shape) <= _MOST_SIZES


def infer_in_scope(operation: Operation, opset: int, scope: MutableMapping[str, Known]) -> None:
    inputs = [scope.get(name, NOTHING_KNOWN) if name else None for name in operation.inputs]
    scope.update(zip(operation.outputs, infer_operation(operation, opset, inputs), strict=True))


def subgraph_inputs(operation: Operation, body: Subgraph, inputs: Inputs) -> dict[str, Known]:
    """Returns what is known of a body's inputs, by its own names. A parameter's shape may change between iterations."""
    known = {name: Known(replace(body.declared.get(name, UNKNOWN), shape=None)) for name in body.parameters}
    captured = zip(body.captured, inputs[operation.own_count :], strict=True)
    return known | {name: given for name, given in captured if name and given}


def _body_types(body: Subgraph, opset: int, given: Mapping[str, Known]) -> list[TensorType]:
    scope = ChainMap[str, Known]({}, dict(given))
    for operation in body.operations:
        infer_in_scope(operation, opset, scope)
    kinds = (scope.get(name, NOTHING_KNOWN).type for name in body.outputs)
    declared = (replace(body.declared.get(name, UNKNOWN), shape=None) for name in body.outputs)
    return [ours if ours != UNKNOWN else theirs for ours, theirs in zip(kinds, declared, strict=True)]


def _subgraph_types(operation: Operation, opset: int, inputs: Inputs) -> Sequence[TensorType]:
    bodies = [_body_types(b, opset, subgraph_inputs(operation, b, inputs)) for b in operation.subgraphs.values()]
    if operation.op == "If":
        return [_either(*kinds) for kinds in zip(*bodies, strict=True)]
    results = {"Loop": bodies[0][1:], "Scan": bodies[0]}.get(operation.op, [])
    results = [UNKNOWN if kind.container else kind for kind in results]  # an optional may come out as its element
    return [replace(kind, shape=None) for kind in results + [UNKNOWN] * len(operation.outputs)][
        : len(operation.outputs)
    ]


def _either(first: TensorType, second: TensorType) -> TensorType:
    if first.container or second.container:
        return first if first == second else UNKNOWN
    dtype = second.dtype if first.dtype is None else first.dtype
    if first.shape is None or second.shape is None or len(first.shape) != len(second.shape):
        return TensorType(dtype, None)
    return TensorType(dtype, tuple(map(common_size, zip(first.shape, second.shape, strict=True))))


def output_type(model: Model, tensor: Tensor) -> TensorType:
    """Returns an output's inferred type, completed by the source's rank and its names for dynamic sizes."""
    declared = model.declared.get(tensor.name, UNKNOWN).shape
    shape = (None,) * len(declared) if tensor.shape is None and declared is not None else tensor.shape
    if shape is not None and declared is not None and len(shape) == len(declared):
        pairs = zip(shape, declared, strict=True)
        shape = tuple(name if dim is None and isinstance(name, str) else dim for dim, name in pairs)
    return replace(TensorType.of(tensor), shape=None if shape is None else tuple(shape))
