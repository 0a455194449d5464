"""ONNX Runtime's layer norms, with the sums and the embeddings that they take in."""

from collections.abc import Sequence

import onnx

from netconv.ir.node import Tensor
from netconv.passes.expand.contrib_layer import ContribLayer, Expansion

_SKIP_EPSILON = 1e-12


def _rms(layer: ContribLayer, x: Tensor, like: Tensor, scale: Tensor, epsilon: float, axis: int = -1) -> list[Tensor]:
    """Adds an RMSNorm. It returns the result, in the scale's type, and the inverse root. x has its type from `like`."""
    axes = list(range(axis if axis < 0 else axis - layer.rank(like), 0))
    mean = layer.add("ReduceMean", layer.add("Mul", x, x), axes)
    inverse = layer.add("Reciprocal", layer.add("Sqrt", layer.add("Add", mean, layer.number(epsilon, like))))
    y = layer.add("Mul", x, inverse)
    if layer.computed_type(scale) != layer.computed_type(like):
        y = layer.cast(y, layer.computed_type(scale))
    return [layer.rounded(layer.add("Mul", y, scale), scale), inverse]


def _simplified(layer: ContribLayer) -> Sequence[Tensor]:
    layer.only(stash_type=1)
    x = layer.input(0)
    return _rms(layer, x, x, layer.input(1), layer.option("epsilon", 1e-5), layer.option("axis", -1))


def _early_layer_norm(layer: ContribLayer) -> Sequence[Tensor]:
    """Decomposes the LayerNormalization that ONNX Runtime had before ONNX did."""
    inputs = layer.input(0), layer.input(1), layer.optional(2)
    options = layer.options("axis", "epsilon", "stash_type")
    y, *statistics = layer.add_several(len(layer.node.outputs), "LayerNormalization", *inputs, **options)
    return [layer.rounded(y, layer.input(1)), *statistics]


def _skip(layer: ContribLayer) -> Sequence[Tensor | None]:
    total = layer.plus(layer.input(0), layer.optional(4), layer.input(1))
    epsilon = layer.option("epsilon", _SKIP_EPSILON)
    y = layer.add("LayerNormalization", total, layer.input(2), layer.optional(3), epsilon=epsilon)
    return [layer.rounded(y), None, None, layer.rounded(total) if layer.wants(3) else None]


def _skip_simplified(layer: ContribLayer) -> Sequence[Tensor | None]:
    total = layer.plus(layer.input(0), layer.optional(3), layer.input(1))
    y, _ = _rms(layer, total, layer.input(0), layer.input(2), layer.option("epsilon", _SKIP_EPSILON))
    return [y, None, None, layer.rounded(total) if layer.wants(3) else None]


def _embed(layer: ContribLayer) -> Sequence[Tensor | None]:
    layer.option("mask_index_type", 0)  # it only says whether there is a second output
    ids, token_types, mask = layer.input(0), layer.optional(1), layer.optional(7)
    positions = layer.optional(8) or layer.add("Range", 0, layer.size(ids, 1), 1)
    total = layer.plus(
        layer.looked_up(layer.input(2), ids),
        layer.looked_up(layer.input(3), positions),
        token_types and layer.looked_up(layer.input(4), token_types),
    )
    epsilon = layer.option("epsilon", _SKIP_EPSILON)
    y = layer.add("LayerNormalization", total, layer.input(5), layer.input(6), epsilon=epsilon)
    y = layer.rounded(y, layer.input(2))
    embedded = layer.rounded(total, layer.input(2)) if layer.wants(2) else None
    if not layer.wants(1):
        return [y, None, embedded]
    ones = layer.add("Equal", mask, layer.number(1, mask)) if mask else layer.add("Less", ids, ids)
    lengths = layer.add("ReduceSum", layer.add("Cast", ones, to=onnx.TensorProto.INT32), [1], keepdims=0)
    return [y, lengths, embedded]


EXPANSIONS: dict[str, Expansion] = {
    "EmbedLayerNormalization": _embed,
    "SkipLayerNormalization": _skip,
    "SkipSimplifiedLayerNormalization": _skip_simplified,
}
# ONNX Runtime writes these without a domain.
UNMARKED: dict[str, Expansion] = {"LayerNormalization": _early_layer_norm, "SimplifiedLayerNormalization": _simplified}
