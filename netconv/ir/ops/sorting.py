"""Operators that find the positions of extreme values. NaN counts as the largest, and the first of equals wins."""

import numpy as np

from netconv.ir.ops.record import Batch, Call, NotKnownError, Operator
from netconv.ir.ops.shapes import axis_of
from netconv.ir.types import Array, Shape


def _ranked(x: Array, axis: int, *, largest: bool) -> Array:
    if not largest:
        return np.argsort(x, axis, stable=True)
    return np.asarray(x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=True), axis))


def _top_k(call: Call) -> list[Array]:
    x = call.value()
    axis = call.attrs["axis"]
    best = _ranked(x, axis, largest=call.attrs["largest"]).take(np.arange(call.integers(1)[0]), axis)
    return [np.take_along_axis(x, best, axis), best]


def _arg_extreme(call: Call) -> Array:
    x = call.value()
    axis = call.attrs["axis"]
    is_last = call.attrs["select_last_index"]
    best = _ranked(np.flip(x, axis) if is_last else x, axis, largest=call.op == "ArgMax").take(0, axis)
    return np.reshape(x.shape[axis] - 1 - best if is_last else best, call.result_shape)


def _top_k_shape(call: Call) -> list[Shape]:
    shape = call.shape()
    counts = call.integers(1)
    axis = axis_of(call.attrs["axis"], len(shape))
    if call.dims(1) != (1,) or not 0 <= counts[0] <= shape[axis]:
        raise NotKnownError
    return [(*shape[:axis], *counts, *shape[axis + 1 :])]


OPERATORS = [
    Operator("ArgMax", evaluate=_arg_extreme, batch=Batch.OTHER_AXES),
    Operator("ArgMin", evaluate=_arg_extreme, batch=Batch.OTHER_AXES),
    Operator("Hardmax", batch=Batch.OTHER_AXES),
    Operator("TopK", structural=(1,), shape=_top_k_shape, evaluate=_top_k, batch=Batch.OTHER_AXES),
]
