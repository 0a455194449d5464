"""Softmax and the normalizations."""

import numpy as np

from netconv.ir.ops.elementwise import widened
from netconv.ir.ops.record import Batch, Call, Kind, Operator
from netconv.ir.ops.reductions import total
from netconv.ir.ops.shapes import axis_of, like_input
from netconv.ir.types import FLOAT64, Array, Dimensions


def _softmax(call: Call) -> Array:
    x = call.value().astype(FLOAT64)
    axes = (call.attrs["axis"],)
    shifted = x - x.max(axes, keepdims=True, initial=-np.inf)
    if call.op == "Softmax":
        return np.asarray(np.exp(shifted) / total(np.exp(shifted), axes))
    # The peak's own term of 1 is left out of the sum, where it would hide small ones.
    others = total(np.exp(shifted) * (shifted != 0), axes) + ((shifted == 0).sum(axes, keepdims=True) - 1)
    return np.asarray(shifted - np.log1p(others))


def _lp_norm(call: Call) -> Array:
    x = widened(call.value())
    p = call.attrs["p"]
    norm = total(abs(x) ** p, (call.attrs["axis"],)) ** (1 / p)
    return np.where(norm == 0, 0, x / norm)


def _layer_norm_shapes(call: Call) -> list[Dimensions]:
    """Returns the shape of the result, and that of the mean and the inverse deviation."""
    dims = call.dims()
    axis = axis_of(call.attrs["axis"], len(dims))
    return [dims, dims[:axis] + (1,) * (len(dims) - axis)]


def _normalized_axes(call: Call) -> range:
    """Returns the normalized axes, with any further ones that the scale or bias covers."""
    rank = len(call.dims())
    widest = max(len(call.dims(p)) for p in range(1, len(call.inputs)) if call.has(p))
    return range(min(call.attrs["axis"] % rank, rank - widest), rank)


OPERATORS = [
    Operator("GroupNormalization", Kind.NORMALIZATION, shape=like_input, batch=Batch.FIRST_AXIS),
    Operator("InstanceNormalization", Kind.NORMALIZATION, batch=Batch.FIRST_AXIS),
    Operator(
        "LayerNormalization",
        Kind.NORMALIZATION,
        shape=_layer_norm_shapes,
        batch=Batch.OTHER_AXES,
        along=_normalized_axes,
    ),
    Operator("LogSoftmax", Kind.NORMALIZATION, evaluate=_softmax, batch=Batch.OTHER_AXES),
    Operator("LpNormalization", evaluate=_lp_norm, batch=Batch.OTHER_AXES),
    Operator("LRN", batch=Batch.FIRST_AXIS),
    Operator(
        "MeanVarianceNormalization", shape=like_input, batch=Batch.OTHER_AXES, along=lambda call: call.attrs["axes"]
    ),
    Operator("RMSNormalization", Kind.NORMALIZATION, batch=Batch.OTHER_AXES, along=_normalized_axes),
    Operator("Softmax", Kind.NORMALIZATION, evaluate=_softmax, batch=Batch.OTHER_AXES),
]
