"""Replaces a layer by its value, where the model alone decides that value.

Shape folds only over the sizes that are static, so a dynamic batch stays dynamic.
"""

import math
from collections.abc import Mapping

import onnx_graphsurgeon as gs

from netconv.model.functions import has_function_body
from netconv.model.graph import Model, detach
from netconv.model.inference import known_of
from netconv.model.operation import Operation
from netconv.model.ops.record import Kind, Known
from netconv.model.ops.table import OPERATORS, record_of
from netconv.model.rules import evaluate, output_types
from netconv.model.schemas import schema_of
from netconv.model.types import STORABLE_TYPES, Array, static_shape
from netconv.passes.base import Match, Pass, Refusal, Rewrite, Stage

MOST_GROWTH_BYTES = 64 * 1024
MOST_TOTAL_GROWTH_BYTES = 64 << 20


def _match(model: Model, node: gs.Node) -> Match:
    # `simplify` drops an Identity without copying the weights behind it.
    if node.op == "Identity" or schema_of(node.op, model.opset) is None:
        return None
    result = known_of(model, node.outputs[0])
    if result.value is not None and not all(isinstance(tensor, gs.Constant) for tensor in node.inputs if tensor.name):
        value = result.value
        return Rewrite([node], lambda: _replace(node, {node.outputs[0].name: value}))
    if (inputs := _constant_inputs(model, node)) is None:
        return None
    if record_of(node.op).kind == Kind.RANDOM:
        return Refusal([node], "it is random")
    if node.op in ("DequantizeLinear", "QuantizeLinear") and all(_is_storable(known) for known in inputs if known):
        return Refusal([node], "the weights stay quantized as the source has them; it is evaluated once at load")
    if not _folds(node.op, model.opset):
        return None
    operation = Operation.of(node)
    growth = -sum(t.values.nbytes for t in node.inputs if isinstance(t, gs.Constant) and len(t.outputs) == 1)
    for tensor, kind in zip(node.outputs, output_types(operation, model.opset, inputs), strict=True):
        if tensor.name and (kind.dtype is None or kind.dtype.name not in STORABLE_TYPES):
            return Refusal([node], f"the weights file cannot hold {kind.dtype}")
        growth += math.prod(static_shape(kind.shape) or ()) * kind.dtype.itemsize if kind.dtype else 0
    if growth > min(MOST_GROWTH_BYTES, max(0, MOST_TOTAL_GROWTH_BYTES - model.grown_bytes)):
        return Refusal([node], f"it would add {growth:,} bytes to the file; it is evaluated once at load")

    def apply() -> None:
        model.grown_bytes += growth
        _replace(node, evaluate(operation, model.opset, inputs))

    return Rewrite([node], apply)


def _is_storable(known: Known) -> bool:
    return known.type.dtype is not None and known.type.dtype.name in STORABLE_TYPES


def _folds(op: str, opset: int) -> bool:
    """What only kernels compute stays a layer, so that it gives the same for a constant as for an input."""
    return record_of(op).evaluate is not None or not (op in OPERATORS or has_function_body(op, opset))


def _constant_inputs(model: Model, node: gs.Node) -> list[Known | None] | None:
    for position, tensor in enumerate(node.inputs):
        gives_its_type = node.op == "CastLike" and position == 1 and tensor.dtype is not None
        if tensor.name and not isinstance(tensor, gs.Constant) and not gives_its_type:
            return None
    return [known_of(model, tensor) if tensor.name else None for tensor in node.inputs]


def _replace(node: gs.Node, values: Mapping[str, Array]) -> None:
    outputs = [tensor for tensor in node.outputs if tensor.name]
    detach(node)
    for tensor in outputs:
        tensor.to_constant(values[tensor.name])


FOLD_CONSTANTS = Pass("fold-constants", "Evaluates constant subgraphs.", Stage.CLEAN, _match)
