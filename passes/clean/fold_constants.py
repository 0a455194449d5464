"""Replaces a layer by its value, where the model alone decides that value.

Shape folds only over the sizes that are static, so a dynamic batch stays dynamic.
"""

import math
from collections.abc import Mapping

from netconv.base.errors import NetconvError
from netconv.ir.functions import has_function_body
from netconv.ir.graph import Model
from netconv.ir.half import half_values
from netconv.ir.inference import known_of
from netconv.ir.node import Constant, Node, Tensor, stored_values
from netconv.ir.operation import Operation
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import OPERATORS, record_of
from netconv.ir.patch import Patch
from netconv.ir.retyping import is_cast
from netconv.ir.rules import evaluate, output_types
from netconv.ir.schemas import schema_of
from netconv.ir.types import FLOAT16, FLOAT32, SMALL_TENSOR, STORABLE_TYPES, Array, static_shape
from netconv.passes.base import Match, Pass, Refusal, Stage

MOST_GROWTH_BYTES = 64 * 1024
MOST_TOTAL_GROWTH_BYTES = 64 << 20


def _match(model: Model, node: Node) -> Match:
    # `simplify` drops these without copying the weights behind them.
    is_idle = node.op == "Identity" or (is_cast(node, FLOAT32) and half_values(node.inputs[0]) is not None)
    if is_idle or schema_of(node.op, model.opset) is None:
        return None
    result = known_of(model, node.outputs[0])
    if result.value is not None and not all(isinstance(tensor, Constant) for tensor in node.inputs if tensor.name):
        return _replaced(node, {node.outputs[0].name: result.value})
    if not _has_constant_inputs(node):
        return None
    if record_of(node.op).kind == Kind.RANDOM:
        return Refusal([node], "it is random")
    if node.op in ("DequantizeLinear", "QuantizeLinear"):
        return Refusal([node], "the weights stay quantized as the source has them; it is evaluated once at load")
    if node.op == "Cast" and node.inputs[0].name in model.shared and _is_half_weights(node.inputs[0]):
        return Refusal([node], "it would copy weights that are read outside the subgraph too")
    if not _folds(node.op, model.opset):
        return None
    try:
        return _evaluated(model, node)
    except NetconvError as error:  # the layer may lie in a branch that is never taken
        return Refusal([node], str(error))


def _is_half_weights(tensor: Tensor) -> bool:
    return isinstance(tensor, Constant) and tensor.dtype == FLOAT16 and math.prod(tensor.shape) > SMALL_TENSOR


def _evaluated(model: Model, node: Node) -> Match:
    operation = Operation.of(node)
    inputs = [known_of(model, tensor) if tensor.name else None for tensor in node.inputs]
    growth = -sum(stored_values(t).nbytes for t in node.inputs if isinstance(t, Constant) and model.readers(t) == 1)
    for tensor, kind in zip(node.outputs, output_types(operation, model.opset, inputs), strict=True):
        if tensor.name and (kind.dtype is None or kind.dtype.name not in STORABLE_TYPES):
            return Refusal([node], f"its result is {kind}, which netconv does not compute")
        growth += math.prod(static_shape(kind.shape) or ()) * kind.dtype.itemsize if kind.dtype else 0
    if growth > min(MOST_GROWTH_BYTES, max(0, MOST_TOTAL_GROWTH_BYTES - model.grown_bytes)):
        return Refusal([node], f"it would add {growth:,} bytes to the file; it is evaluated once at load")
    return _replaced(node, evaluate(operation, model.opset, inputs))


def _folds(op: str, opset: int) -> bool:
    """Tells whether the host may evaluate an operator.

    One that only kernels compute stays a layer, so that it gives the same for a constant as for an input.
    """
    return record_of(op).evaluate is not None or not (op in OPERATORS or has_function_body(op, opset))


def _has_constant_inputs(node: Node) -> bool:
    for position, tensor in enumerate(node.inputs):
        gives_its_type = node.op == "CastLike" and position == 1 and tensor.dtype is not None
        if tensor.name and not isinstance(tensor, Constant) and not gives_its_type:
            return False
    return True


def _replaced(node: Node, values: Mapping[str, Array]) -> Patch:
    patch = Patch([node])
    for tensor in node.outputs:
        if tensor.name:
            patch.replace(tensor, patch.constant(tensor.name, values[tensor.name]))
    return patch


FOLD_CONSTANTS = Pass("fold-constants", "Evaluates constant subgraphs.", Stage.CLEAN, _match)
