"""Operators that arrange copies of their inputs."""

import numpy as np

from netconv.model.ops.record import Batch, Call, Operator, by_reference, rearranging
from netconv.model.types import Array


def _amounts(call: Call) -> Array:
    """Rows for before and after, a column for each axis."""
    amounts = np.zeros((2, len(call.dims())), np.int64)
    amounts[:, call.integers(3) or slice(None)] = call.value(1).reshape(2, -1)
    return amounts


def _pad(call: Call) -> Array:
    """A negative amount crops, before the rest is padded."""
    x, mode, amounts = call.value(), call.attrs["mode"], _amounts(call)
    growth, cuts = np.maximum(amounts, 0).T, np.maximum(-amounts, 0).T
    if not amounts.any():
        return x
    if mode == "constant":  # it may crop more than the input has
        x = np.pad(x, growth, constant_values=call.value(2).ravel()[0] if call.has(2) else x.dtype.type())
    x = x[tuple(slice(before, max(extent - after, 0)) for extent, (before, after) in zip(x.shape, cuts, strict=True))]
    return x if mode == "constant" else np.asarray(np.pad(x, growth, mode))


OPERATORS = [
    Operator("CenterCropPad", structural=(1,)),
    rearranging(
        "Concat", lambda call: np.concatenate(call.values(), call.attrs["axis"]), slice(None), batch=Batch.CONCAT
    ),
    Operator("DepthToSpace", evaluate=by_reference, batch=Batch.FIRST_AXIS),
    Operator(
        "Pad",
        structural=(1, 3),
        evaluate=_pad,
        batch=Batch.OTHER_AXES,
        along=lambda call: np.flatnonzero(_amounts(call).any(0)),
    ),
    Operator("SpaceToDepth", evaluate=by_reference, batch=Batch.FIRST_AXIS),
    rearranging(
        "Tile",
        lambda call: np.tile(call.value(), call.integers(1)),
        structural=(1,),
        batch=Batch.OTHER_AXES,
        along=lambda call: np.flatnonzero(call.value(1) != 1),
    ),
]
