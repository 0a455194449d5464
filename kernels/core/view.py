"""A tensor on the device: a storage, an offset and strides, all counted in elements."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from netconv.model.types import FLOAT32, Array, DType, Shape


@dataclass(eq=False)
class Storage:
    """Device memory, before it has an address."""

    dtype: DType
    size: int
    contents: Callable[[], Array] | None = None  # for constants; called only if a kernel reads them
    key: Hashable = None  # constants with one key are uploaded once for all plans of a session
    is_narrowed: bool = False  # half where the model says float32, so stores are watched for their range

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Strides without gaps. `order` lists the axes from outermost to innermost."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True)
class View:
    storage: Storage
    offset: int
    shape: Shape
    strides: Shape

    @classmethod
    def empty(cls, shape: Shape, dtype: DType = FLOAT32, order: Sequence[int] | None = None) -> Self:
        return cls(Storage(dtype, math.prod(shape)), 0, shape, dense_strides(shape, order))

    @classmethod
    def constant(cls, values: Array, key: Hashable = None) -> Self:
        storage = Storage(values.dtype, values.size, lambda: values, key)
        return cls(storage, 0, values.shape, dense_strides(values.shape))

    def derive(
        self, recipe: Hashable, shape: Shape, compute: Callable[[Array], Array], dtype: DType = FLOAT32
    ) -> "View":
        """A constant computed from this one, such as packed weights. `recipe` identifies `compute`."""
        source = self.storage.key
        key = None if source is None else (source, self.offset, self.shape, self.strides, recipe)
        storage = Storage(dtype, math.prod(shape), lambda: np.asarray(compute(self.values()), dtype), key)
        return View(storage, 0, shape, dense_strides(shape))

    def values(self) -> Array:
        assert self.storage.contents is not None
        flat = self.storage.contents().ravel()[self.offset :]
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat, self.shape, strides, writeable=False)

    @property
    def is_constant(self) -> bool:
        return self.storage.contents is not None

    @property
    def dtype(self) -> DType:
        return self.storage.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def order(self) -> Shape:
        """The axes from outermost to innermost in memory."""
        return tuple(sorted(range(self.rank), key=lambda axis: (-abs(self.strides[axis]), self.shape[axis] == 1)))

    def same_elements(self, other: "View") -> bool:
        return (self.storage, self.offset, self.shape) == (other.storage, other.offset, other.shape) and all(
            extent == 1 or ours == theirs
            for extent, ours, theirs in zip(self.shape, self.strides, other.strides, strict=True)
        )

    @property
    def is_dense(self) -> bool:
        """Laid out as a C-ordered array."""
        return self.same_elements(replace(self, strides=dense_strides(self.shape)))

    def aligns(self, lanes: int) -> bool:
        """Along the contiguous axis, every `lanes`-th element lies at a multiple of `lanes`."""
        odd = [stride for extent, stride in zip(self.shape, self.strides, strict=True) if extent > 1 and stride % lanes]
        return self.offset % lanes == 0 and odd in ([], [1])

    def distinct(self, axes: Sequence[int] | None = None) -> Self:
        """Without what broadcasting repeats, along the given axes or all."""
        repeats = [axis for axis in (range(self.rank) if axes is None else axes) if self.strides[axis] == 0]
        return replace(self, shape=tuple(min(n, 1) if axis in repeats else n for axis, n in enumerate(self.shape)))

    def permute(self, axes: Sequence[int]) -> Self:
        return replace(self, shape=tuple(self.shape[a] for a in axes), strides=tuple(self.strides[a] for a in axes))

    def move(self, axis: int, to: int) -> Self:
        axes = list(range(self.rank))
        axes.insert(to % self.rank, axes.pop(axis))
        return self.permute(axes)

    def slice(self, axis: int, start: int, count: int, step: int = 1) -> Self:
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis]
        shape[axis], strides[axis] = count, strides[axis] * (step if count > 1 else 1)
        return replace(self, offset=offset, shape=tuple(shape), strides=tuple(strides))

    def at(self, axis: int, index: int) -> Self:
        """One index of an axis, which then disappears."""
        return self.slice(axis, index, 1).permute([a for a in range(self.rank) if a != axis % self.rank])

    def flip(self, axis: int) -> Self:
        return self.slice(axis, max(self.shape[axis] - 1, 0), self.shape[axis], -1)

    def split(self, axis: int, *extents: int) -> Self:
        """One axis as several."""
        axis %= self.rank
        inner = tuple(stride * self.strides[axis] for stride in dense_strides(extents))
        shape = self.shape[:axis] + extents + self.shape[axis + 1 :]
        return replace(self, shape=shape, strides=self.strides[:axis] + inner + self.strides[axis + 1 :])

    def unsqueeze(self, axis: int, count: int = 1) -> Self:
        shape = self.shape[:axis] + (1,) * count + self.shape[axis:]
        return replace(self, shape=shape, strides=self.strides[:axis] + (0,) * count + self.strides[axis:])

    def broadcast(self, shape: Shape) -> Self:
        own = self.unsqueeze(0, len(shape) - self.rank)
        if len(shape) != own.rank or any(a not in (1, b) for a, b in zip(own.shape, shape, strict=True)):
            raise ShapeError(f"{list(self.shape)} cannot be broadcast to {list(shape)}")
        strides = (stride if a == b else 0 for a, b, stride in zip(own.shape, shape, own.strides, strict=True))
        return replace(self, shape=shape, strides=tuple(strides))

    def try_reshape(self, shape: Shape) -> Self | None:
        """None if the elements would have to move."""
        if math.prod(shape) != self.size:
            raise ShapeError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")
        if self.size <= 1:
            return replace(self, shape=shape, strides=dense_strides(shape))
        (merged,) = merge_axes([self])
        runs = list(zip(merged.shape, merged.strides, strict=True))
        remaining, stride = runs.pop()
        strides = []
        for extent in reversed(shape):
            if remaining == 1 and extent > 1:
                remaining, stride = runs.pop()
            if remaining % extent:
                return None
            strides.append(stride)
            remaining, stride = remaining // extent, stride * extent
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def reshape(self, shape: Shape) -> Self:
        """For reshapes that never move elements, such as splitting an axis."""
        view = self.try_reshape(shape)
        assert view is not None
        return view


class ShapeError(ValueError):
    """Operands that do not fit each other."""


def merge_axes(views: Sequence[View], start: int = 0, stop: int | None = None) -> list[View]:
    """Within axes start:stop, which all views share, joins those that every view can join. One always stays."""
    extents = views[0].shape[start:stop]
    stop = start + len(extents)
    merged: list[tuple[int, list[int]]] = []
    for axis, extent in enumerate(extents, start):
        strides = [view.strides[axis] for view in views]
        if extent == 1:
            continue
        if merged and merged[-1][1] == [stride * extent for stride in strides]:
            extent *= merged.pop()[0]
        merged.append((extent, strides))
    merged = merged or [(1, [0] * len(views))]
    return [
        replace(
            view,
            shape=(*view.shape[:start], *(extent for extent, _ in merged), *view.shape[stop:]),
            strides=(*view.strides[:start], *(strides[index] for _, strides in merged), *view.strides[stop:]),
        )
        for index, view in enumerate(views)
    ]
