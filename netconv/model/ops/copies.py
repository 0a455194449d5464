"""Operators that arrange copies of their inputs."""

import numpy as np

from netconv.model.ops.record import Call, Operator, by_reference, rearranging
from netconv.model.types import Array


def _pad(call: Call) -> Array:
    """A negative amount crops, before the rest is padded."""
    x, mode = call.value(), call.attrs["mode"]
    amounts = np.zeros((2, x.ndim), np.int64)
    amounts[:, call.integers(3) or slice(None)] = call.value(1).reshape(2, -1)
    growth, cuts = np.maximum(amounts, 0).T, np.maximum(-amounts, 0).T
    if not amounts.any():
        return x
    if mode == "constant":  # it may crop more than the input has
        x = np.pad(x, growth, constant_values=call.value(2).ravel()[0] if call.has(2) else x.dtype.type())
    x = x[tuple(slice(before, max(extent - after, 0)) for extent, (before, after) in zip(x.shape, cuts, strict=True))]
    return x if mode == "constant" else np.asarray(np.pad(x, growth, mode))


OPERATORS = [
    Operator("CenterCropPad", structural=(1,)),
    rearranging("Concat", lambda call: np.concatenate(call.values(), call.attrs["axis"]), slice(None)),
    Operator("DepthToSpace", evaluate=by_reference),
    Operator("Pad", structural=(1, 3), evaluate=_pad),
    Operator("SpaceToDepth", evaluate=by_reference),
    rearranging("Tile", lambda call: np.tile(call.value(), call.integers(1)), structural=(1,)),
]
