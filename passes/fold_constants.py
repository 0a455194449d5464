"""Replaces a layer by its value, where the model alone decides that value.

Shape folds only over the sizes that are static, so a dynamic batch stays dynamic.
"""

import math
from collections.abc import Mapping

import numpy as np
import onnx_graphsurgeon as gs

from netconv.model.categories import LOOPS, NEVER_ON_HOST, SEQUENCES
from netconv.model.graph import Model, detach, producer
from netconv.model.operators import RANDOM_OPERATORS, SHAPE_READERS, Operation, read_shape, schema_of
from netconv.model.types import STORABLE_TYPES, Array, TensorType, static_shape
from netconv.passes.base import Match, Pass, Refusal, Rewrite, Stage

MOST_GROWTH_BYTES = 64 * 1024
MOST_TOTAL_GROWTH_BYTES = 64 << 20
_DYNAMIC = -1
# `simplify` drops an Identity without copying the weights behind it. A subgraph may read anything.
_LEFT_ALONE = {"Identity", "If"} | LOOPS | NEVER_ON_HOST | SEQUENCES


def _match(model: Model, node: gs.Node) -> Match:
    if (value := _static_sizes(model, node)) is not None:
        return Rewrite([node], lambda: _replace(node, {node.outputs[0].name: value}))
    values = _input_values(node)
    if values is None or node.op in _LEFT_ALONE or schema_of(node.op, model.opset) is None:
        return None
    if node.op in RANDOM_OPERATORS:
        return Refusal([node], "it is random")
    operation = Operation.of(node)
    types = operation.infer(model.opset, {name: TensorType.of(v) for name, v in values.items()}, values)
    growth = -sum(values[tensor.name].nbytes for tensor in node.inputs if tensor.name and len(tensor.outputs) == 1)
    for kind in types.values():
        if kind.dtype is None or kind.dtype.name not in STORABLE_TYPES:
            return Refusal([node], f"the weights file cannot hold {kind.dtype}")
        growth += math.prod(static_shape(kind.shape) or ()) * kind.dtype.itemsize
    if growth > min(MOST_GROWTH_BYTES, max(0, MOST_TOTAL_GROWTH_BYTES - model.grown_bytes)):
        return Refusal([node], f"it would add {growth:,} bytes to the file; it is evaluated once at load")

    def apply() -> None:
        model.grown_bytes += growth
        _replace(node, operation.evaluate(model.opset, values))

    return Rewrite([node], apply)


def _input_values(node: gs.Node) -> dict[str, Array] | None:
    values = {}
    for position, tensor in enumerate(node.inputs):
        if isinstance(tensor, gs.Constant):
            values[tensor.name] = tensor.values
        elif node.op == "CastLike" and position == 1 and tensor.dtype is not None:
            values[tensor.name] = np.zeros((), tensor.dtype)  # only its type is read
        elif tensor.name:
            return None
    return values


def _static_sizes(model: Model, node: gs.Node) -> Array | None:
    """The value of a Shape or Size, or of a Gather or Slice from a Shape, if the sizes it reads are static."""
    reader = producer(node.inputs[0]) if node.op in ("Gather", "Slice") else node
    if reader is None or reader.op not in SHAPE_READERS or (shape := reader.inputs[0].shape) is None:
        return None
    if reader.op == "Size" and static_shape(shape) is None:
        return None
    value = read_shape(reader.op, reader.attrs, [dim if isinstance(dim, int) else _DYNAMIC for dim in shape])
    if reader is not node:
        indices = [tensor for tensor in node.inputs[1:] if tensor.name]
        if not all(isinstance(tensor, gs.Constant) for tensor in indices):
            return None
        values = {node.inputs[0].name: value} | {tensor.name: tensor.values for tensor in indices}
        (value,) = Operation.of(node).evaluate(model.opset, values).values()
    return None if (value == _DYNAMIC).any() else value


def _replace(node: gs.Node, values: Mapping[str, Array]) -> None:
    outputs = [tensor for tensor in node.outputs if tensor.name]
    detach(node)
    for tensor in outputs:
        tensor.to_constant(values[tensor.name])


FOLD_CONSTANTS = Pass("fold-constants", "Evaluates constant subgraphs.", Stage.CLEAN, _match)
