"""Copies values to and from the device, and from one layout to another. Each copy is done when its call returns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from netconv.base.arrays import Array, DType, Shape
from netconv.base.limits import MOST_ELEMENTS
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl, raw
from netconv.runtime.execution.values import Place, Value


class RectCopy(NamedTuple):
    """A pitch is the bytes from one row to the next. `region` is the bytes of a row, and the number of rows."""

    target: Place
    target_pitch: int
    source: Place
    source_pitch: int
    region: Shape


class Copier:
    def __init__(self, device: Device, *, allows_zero_copy: bool) -> None:
        self.device = device
        self.is_zero_copy = allows_zero_copy and device.shares_memory
        self._queue = cl.CommandQueue(device.context)

    def place(self, value: Value) -> Place:
        """Returns where the value lies on the device, and puts it there first if it is only on the host."""
        if value.place is None:
            array = value.array
            assert array is not None
            if self.is_zero_copy and array.size:
                is_plain = array.flags.aligned and array.flags.c_contiguous
                value.place = self.device.zero_copy(array if is_plain else array.copy())
            else:
                value.place = self.device.allocate(array.nbytes, array), 0
        return value.place

    def array(self, value: Value) -> Array:
        """Returns the value's own array, which must not be changed."""
        if value.array is None:
            value.array = self._download(value)
        return value.array

    def new_array(self, value: Value) -> Array:
        return self._download(value) if value.array is None else value.array.copy()

    def _download(self, value: Value) -> Array:
        order = value.order or range(len(value.shape))
        array = np.empty([value.shape[axis] for axis in order], value.dtype)
        if array.size:
            buffer, offset = self.place(self._without_gaps(value))
            cl.enqueue_copy(self._queue, raw(array), buffer, src_offset=offset)
        return array.transpose(np.argsort(order)) if value.order else array

    def as_state(self, value: Value, name: str) -> Value:
        """Returns the value in memory that neither the caller nor another state can write to."""
        if value.array is not None:
            return Value(value.dtype, value.shape, place=(self.device.allocate(value.nbytes, value.array), 0))
        return value if value.appended_by in (None, name) else self.copied(value, ())

    def _without_gaps(self, value: Value) -> Value:
        return value if value.is_laid_out_for(()) else self.copied(value, ())

    def copied(self, value: Value, capacity: Shape) -> Value:
        """Returns a copy in a new buffer, which is laid out for the given capacity."""
        old, new = value.capacity or value.shape, capacity or value.shape
        padded = [axis for axis, extent in enumerate(value.shape) if old[axis] != extent or new[axis] != extent]
        if len(padded) > 1:  # a rectangular copy leaves gaps along one axis only
            return self.copied(self.copied(value, ()), capacity)
        buffer = self.device.allocate(math.prod(new) * value.dtype.itemsize)
        if value.nbytes:
            axis = padded[0] if padded else 0
            stride = math.prod(value.shape[axis + 1 :]) * value.dtype.itemsize
            region = value.shape[axis] * stride, math.prod(value.shape[:axis])
            self.copy_rects([RectCopy((buffer, 0), new[axis] * stride, self.place(value), old[axis] * stride, region)])
        return Value(value.dtype, value.shape, place=(buffer, 0), capacity=capacity)

    def join(self, parts: Sequence[Value], axis: int, *, as_new_axis: bool) -> Value:
        """Concatenates or stacks the parts. ValueError says that they do not fit each other."""
        first = parts[0]
        axis = _counted_from_start(axis, len(first.shape) + 1 if as_new_axis else len(first.shape))
        shapes = [(*part.shape[:axis], 1, *part.shape[axis:]) if as_new_axis else part.shape for part in parts]
        outer, inner = shapes[0][:axis], shapes[0][axis + 1 :]
        for part, shape in zip(parts, shapes, strict=True):
            has_other_shape = len(shape) != len(shapes[0]) or shape[:axis] != outer or shape[axis + 1 :] != inner
            if part.dtype != first.dtype or has_other_shape:
                raise ValueError(f"{first} and {part} cannot be joined")
        whole = self._empty(first.dtype, (*outer, sum(shape[axis] for shape in shapes), *inner))
        self._copy_parts(whole, [self._without_gaps(part) for part in parts], math.prod(outer), into_whole=True)
        return whole

    def split(self, whole: Value, axis: int, extents: Sequence[int] | None) -> tuple[Value, ...]:
        """Splits into parts of the given extents or, without any, into slices that lack the axis."""
        axis = _counted_from_start(axis, len(whole.shape))
        if extents is not None and (sum(extents) != whole.shape[axis] or min(extents, default=0) < 0):
            raise ValueError(f"an axis of {whole.shape[axis]} cannot be split into {list(extents)}")
        middles = [()] * whole.shape[axis] if extents is None else [(extent,) for extent in extents]
        parts = tuple(self._empty(whole.dtype, (*whole.shape[:axis], *m, *whole.shape[axis + 1 :])) for m in middles)
        self._copy_parts(self._without_gaps(whole), parts, math.prod(whole.shape[:axis]), into_whole=False)
        return parts

    def _empty(self, dtype: DType, shape: Shape) -> Value:
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(f"its output has more than {MOST_ELEMENTS:,} elements")
        return Value(dtype, shape, place=(self.device.allocate(math.prod(shape) * dtype.itemsize), 0))

    def _copy_parts(self, whole: Value, parts: Sequence[Value], rows: int, *, into_whole: bool) -> None:
        """Copies in either direction. Each row of the whole consists of that row of each part."""
        buffer, start = self.place(whole)
        copies = []
        for part in (part for part in parts if part.nbytes):
            width, pitch = part.nbytes // rows, whole.nbytes // rows
            if into_whole:
                copies.append(RectCopy((buffer, start), pitch, self.place(part), width, (width, rows)))
            else:
                copies.append(RectCopy(self.place(part), width, (buffer, start), pitch, (width, rows)))
            start += width
        self.copy_rects(copies)

    def copy_rects(self, copies: Sequence[RectCopy]) -> None:
        try:
            for (target, to), target_pitch, (source, start), source_pitch, region in copies:
                origins: dict[str, Any] = {
                    "dst_origin": (to % target_pitch, to // target_pitch),
                    "src_origin": (start % source_pitch, start // source_pitch),
                }
                pitches: dict[str, Any] = {"dst_pitches": (target_pitch,), "src_pitches": (source_pitch,)}
                cl.enqueue_copy(self._queue, target, source, region=region, **origins, **pitches)
        finally:
            self._queue.finish()


def _counted_from_start(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis}")
    return axis % rank
