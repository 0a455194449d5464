"""The Gather and Scatter operators. NumPy refuses an index out of range, as a run does."""

import numpy as np

from netconv.ir.ops.elementwise import widened
from netconv.ir.ops.record import Batch, Call, NotKnownError, Operator, rearranging
from netconv.ir.ops.shapes import axis_of, like_input
from netconv.ir.types import Array, Shape

_COMBINE = {"add": np.add, "max": np.maximum, "min": np.minimum, "mul": np.multiply}


def _along_axis(call: Call) -> tuple[Array, ...]:
    """Returns NumPy indices that are each index's own position, with the index itself along the axis."""
    places = list(np.indices(call.shape(1), sparse=True))
    places[call.attrs["axis"]] = call.value(1)
    return tuple(places)


def _tuples(call: Call) -> tuple[Array, ...]:
    batches = np.indices(call.shape(1)[:-1], sparse=True)[: call.attrs.get("batch_dims", 0)]
    return (*batches, *np.moveaxis(call.value(1), -1, 0))


def _scatter(call: Call) -> Array:
    y = widened(call.value()).copy()
    places = _tuples(call) if call.op == "ScatterND" else _along_axis(call)
    if (reduction := call.attrs["reduction"]) == "none":
        y[places] = call.value(2)
    elif reduction in _COMBINE:
        _COMBINE[reduction].at(y, places, call.value(2))
    else:
        raise NotKnownError
    return y


def _gather_shape(call: Call) -> list[Shape]:
    shape = call.shape()
    axis = axis_of(call.attrs["axis"], len(shape))
    return [(*shape[:axis], *call.shape(1), *shape[axis + 1 :])]


def _elements_shape(call: Call) -> list[Shape]:
    axis_of(call.attrs["axis"], len(call.dims()))
    return [call.shape(1)]


def _tuples_shape(call: Call) -> list[Shape]:
    shape, (*outer, count), shared = call.shape(), call.shape(1), call.attrs["batch_dims"]
    if not 0 <= shared <= len(outer) or shared + count > len(shape):
        raise NotKnownError
    return [(*outer, *shape[shared + count :])]


def _unpooled_shape(call: Call) -> list[Shape]:
    if not call.has(2):
        raise NotKnownError
    return [tuple(call.integers(2))]


OPERATORS = [
    rearranging(
        "Gather",
        lambda call: call.value().take(call.value(1), call.attrs["axis"]),
        shape=_gather_shape,
        batch=Batch.GATHER,
    ),
    rearranging(
        "GatherElements", lambda call: call.value()[_along_axis(call)], shape=_elements_shape, batch=Batch.CONCAT
    ),
    rearranging("GatherND", lambda call: call.value()[_tuples(call)], shape=_tuples_shape),
    Operator("MaxUnpool", structural=(2,), shape=_unpooled_shape),
    Operator("ReverseSequence"),
    Operator("ScatterElements", shape=like_input, evaluate=_scatter),
    Operator("ScatterND", shape=like_input, evaluate=_scatter),
    Operator("TensorScatter", shape=like_input),
]
