"""Computes in float32 what the model has in float16, so that the other passes fold and fuse it.

Values are then no longer rounded between layers. The rounding stays where a graph can rely on it: at the model's
outputs and caches, in a Cast to float16 and back, and before a layer whose result jumps at some value.
Each layer records that it was float16, so that the runtime stores it as half and an ONNX file has it so again.
"""

import math
from dataclasses import replace
from functools import partial

from netconv.analysis.states import growing_axis
from netconv.ir.graph import Model, producer, readers_behind_views
from netconv.ir.half import CASTS, origins_of
from netconv.ir.node import Constant, Node
from netconv.ir.operation import subgraphs_in
from netconv.ir.ops.quantization import DEQUANTIZE, QUANTIZE
from netconv.ir.ops.record import Kind
from netconv.ir.ops.table import OPERATORS, VIEWS
from netconv.ir.retyping import Retyping, as_cast_of, is_cast
from netconv.ir.types import FLOAT16, FLOAT32, INT8, SMALL_TENSOR, UINT8
from netconv.passes.base import Match, Pass, Refusal, Rewrite, Stage

_JUMPING = frozenset({
    "ArgMax", "ArgMin", "BitCast", "Ceil", "Equal", "Floor", "Greater", "GreaterOrEqual", "Hardmax", "IsInf", "Less",
    "LessOrEqual", "Mod", "OneHot", "Range", "Round", "Shrink", "Sign", "ThresholdedRelu", "TopK",
})  # fmt: skip
_UNCHANGED_KINDS = (Kind.DATA_SHAPED, Kind.RANDOM, Kind.SEQUENCE)


def _match(model: Model, node: Node) -> Match:
    if all(tensor.dtype != FLOAT16 for tensor in (*node.inputs, *node.outputs)):
        return None
    widening = Retyping(model, FLOAT16, FLOAT32, lambda cast: not _is_round_trip(model, cast))
    if constants := widening.constants_only_cast(node):
        return Rewrite([node], partial(widening.change_constants, constants), reason="its weights stay stored as half")
    if node.op in CASTS:
        return _match_cast(widening, node)
    positions = [position for position, tensor in enumerate(node.inputs) if tensor.dtype == FLOAT16]
    if not positions or not _gains(widening, node):
        return None
    if reason := _refusal(widening, node):
        return Refusal([node], reason)
    if not widening.is_possible(node, positions):
        return None

    def widen() -> None:
        if all(tensor.dtype != FLOAT32 for tensor in node.outputs):  # some operators mix the two types
            _record(model, node)
        widening.change_layer(node, positions)

    return Rewrite([node], widen, reason="its float16 is computed in float32")


def _record(model: Model, node: Node) -> None:
    for origin in origins_of(model, node):
        model.source_layers[origin.name] = replace(origin, is_float16=True)


def _match_cast(widening: Retyping, node: Node) -> Match:
    model, result = widening.model, node.outputs[0]
    if node.op == "CastLike" and result.dtype is not None:
        return as_cast_of(node, node.inputs[0], "the type is known")
    if result.dtype == FLOAT32 and (source := widening.skipped(node.inputs[0])):
        if any(map(_jumps, readers_behind_views(result))):
            return Refusal([node], "its reader's result depends on how the value is rounded")
        return as_cast_of(node, source, "the value is not rounded to float16 between two layers")
    cast = producer(node.inputs[0])
    if cast and is_cast(cast, FLOAT32) and cast.inputs[0].dtype == result.dtype == FLOAT16:
        return as_cast_of(node, cast.inputs[0], "it undoes the Cast before it")
    # A decomposed layer computes in float32 already, and ends in such a Cast.
    if result.dtype == FLOAT16 and any(o.type not in CASTS and not o.is_float16 for o in origins_of(model, node)):
        return Rewrite([node], partial(_record, model, node), reason="its float16 is computed in float32")
    return None


def _gains(widening: Retyping, node: Node) -> bool:
    """Tells whether the layer is of a kind that is widened, and is not left to another pass."""
    record = OPERATORS.get(node.op)
    if record is None or record.kind in _UNCHANGED_KINDS or subgraphs_in(node.attrs) or node.op == "Identity":
        return False
    if record.kind == Kind.SHAPE_READER:
        source = widening.skipped(node.inputs[0])
        return source is not None and source.dtype == FLOAT32
    constants = [tensor for tensor in node.inputs if isinstance(tensor, Constant)]
    if node.op == DEQUANTIZE or len(constants) < sum(bool(tensor.name) for tensor in node.inputs):
        return True
    # `fold-constants` evaluates it in float16, unless that would copy shared weights.
    return any(math.prod(tensor.shape) > SMALL_TENSOR and widening.model.readers(tensor) > 1 for tensor in constants)


def _refusal(widening: Retyping, node: Node) -> str | None:
    model = widening.model
    if _jumps(node):
        return "its result depends on how its input is rounded"
    if node.op == QUANTIZE and not (widening.skipped(node.inputs[0]) and node.outputs[0].dtype in (INT8, UINT8)):
        return "it rounds the quotient to float16"
    caches = node.inputs[:1] if node.op == "Concat" else node.inputs[4:6] if node.op == "Attention" else []
    if any(cache.name and not cache.inputs and growing_axis(cache) is not None for cache in caches):
        return "it appends to a cache, which stays float16"
    if node.op in VIEWS and (cast := _before_views(node)) and is_cast(cast, FLOAT16) and _is_round_trip(model, cast):
        return "it lies between a Cast to float16 and one back"
    return None


def _jumps(node: Node) -> bool:
    dtype = node.outputs[0].dtype
    return node.op in _JUMPING or (node.op in CASTS and dtype is not None and dtype.kind in "biu")


def _is_round_trip(model: Model, cast: Node) -> bool:
    """Tells whether the source casts a value to float16 and back, with only views in between."""

    def is_written(node: Node) -> bool:
        return node.op in CASTS and all(origin.type in CASTS for origin in origins_of(model, node))

    readers = readers_behind_views(cast.outputs[0])
    return is_written(cast) and any(is_written(node) and node.outputs[0].dtype == FLOAT32 for node in readers)


def _before_views(node: Node) -> Node | None:
    writer = producer(node.inputs[0])
    while writer and writer.op in VIEWS:
        writer = producer(writer.inputs[0])
    return writer


WIDEN_FLOAT16 = Pass(
    "widen-float16", "Computes float16 layers in float32, so that they fold and fuse.", Stage.CLEAN, _match
)
