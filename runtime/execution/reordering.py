"""Reorders the rows of a state on the device, as beam search does after each step.

The rows go to another buffer, so a reordering that fails or is interrupted loses nothing. A cache alternates between
two buffers. Beams share most of their past, so the other buffer holds most of each row already, and only the rest is
copied.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from netconv.base.arrays import Array, Shape
from netconv.base.errors import NetconvError
from netconv.base.limits import MOST_ELEMENTS
from netconv.runtime.execution.batch_axes import with_extent
from netconv.runtime.execution.copier import Copier, RectCopy
from netconv.runtime.execution.values import BufferPool, Value


class _Rows(NamedTuple):
    """A value of a state, and which parts of its rows are known to be equal."""

    value: Value
    batch_axis: int
    # [rows, positions]: the row that each position was computed in. Two rows are equal where their origins are.
    # Positions count along the axis that the state grows on. If it does not grow, a whole row is one.
    origins: Array


class _History(NamedTuple):
    result: _Rows  # of the last reordering
    spare: _Rows | None  # an earlier value of the cache, whose buffer the next reordering may take


class Reorderer:
    def __init__(self, copier: Copier) -> None:
        self._copier = copier
        self._histories: dict[str, _History] = {}
        self._pools: dict[str, BufferPool] = defaultdict(BufferPool)  # for the states that do not grow in place

    def reordered(self, state: Mapping[str, Value], axes: Mapping[str, int], indices: Array) -> dict[str, Value]:
        """Returns the state with those rows along each of the axes. The given values stay whole."""
        earlier = self._histories
        self._histories = {}  # if this call fails, a spare buffer may be half written and must not be trusted
        in_use = {self._copier.place(value)[0] for value in state.values()}
        histories: dict[str, _History] = {}
        copies: list[RectCopy] = []
        for name, axis in axes.items():
            value, history = state[name], earlier.get(name)
            if value.padded_axis == axis or value.appended_by not in (None, name):
                value = self._copier.copied(value, ())
            last, spare = history if history and _continues(value, axis, history.result) else (None, None)
            old = _rows_of(value, axis, last)
            origins = old.origins[indices]
            if np.array_equal(origins, old.origins):  # as when all beams have the same encoder's cache
                histories[name] = _History(old, spare)
                continue
            new = old._replace(value=_resized(value, name, axis, len(indices)), origins=origins)
            if spare and _is_same_cache(spare, new) and self._copier.place(spare.value)[0] not in in_use:
                new.value.place, starts = spare.value.place, _first_differences(spare.origins, origins)
            else:
                self._give_buffer(name, new.value)
                starts = [0] * len(indices)
            copies += _row_copies(new, old, tuple(indices.tolist()), tuple(starts))
            histories[name] = _History(new, old if _is_same_cache(old, new) else None)
        self._copier.copy_rects(copies)
        self._histories = histories
        return {**state, **{name: history.result.value for name, history in histories.items()}}

    def _give_buffer(self, name: str, value: Value) -> None:
        if value.appended_by is None:
            self._pools[name].give_buffer(value, self._copier.device)
        else:
            value.place = self._copier.device.allocate(math.prod(value.capacity) * value.dtype.itemsize), 0


def _continues(value: Value, axis: int, last: _Rows) -> bool:
    """Whether the value is the last reordering's result, or that result with further positions appended."""
    is_appended = value.appended_by is not None and value.place == last.value.place
    return axis == last.batch_axis and (value is last.value or is_appended)


def _rows_of(value: Value, axis: int, last: _Rows | None) -> _Rows:
    """Extends the last reordering's origins. A position that has been computed since then originates in its row."""
    growing = value.padded_axis
    origins = np.empty((value.shape[axis], 1 if growing is None else value.shape[growing]), np.int32)
    origins[:] = np.arange(len(origins))[:, None]
    if last:
        origins[:, : 1 if growing is None else last.value.shape[growing]] = last.origins
    return _Rows(value, axis, origins)


def _resized(value: Value, name: str, axis: int, rows: int) -> Value:
    """Returns a value without a buffer. A cache keeps its spare capacity, so that the next run appends in place."""
    resized = Value(value.dtype, with_extent(value.shape, axis, rows))
    if value.appended_by is not None:
        resized.capacity, resized.appended_by = with_extent(value.capacity, axis, rows), name
    if math.prod(resized.capacity or resized.shape) > MOST_ELEMENTS:
        raise NetconvError(f"With {rows:,} rows, the state {name!r} would have more than {MOST_ELEMENTS:,} elements.")
    return resized


def _is_same_cache(one: _Rows, other: _Rows) -> bool:
    """Whether both are values of one cache, and have the same layout."""
    layouts = {(rows.value.appended_by, rows.value.capacity) for rows in (one, other)}
    return len(layouts) == 1 and one.value.appended_by is not None


def _first_differences(held: Array, wanted: Array) -> list[int]:
    """Returns for each row the first position that a buffer with the origins `held` lacks."""
    is_equal = held == wanted[:, : held.shape[1]]
    starts: list[int] = np.logical_and.accumulate(is_equal, axis=1).sum(axis=1).tolist()
    return starts


class _Layout(NamedTuple):
    """How a value lies in its buffer. The caches of a decoder's layers have the same, and so share their copies."""

    itemsize: int
    shape: Shape
    capacity: Shape
    batch_axis: int
    growing_axis: int | None

    @classmethod
    def of(cls, rows: _Rows) -> "_Layout":
        value = rows.value
        return cls(value.dtype.itemsize, value.shape, value.capacity or value.shape, rows.batch_axis, value.padded_axis)

    def bytes_from(self, axis: int) -> int:
        return math.prod(self.capacity[axis:]) * self.itemsize

    def offset(self, block_axis: int, block: int, row: int, position: int) -> int:
        along = 0 if self.growing_axis is None else position * self.bytes_from(self.growing_axis + 1)
        return block * self.bytes_from(block_axis) + row * self.bytes_from(self.batch_axis + 1) + along


def _row_copies(new: _Rows, old: _Rows, sources: tuple[int, ...], starts: tuple[int, ...]) -> list[RectCopy]:
    """Returns the copies that fill each row of `new` with its source in `old`, from its starting position on."""
    assert new.value.place is not None
    assert old.value.place is not None
    (target, target_start), (source, source_start) = new.value.place, old.value.place
    return [
        RectCopy((target, target_start + to), target_pitch, (source, source_start + at), source_pitch, region)
        for to, target_pitch, at, source_pitch, region in _rectangles(_Layout.of(new), _Layout.of(old), sources, starts)
    ]


@functools.lru_cache(4)
def _rectangles(
    new: _Layout, old: _Layout, sources: tuple[int, ...], starts: tuple[int, ...]
) -> list[tuple[int, int, int, int, tuple[int, int]]]:
    """Each has the fields of a `RectCopy`, with offsets from the start of the values."""
    # A rectangle leaves gaps along one axis, the later of the two. Any axes before the earlier take further copies.
    earlier, later = sorted((new.batch_axis, new.growing_axis or 0))
    extents = list(with_extent(new.shape, new.batch_axis, 1))
    rectangles = []
    for row, (source, start) in enumerate(zip(sources, starts, strict=True)):
        if new.growing_axis is not None:
            extents[new.growing_axis] = new.shape[new.growing_axis] - start
        region = math.prod(extents[later:]) * new.itemsize, math.prod(extents[earlier:later])
        for block in range(math.prod(extents[:earlier]) if all(region) else 0):
            to, at = new.offset(earlier, block, row, start), old.offset(earlier, block, source, start)
            rectangles.append((to, new.bytes_from(later), at, old.bytes_from(later), region))
    return rectangles
