"""ONNX Runtime's layer norms, with the sums and the embeddings that they take in."""

from collections.abc import Sequence

import onnx

from netconv.model.node import Tensor
from netconv.model.types import FLOAT32, NARROW_FLOATS
from netconv.passes.expand.contrib_layer import ContribLayer, Expansion

_SKIP_EPSILON = 1e-12


def _rms(layer: ContribLayer, x: Tensor, like: Tensor, scale: Tensor, epsilon: float, axis: int = -1) -> list[Tensor]:
    """The result, and the inverse root. `like` has the type of x. Squares of a narrow type would overflow."""
    is_narrow = layer.dtype(like) in NARROW_FLOATS
    wide = layer.add("Cast", x, to=onnx.TensorProto.FLOAT) if is_narrow else x
    axes = list(range(axis if axis < 0 else axis - layer.rank(like), 0))
    mean = layer.add("ReduceMean", layer.add("Mul", wide, wide), axes)
    least = layer.patch.constant(
        f"{layer.node.name}.epsilon", (FLOAT32 if is_narrow else layer.dtype(like)).type(epsilon)
    )
    inverse = layer.add("Reciprocal", layer.add("Sqrt", layer.add("Add", mean, least)))
    y = layer.add("Mul", wide, inverse)
    if is_narrow or layer.dtype(scale) != layer.dtype(like):
        y = layer.add("Cast", y, to=onnx.helper.np_dtype_to_tensor_dtype(layer.dtype(scale)))
    return [layer.add("Mul", y, scale), inverse]


def _simplified(layer: ContribLayer) -> Sequence[Tensor]:
    layer.only(stash_type=1)
    x = layer.input(0)
    return _rms(layer, x, x, layer.input(1), layer.option("epsilon", 1e-5), layer.option("axis", -1))


def _early_layer_norm(layer: ContribLayer) -> Sequence[Tensor]:
    """ONNX Runtime had it before ONNX did."""
    inputs = layer.input(0), layer.input(1), layer.optional(2)
    options = layer.options("axis", "epsilon", "stash_type")
    return layer.add_several(len(layer.node.outputs), "LayerNormalization", *inputs, **options)


def _skip(layer: ContribLayer) -> Sequence[Tensor | None]:
    total = layer.plus(layer.input(0), layer.optional(4), layer.input(1))
    epsilon = layer.option("epsilon", _SKIP_EPSILON)
    return [
        layer.add("LayerNormalization", total, layer.input(2), layer.optional(3), epsilon=epsilon),
        None,
        None,
        total,
    ]


def _skip_simplified(layer: ContribLayer) -> Sequence[Tensor | None]:
    total = layer.plus(layer.input(0), layer.optional(3), layer.input(1))
    y, _ = _rms(layer, total, layer.input(0), layer.input(2), layer.option("epsilon", _SKIP_EPSILON))
    return [y, None, None, total]


def _embed(layer: ContribLayer) -> Sequence[Tensor | None]:
    layer.option("mask_index_type", 0)  # it only says whether there is a second output
    ids, segments, mask = layer.input(0), layer.optional(1), layer.optional(7)
    positions = layer.optional(8) or layer.add("Range", 0, layer.size(ids, 1), 1)
    total = layer.plus(
        layer.add("Gather", layer.input(2), ids),
        layer.add("Gather", layer.input(3), positions),
        segments and layer.add("Gather", layer.input(4), segments),
    )
    epsilon = layer.option("epsilon", _SKIP_EPSILON)
    y = layer.add("LayerNormalization", total, layer.input(5), layer.input(6), epsilon=epsilon)
    if not layer.wants(1):
        return [y, None, total]
    ones = layer.add("Equal", mask, layer.number(1, mask)) if mask else layer.add("Less", ids, ids)
    lengths = layer.add("ReduceSum", layer.add("Cast", ones, to=onnx.TensorProto.INT32), [1], keepdims=0)
    return [y, lengths, total]


EXPANSIONS: dict[str, Expansion] = {
    "EmbedLayerNormalization": _embed,
    "SkipLayerNormalization": _skip,
    "SkipSimplifiedLayerNormalization": _skip_simplified,
}
# ONNX Runtime writes these without a domain.
UNMARKED: dict[str, Expansion] = {"LayerNormalization": _early_layer_norm, "SimplifiedLayerNormalization": _simplified}
