"""Operators whose result is a view of their input."""

from collections.abc import Sequence

import numpy as np

from netconv.ir.ops.record import Batch, Call, Kind, NotKnownError, Operator, rearranging
from netconv.ir.ops.shapes import axis_of, broadcast, factorized, like_input, product
from netconv.ir.sizes.size import clamped
from netconv.ir.types import Array, Dimension, Dimensions, is_symbol, labelled


def target_of(call: Call, position: int) -> list[Dimension]:
    """Returns an input that is a list of sizes."""
    if len(call.dims(position)) != 1:
        raise ValueError("Its list of sizes must be a vector")
    return list(call.sizes(position))


def _reshape_shape(call: Call) -> list[Sequence[Dimension]]:
    source = call.known(0).type.shape
    target = target_of(call, 1)
    if target.count(-1) > 1 or any(isinstance(size, int) and size < -1 for size in target):
        raise ValueError(f"{target} is no shape")
    if not call.attrs["allowzero"]:
        if source is not None and 0 in target[len(source) :]:
            raise ValueError("A 0 in its target copies an axis that the input lacks")
        target = [_zero_copied(size, source, axis) for axis, size in enumerate(target)]
    rest = [size for size in target if size != -1]
    left = None if source is None else _quotient(source, rest)
    if len(rest) == len(target) and isinstance(left, int) and left != 1 and 0 not in rest:
        raise ValueError(f"The elements do not make the shape {target}")
    return [[left if size == -1 else size for size in target]]


def _zero_copied(size: Dimension, source: Dimensions | None, axis: int) -> Dimension:
    """Resolves a size in a target, where 0 copies the input's.

    A symbol may be 0 too, so it holds only if the input is then empty.
    """
    if not isinstance(size, str):
        return (None if source is None else source[axis]) if size == 0 else size
    if source is not None and (axis >= len(source) or _is_empty_with(source, size)):
        return size
    return labelled([size])[0]


def _is_empty_with(shape: Dimensions, size: Dimension) -> bool:
    """Tells whether a tensor of this shape is empty whenever `size` is 0."""
    own, others = factorized([dim for dim in shape if is_symbol(dim)]), factorized([size])
    return own is not None and others is not None and own[1].keys() >= others[1].keys()


def _quotient(whole: Sequence[Dimension], part: Sequence[Dimension]) -> Dimension:
    """Divides the product of `whole` by that of `part`, once the symbols that both have are cancelled."""
    above, below = factorized(whole), factorized(part)
    if above is None or below is None:
        return None
    (total, symbols), (divisor, cancelled) = above, below
    if cancelled - symbols or not divisor:
        return None
    if total % divisor and not symbols:
        raise ValueError(f"{total} elements do not divide by {divisor}")
    return None if total % divisor else product([*(symbols - cancelled).elements(), total // divisor])


def _squeeze_shape(call: Call) -> list[Dimensions]:
    """Infers Squeeze. An empty list of axes counts as none, as in the engines."""
    dims = call.dims()
    if not (axes := {axis_of(axis, len(dims)) for axis in call.integers(1)}):
        return [tuple(extent for extent in call.shape() if extent != 1)]
    if any(isinstance(dims[axis], int) and dims[axis] != 1 for axis in axes):
        raise ValueError("Only an axis of extent 1 can be squeezed")
    return [tuple(dim for axis, dim in enumerate(dims) if axis not in axes)]


def _unsqueeze_shape(call: Call) -> list[Dimensions]:
    dims = iter(call.dims())
    axes = call.integers(1)
    rank = len(call.dims()) + len(axes)
    added = {axis_of(axis, rank) for axis in axes}
    if len(added) < len(axes) or not call.has(1):
        raise NotKnownError
    return [tuple(1 if axis in added else next(dims) for axis in range(rank))]


def _transposed_shape(call: Call) -> list[Dimensions]:
    dims = call.dims()
    order = call.attrs.get("perm") or range(len(dims))[::-1]
    if sorted(order) != list(range(len(dims))):
        raise NotKnownError
    return [tuple(dims[axis] for axis in order)]


def _clamped(start: int, end: int, step: int, extent: int) -> tuple[int, int]:
    start, end = (index + extent if index < 0 else index for index in (start, end))
    if step > 0:
        return clamped(start, 0, extent), clamped(end, 0, extent)
    return clamped(start, 0, extent - 1), clamped(end, -1, extent - 1)


def slice_range(start: int, end: int, step: int, extent: int) -> range:
    return range(*_clamped(start, end, step, extent), step)


def slice_bounds(call: Call) -> dict[int, tuple[Dimension, Dimension, Dimension]]:
    """Returns the start, end and step along each axis that is sliced."""
    starts, ends = target_of(call, 1), target_of(call, 2)
    steps = target_of(call, 4) if call.has(4) else [1] * len(starts)
    axes = [axis_of(axis, len(call.dims())) for axis in call.integers(3) or range(len(starts))]
    if 0 in steps or not len(set(axes)) == len(axes) == len(starts) == len(ends) == len(steps):
        raise ValueError("It needs a start, an end and a step other than 0 for each of its axes")
    return dict(zip(axes, zip(starts, ends, steps, strict=True), strict=True))


def _slice_shape(call: Call) -> list[Sequence[Dimension]]:
    dims = list(call.dims())
    for axis, (start, end, step) in slice_bounds(call).items():
        extent = dims[axis]
        if isinstance(start, int) and isinstance(end, int) and isinstance(step, int) and isinstance(extent, int):
            first, stop = _clamped(start, end, step, extent)
            dims[axis] = clamped(-((first - stop) // step), 0)
        elif not takes_all(start, end, step, extent):
            dims[axis] = None
    return [dims]


def takes_all(start: Dimension, end: Dimension, step: Dimension, extent: Dimension) -> bool:
    reaches_end = end >= (extent if isinstance(extent, int) else 2**31 - 1) if isinstance(end, int) else end == extent
    return (start, step) == (0, 1) and reaches_end and end is not None


def _sliced_axes(call: Call) -> list[int]:
    """Lists the axes that are not taken whole. Exporters write x[:, 0] with a slice of the whole batch."""
    return [axis for axis, bounds in slice_bounds(call).items() if not takes_all(*bounds, None)]


def _slice(call: Call) -> Array:
    x = call.value()
    for axis, (start, end, step) in slice_bounds(call).items():
        if not (isinstance(start, int) and isinstance(end, int) and isinstance(step, int)):
            raise NotKnownError
        x = x.take(np.array(slice_range(start, end, step, x.shape[axis]), np.intp), axis)
    return x


def _split_shapes(call: Call) -> list[Dimensions]:
    shape = call.shape()
    axis = axis_of(call.attrs["axis"], len(shape))
    parts = call.integers(1)
    if (count := call.attrs.get("num_outputs", 0)) > 0 and not call.has(1):
        each = -(-shape[axis] // count)
        parts = [each] * (count - 1) + [shape[axis] - each * (count - 1)]
    if not parts or any(part < 0 for part in parts) or sum(parts) != shape[axis] or len(parts) != len(call.outputs):
        raise NotKnownError
    return [(*shape[:axis], part, *shape[axis + 1 :]) for part in parts]


def _flatten_shape(call: Call) -> list[Dimensions]:
    dims = call.dims()
    axis = call.attrs["axis"]
    if abs(axis) > len(dims):
        raise NotKnownError
    return [(product(dims[:axis]), product(dims[axis:]))]


def _split(call: Call) -> list[Array]:
    axis = call.attrs["axis"]
    ends = np.cumsum([(output.shape or ())[axis] for output in call.outputs])
    return np.split(call.value(), ends[:-1], axis)


def _dropout(call: Call) -> list[Array]:
    if call.has(2) and call.value(2).any() and not (call.has(1) and not call.value(1).any()):
        raise ValueError("training mode is not supported")
    return [call.value(), np.ones(call.shape(), bool)]


def _reshaped(call: Call) -> Array:
    return call.value().reshape(call.result_shape)


OPERATORS = [
    Operator("Dropout", Kind.VIEW, (1, 2), evaluate=_dropout, batch=Batch.BROADCAST),
    rearranging(
        "Expand",
        lambda call: np.broadcast_to(call.value(), call.result_shape).copy(),
        kind=Kind.VIEW,
        structural=(1,),
        batch=Batch.EXPAND,
        shape=lambda call: [broadcast(call.dims(), target_of(call, 1))],
    ),
    rearranging("Flatten", _reshaped, kind=Kind.VIEW, shape=_flatten_shape, batch=Batch.RESHAPE),
    rearranging("Identity", Call.value, kind=Kind.VIEW, shape=like_input, batch=Batch.BROADCAST),
    rearranging("Reshape", _reshaped, kind=Kind.VIEW, structural=(1,), shape=_reshape_shape, batch=Batch.RESHAPE),
    rearranging(
        "Slice",
        _slice,
        kind=Kind.VIEW,
        structural=(1, 2, 3, 4),
        shape=_slice_shape,
        batch=Batch.OTHER_AXES,
        along=_sliced_axes,
    ),
    Operator("Split", Kind.VIEW, (1,), _split_shapes, evaluate=_split, takes_any_type=True, batch=Batch.OTHER_AXES),
    rearranging("Squeeze", _reshaped, kind=Kind.VIEW, structural=(1,), shape=_squeeze_shape, batch=Batch.RESHAPE),
    rearranging(
        "Transpose",
        lambda call: call.value().transpose(call.attrs.get("perm")).copy(),
        kind=Kind.VIEW,
        shape=_transposed_shape,
        batch=Batch.TRANSPOSE,
    ),
    rearranging("Unsqueeze", _reshaped, kind=Kind.VIEW, structural=(1,), shape=_unsqueeze_shape, batch=Batch.RESHAPE),
]
