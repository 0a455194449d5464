"""Operators that arrange copies of their inputs."""

import numpy as np

from netconv.ir.ops.record import Batch, Call, NotKnownError, Operator, by_reference, rearranging
from netconv.ir.ops.shapes import axis_of
from netconv.ir.types import Array, Shape


def _amounts(call: Call) -> Array:
    """Returns a Pad's amounts, with rows for before and after, and a column for each axis."""
    amounts = np.zeros((2, len(call.dims())), np.int64)
    amounts[:, call.integers(3) or slice(None)] = call.value(1).reshape(2, -1)
    return amounts


def _pad(call: Call) -> Array:
    """Evaluates Pad. A negative amount crops, before the rest is padded."""
    x = call.value()
    mode = call.attrs["mode"]
    amounts = _amounts(call)
    growth, cuts = np.maximum(amounts, 0).T, np.maximum(-amounts, 0).T
    if not amounts.any():
        return x
    if mode == "constant":  # it may crop more than the input has
        x = np.pad(x, growth, constant_values=call.value(2).ravel()[0] if call.has(2) else x.dtype.type())
    x = x[tuple(slice(before, max(extent - after, 0)) for extent, (before, after) in zip(x.shape, cuts, strict=True))]
    return x if mode == "constant" else np.asarray(np.pad(x, growth, mode))


def _concat_shape(call: Call) -> list[Shape]:
    first, *others = map(call.shape, range(len(call.inputs)))
    axis = axis_of(call.attrs["axis"], len(first))
    if any(len(o) != len(first) or (o[:axis], o[axis + 1 :]) != (first[:axis], first[axis + 1 :]) for o in others):
        raise NotKnownError
    return [(*first[:axis], sum(shape[axis] for shape in (first, *others)), *first[axis + 1 :])]


def _pad_shape(call: Call) -> list[list[int]]:
    shape = list(call.shape())
    amounts = call.integers(1)
    axes = [axis_of(axis, len(shape)) for axis in call.integers(3) or range(len(shape))]
    if len(amounts) != 2 * len(set(axes)) or len(amounts) != 2 * len(axes) or len(call.dims(1)) != 1:
        raise NotKnownError
    for position, axis in enumerate(axes):
        shape[axis] += sum(amounts[position :: len(axes)])
    if any(extent < 0 for extent in shape):
        raise NotKnownError
    return [shape]


def _tile_shape(call: Call) -> list[list[int]]:
    shape = call.shape()
    repeats = call.integers(1)
    if call.dims(1) != (len(shape),) or any(count < 0 for count in repeats):
        raise NotKnownError
    return [[extent * count for extent, count in zip(shape, repeats, strict=True)]]


def _blocks_shape(call: Call) -> list[Shape]:
    if len(call.dims()) != 4 or (block := call.attrs["blocksize"]) < 1:
        raise NotKnownError
    batch, channels, height, width = call.shape()
    if call.op == "DepthToSpace":
        return [(batch, channels // block**2, height * block, width * block)]
    return [(batch, channels * block**2, height // block, width // block)]


OPERATORS = [
    Operator("CenterCropPad", structural=(1,)),
    rearranging(
        "Concat",
        lambda call: np.concatenate(call.values(), call.attrs["axis"]),
        slice(None),
        shape=_concat_shape,
        batch=Batch.CONCAT,
    ),
    Operator("DepthToSpace", shape=_blocks_shape, evaluate=by_reference, batch=Batch.FIRST_AXIS),
    Operator(
        "Pad",
        structural=(1, 3),
        shape=_pad_shape,
        evaluate=_pad,
        batch=Batch.OTHER_AXES,
        along=lambda call: np.flatnonzero(_amounts(call).any(0)),
    ),
    Operator("SpaceToDepth", shape=_blocks_shape, evaluate=by_reference, batch=Batch.FIRST_AXIS),
    rearranging(
        "Tile",
        lambda call: np.tile(call.value(), call.integers(1)),
        structural=(1,),
        shape=_tile_shape,
        batch=Batch.OTHER_AXES,
        along=lambda call: np.flatnonzero(call.value(1) != 1),
    ),
]
