"""Says in standard ONNX what a model records about half precision.

Layers that were float16 in the source become so again. Any other weights that are stored as half go behind a Cast.
"""

import math
from collections.abc import Callable
from typing import Any

from netconv.ir.bodies import opened_bodies
from netconv.ir.copying import copy_model
from netconv.ir.graph import Model, redirect_readers
from netconv.ir.half import CASTS, half_values, is_decomposed, is_exact_in_half, range_refusal, was_float16
from netconv.ir.inference import infer_types
from netconv.ir.node import Constant, Node, Tensor, Variable
from netconv.ir.operation import subgraphs_in
from netconv.ir.ops.quantization import RESCALING
from netconv.ir.ops.table import record_of
from netconv.ir.patching import Application
from netconv.ir.retyping import Retyping, as_cast_of, cast_to, is_cast
from netconv.ir.schemas import schema_of
from netconv.ir.types import FLOAT16, FLOAT32, SMALL_TENSOR


def with_float16(model: Model) -> Model:
    """Returns a copy of the model that has float16 tensors for whatever is half, or the model if nothing is."""
    has_layers = any(layer.is_float16 for layer in model.source_layers.values())
    if not has_layers and all(half_values(tensor) is None for tensor in model.tensors()):
        return model
    model = copy_model(model)
    model.names.reserve(model.known)
    model.unfuse()
    if has_layers and not _has_wide_scales(model):
        _in_every_graph(model, _narrow_layers)
        _in_every_graph(model, _drop_casts)
    for tensor in list(model.tensors()):
        if (half := half_values(tensor)) is not None and tensor.outputs:
            assert isinstance(tensor, Constant)
            _put_behind_cast(model, tensor)
            tensor.values = half
    model.tidy()
    infer_types(model)
    return model


def _has_wide_scales(model: Model) -> bool:
    """Tells whether the model was quantized in float32. Casts would then part its layers from their quantizers."""
    names = {layer.inputs[1] for layer in model.operations() if layer.op in RESCALING and was_float16(model, layer)}
    scales = (tensor for tensor in model.tensors() if isinstance(tensor, Constant) and tensor.name in names)
    return not all(is_exact_in_half(tensor.values) for tensor in scales)


def _put_behind_cast(model: Model, weights: Tensor) -> None:
    first = min(weights.outputs, key=model.position)
    wide = Variable(model.names.fresh(f"{weights.name}.float32"))
    redirect_readers(weights, wide)
    cast = Node("Cast", model.names.fresh(f"{weights.name}/Cast"), cast_to(FLOAT32), [weights], [wide])
    model.settle([cast], first)


def _in_every_graph(model: Model, change: Callable[[Retyping], None]) -> None:
    change(Retyping(model, FLOAT32, FLOAT16))
    model.tidy()
    for node in (node for node in model.graph.nodes if subgraphs_in(node.attrs)):
        with opened_bodies(model, node) as bodies:
            for body in bodies:
                _in_every_graph(body, change)


def _narrow_layers(narrowing: Retyping) -> None:
    for node in list(narrowing.model.graph.nodes):
        if (positions := _narrowed_inputs(narrowing.model, node)) and narrowing.is_possible(node, positions):
            narrowing.change_layer(node, positions)


def _drop_casts(narrowing: Retyping) -> None:
    """Removes the Casts of weights, those that undo another, and those that nothing reads."""
    for node in narrowing.model.graph.nodes[::-1]:
        narrowing.change_constants(narrowing.constants_only_cast(node))
        if not node.outputs or node.op != "Cast":
            continue
        source = narrowing.skipped(node.inputs[0]) or node.inputs[0]
        if is_cast(node, FLOAT16) and source.dtype == FLOAT16:
            Application(narrowing.model, as_cast_of(node, source)).apply(folds=False)
        else:
            narrowing.drop_if_unread(node.outputs[0])


def _narrowed_inputs(model: Model, node: Node) -> list[int]:
    """Lists the inputs that become float16. There are none if the layer stays float32."""
    schema: Any = schema_of(node.op, model.opset)
    if schema is None or node.op in CASTS or not was_float16(model, node) or is_decomposed(model, node):
        return []
    positions = []
    for position, tensor in enumerate(node.inputs):
        formal = schema.inputs[min(position, len(schema.inputs) - 1)]
        is_setting = position in record_of(node.op).structural and formal.type_str != schema.outputs[0].type_str
        if tensor.dtype == FLOAT32 and "tensor(float16)" in formal.types and not is_setting:
            positions.append(position)
    return positions if all(_fits(node.inputs[position]) for position in positions) else []


def _fits(tensor: Tensor) -> bool:
    """Tells whether an operand may become float16. The passes have decided that for large matrices."""
    if not isinstance(tensor, Constant) or half_values(tensor) is not None:
        return True
    return math.prod(tensor.shape) <= max(SMALL_TENSOR, *tensor.shape, 0) and not range_refusal(tensor.values)
