"""Which tensors `--precision fp16` stores as half. Kernels compute in float32 whatever they read."""

from collections.abc import Collection

import numpy as np

from netconv.analysis.tables import tied_transposes
from netconv.ir.graph import Model, readers_behind_views
from netconv.ir.half import half_values, is_decomposed, was_float16
from netconv.ir.node import Constant, Node, Tensor
from netconv.ir.ops.quantization import RESCALING
from netconv.ir.ops.table import GROUP_HEADS, LINEAR, VIEWS
from netconv.ir.types import FLOAT32
from netconv.runtime.options import Precision

_WEIGHTED = LINEAR | {"Gather"}
_NARROWING = (GROUP_HEADS | {"Concat", "Gather", "Pad"}) - {"BitCast", "Cast", "CastLike"}
# A small error in what these read is a large one in what they give. Masked scores do not even fit.
_SENSITIVE_INPUTS = dict.fromkeys(("Log", "LogSoftmax", "Pow", "Reciprocal", "Softmax", "Sqrt"), 0)
_SENSITIVE_INPUTS |= dict.fromkeys(("Div", *RESCALING), 1)
# Below this, even a tensor's largest weights are close to losing digits.
_SMALLEST_PEAK = 2.0**-10


def _is_float16_model(model: Model) -> bool:
    """Tells whether the source multiplies in float16. Half precision is then the model's default."""
    return not model.training_states and any(op.op in LINEAR and was_float16(model, op) for op in model.operations())


def precision_of(model: Model, asked: Precision | None) -> Precision | None:
    return asked or ("fp16" if _is_float16_model(model) else None)


def half_tensors(model: Model, kept: Collection[str]) -> frozenset[str]:
    """The tensors to store as half: the weights of convolutions, products and embeddings, and what follows from them.

    Masks, positions and whatever else comes from the inputs alone stay float32. So do the model's
    outputs, the weights and outputs of the `kept` source layers, and what a float16 model has in float32.
    """
    activations: set[str] = set()
    half: set[str] = set()
    wide = {tensor.name for tensor in model.graph.outputs}
    tied = tied_transposes(model)
    follows_source = _is_float16_model(model)
    for group in (group for group in model.layers() if group[0].outputs[0].name not in tied):
        names = {name for node in group for name in model.source_names(node)}
        is_kept = not names.isdisjoint(kept)
        if follows_source and group[-1].op not in VIEWS:
            is_kept = is_kept or not was_float16(model, group[-1])
            wide.update(tensor.name for tensor in group[-1].outputs if _stays_inside(model, group[-1], tensor))
        chosen = half if group[0].op in _NARROWING and not is_kept else wide
        for node in group:
            weights = {tensor.name for tensor in node.inputs[:2] if node.op in _WEIGHTED and _suits_half(tensor)}
            chosen.update(weights, (t.name for t in node.inputs if t.name in tied))
            wide.update(
                tensor.name for tensor in node.inputs if isinstance(tensor, Constant) and tensor.name not in weights
            )
            if weights or node.op in LINEAR or any(tensor.name in activations for tensor in node.inputs):
                results = node.outputs[:1] if node.op == "DynamicQuantizeLinear" else node.outputs  # not its scale
                activations.update(tensor.name for tensor in results)
            if is_kept or node.op not in VIEWS:  # a view has its input's type
                chosen.update(tensor.name for tensor in node.outputs if tensor.name in activations)
    for node in reversed(model.graph.nodes):
        if node.op in _SENSITIVE_INPUTS or (node.op in VIEWS and any(tensor.name in wide for tensor in node.outputs)):
            wide.add(node.inputs[_SENSITIVE_INPUTS.get(node.op, 0)].name)
    # An in-place concat has one type for all its parts.
    wide |= model.placement.enclosing(model.placement.homes.keys() - (half - wide))
    return frozenset(half - wide)


def _stays_inside(model: Model, layer: Node, result: Tensor) -> bool:
    """Tells whether a result lies inside a decomposed operator, which rounds only its own results."""
    if not is_decomposed(model, layer):
        return False
    return all(model.source_layer(reader) == model.source_layer(layer) for reader in readers_behind_views(result))


def _suits_half(tensor: Tensor) -> bool:
    if not isinstance(tensor, Constant) or tensor.dtype != FLOAT32 or len(tensor.shape) < 2:
        return False
    if (half := half_values(tensor)) is not None:  # NumPy compares their bits much faster
        peak = (half.view(np.uint16) & 0x7FFF).max(initial=0).view(np.float16)
    else:
        values = tensor.values
        peak = max(values.max(initial=0), -values.min(initial=0))
    return bool(_SMALLEST_PEAK <= peak <= np.finfo(np.float16).max)
