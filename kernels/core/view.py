"""A tensor on the device: a storage, an offset and strides, all counted in elements."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Self

import numpy as np

from netconv.ir.node import Constant
from netconv.ir.sizes.size import found_equal, identity, size_hint, specialized, varies
from netconv.ir.types import FLOAT32, INT32, Array, DType, Shape


@dataclass(eq=False)
class Storage:
    """Device memory, before it has an address."""

    dtype: DType
    size: int
    contents: Callable[[], Array] | None = None  # for constants; called only if a kernel reads them
    key: Hashable = None  # constants with one key are uploaded once for all specializations of a model
    # For a tensor of sizes: its numbers in C order, of which some vary. No other contents may depend on such a size.
    elements: Sequence[float] | None = None
    is_narrowed: bool = False  # half where the model says float32, so stores are watched for their range
    is_looked_up: bool = False  # a Gather reads it as it lies, so packing it would store it twice
    is_multiplied: bool = False  # a quantized table that a product reads too, so a Gather reads the product's layout
    origin: Constant | None = None  # the model's weights, if these contents hold all of them
    is_counter: bool = False  # it takes no memory, as each element is its own position. Only an expression reads it.
    restore: Callable[[Array], Array] | None = None  # from the contents to those, unless they are the same
    addressed: Sequence["Storage"] | None = None  # the storages whose addresses in the host's memory it holds

    @property
    def is_table(self) -> bool:
        """Whether the contents must be written again for each size."""
        return self.elements is not None

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


def dense_strides(shape: Shape, order: Sequence[int] | None = None) -> Shape:
    """Returns strides without gaps. `order` lists the axes from outermost to innermost."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= shape[axis] if varies(shape[axis]) and size_hint(shape[axis]) else max(shape[axis], 1)
    return tuple(strides)


@dataclass(frozen=True, eq=False)
class View:
    storage: Storage
    offset: int
    shape: Shape
    strides: Shape

    @cached_property
    def _identity(self) -> Hashable:
        return self.storage, *map(identity, (self.offset, *self.shape, *self.strides))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, View) and self._identity == other._identity

    def __hash__(self) -> int:
        return hash(self._identity)

    @classmethod
    def empty(cls, shape: Shape, dtype: DType = FLOAT32, order: Sequence[int] | None = None) -> Self:
        return cls(Storage(dtype, math.prod(shape)), 0, shape, dense_strides(shape, order))

    @classmethod
    def constant(cls, values: Array, key: Hashable = None) -> Self:
        storage = Storage(values.dtype, values.size, lambda: values, key)
        return cls(storage, 0, values.shape, dense_strides(values.shape))

    @classmethod
    def counter(cls, shape: Shape) -> Self:
        """A view whose elements are 0, 1, 2 and so on, in C order. It takes no memory."""
        return cls(Storage(INT32, math.prod(shape), is_counter=True), 0, shape, dense_strides(shape))

    @classmethod
    def deferred(cls, shape: Shape, dtype: DType, load: Callable[[], Array]) -> Self:
        """A constant that is loaded only if it is read. Its shape is specialized."""
        shape = tuple(map(specialized, shape))
        return cls(Storage(dtype, math.prod(shape), load), 0, shape, dense_strides(shape))

    @classmethod
    def of_sizes(cls, sizes: Array, dtype: DType) -> Self:
        """A tensor from an array of objects, which are numbers or sizes. Reading its values specializes the sizes."""
        elements = tuple(sizes.flat)
        view = cls.deferred(sizes.shape, dtype, lambda: np.array([*map(specialized, elements)], dtype))
        view.storage.elements = elements
        return view

    def derive(
        self, recipe: Hashable, shape: Shape, compute: Callable[[Array], Array], dtype: DType = FLOAT32
    ) -> "View":
        """A constant computed from this one, such as packed weights. `recipe` identifies `compute`."""
        # It is computed only once, so the sizes that it depends on are specialized. Hashing a size does that.
        hash((recipe, shape, *(self.storage.elements or ())))
        source = self.storage.key
        key = None if source is None else (source, self.offset, self.shape, self.strides, recipe)
        storage = Storage(dtype, math.prod(shape), lambda: np.asarray(compute(self.values()), dtype), key)
        return View(storage, 0, shape, dense_strides(shape))

    def rearrange(
        self,
        recipe: Hashable,
        shape: Shape,
        compute: Callable[[Array], Array],
        undo: Callable[[Array], Array],
        dtype: DType | None = None,
    ) -> "View":
        """Derives a constant in another order, from which `undo` can restore this one.

        The model may keep `undo`, so it should refer to nothing but numbers.
        """
        derived = self.derive(recipe, shape, compute, self.dtype if dtype is None else dtype)
        source = self.storage
        if source.origin and not source.restore and self.size == source.size and self.permute(self.order).is_dense:
            derived.storage.origin = source.origin
            derived.storage.restore = partial(_restore, undo, self.order)
        return derived

    def values(self) -> Array:
        assert self.storage.contents is not None
        flat = self.storage.contents().ravel()[self.offset :]
        strides = [stride * flat.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(flat, tuple(map(int, self.shape)), strides, writeable=False)

    @property
    def is_constant(self) -> bool:
        """Whether the view holds the same values at every size. It may repeat them a varying number of times."""
        if self.storage.contents is None or self.storage.is_table or varies(self.offset):
            return False
        return not any(
            varies(stride) or (varies(n) and stride) for n, stride in zip(self.shape, self.strides, strict=True)
        )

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
        ranks = [(-abs(size_hint(s)), size_hint(n) == 1) for n, s in zip(self.shape, self.strides, strict=True)]
        return tuple(sorted(range(self.rank), key=ranks.__getitem__))

    def same_elements(self, other: "View") -> bool:
        if self.storage is not other.storage or not found_equal(self.offset, other.offset) or self.shape != other.shape:
            return False
        strides = zip(self.shape, self.strides, other.strides, strict=True)
        return all(found_equal(ours, theirs) or extent == 1 for extent, ours, theirs in strides)

    @property
    def is_dense(self) -> bool:
        """Whether the view is laid out as a C-ordered array."""
        return self.same_elements(replace(self, strides=dense_strides(self.shape)))

    def aligns(self, lanes: int) -> bool:
        """Whether every `lanes`-th element along the contiguous axis lies at a multiple of `lanes`."""
        axes = zip(self.shape, self.strides, strict=True)
        odd = [stride for n, stride in axes if not found_equal(stride % lanes, 0) and (varies(n) or n > 1)]
        return found_equal(self.offset % lanes, 0) and odd in ([], [1])

    def distinct(self, axes: Sequence[int] | None = None) -> Self:
        """Returns the view without the elements that broadcasting repeats, along the given axes or all."""
        repeats = [axis for axis in (range(self.rank) if axes is None else axes) if found_equal(self.strides[axis], 0)]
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
        shape[axis] = count
        strides[axis] = strides[axis] * (step if step != 1 and count > 1 else 1)
        return replace(self, offset=offset, shape=tuple(shape), strides=tuple(strides))

    def at(self, axis: int, index: int) -> Self:
        """Selects one index of an axis, and drops the axis."""
        return self.slice(axis, index, 1).permute([a for a in range(self.rank) if a != axis % self.rank])

    def flip(self, axis: int) -> Self:
        return self.slice(axis, max(self.shape[axis] - 1, 0), self.shape[axis], -1)

    def split(self, axis: int, *extents: int) -> Self:
        """Splits one axis into several."""
        axis %= self.rank
        inner = tuple(stride * self.strides[axis] for stride in dense_strides(extents))
        shape = self.shape[:axis] + extents + self.shape[axis + 1 :]
        return replace(self, shape=shape, strides=self.strides[:axis] + inner + self.strides[axis + 1 :])

    def unsqueeze(self, axis: int, count: int = 1) -> Self:
        shape = self.shape[:axis] + (1,) * count + self.shape[axis:]
        return replace(self, shape=shape, strides=self.strides[:axis] + (0,) * count + self.strides[axis:])

    def broadcast(self, shape: Shape) -> Self:
        own = self.unsqueeze(0, len(shape) - self.rank)
        if len(shape) != own.rank or not all(
            found_equal(a, 1) or a in (b, 1) for a, b in zip(own.shape, shape, strict=True)
        ):
            raise ShapeError(f"{list(self.shape)} cannot be broadcast to {list(shape)}")
        strides = (stride if _stays(a, b) else 0 for a, b, stride in zip(own.shape, shape, own.strides, strict=True))
        return replace(self, shape=shape, strides=tuple(strides))

    def try_reshape(self, shape: Shape) -> Self | None:
        """Returns the view with another shape, or None if its elements would have to move."""
        if math.prod(shape) != self.size:
            raise ShapeError(f"{list(self.shape)} cannot be reshaped to {list(shape)}")
        if not varies(self.size) and self.size <= 1:
            return replace(self, shape=shape, strides=dense_strides(shape))
        kept = [axis for axis, extent in enumerate(self.shape) if not found_equal(extent, 1)]
        if [identity(self.shape[axis]) for axis in kept] == [identity(n) for n in shape if not found_equal(n, 1)]:
            return self._with_unit_axes(kept, shape)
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

    def _with_unit_axes(self, kept: Sequence[int], shape: Shape) -> Self:
        """Reshapes by only adding and dropping axes of extent 1, which is right at any size."""
        left = list(kept)
        strides = list[int]()
        step = self.strides[left[-1]]
        for extent in reversed(shape):
            step = step if found_equal(extent, 1) else self.strides[left.pop()]
            strides.append(step)
            step *= extent
        return replace(self, shape=shape, strides=tuple(reversed(strides)))

    def reshape(self, shape: Shape) -> Self:
        """Reshapes the view, where the caller knows that no element has to move."""
        view = self.try_reshape(shape)
        assert view is not None
        return view


def _stays(extent: int, target: int) -> bool:
    """Whether a broadcast keeps an axis's stride. An extent that is always 1 may get a stride of 0."""
    return found_equal(extent, target) if found_equal(extent, 1) else extent == target


def _restore(undo: Callable[[Array], Array], order: Shape, contents: Array) -> Array:
    return undo(contents).transpose(order)


class ShapeError(ValueError):
    """Operands that do not fit each other."""


def merge_axes(views: Sequence[View], start: int = 0, stop: int | None = None) -> list[View]:
    """Joins those of the shared axes start:stop that every view can join. At least one axis remains."""
    extents = views[0].shape[start:stop]
    stop = start + len(extents)
    merged: list[tuple[int, list[int]]] = []
    for axis, extent in enumerate(extents, start):
        strides = [view.strides[axis] for view in views]
        if found_equal(extent, 1):
            continue
        if merged and all(map(found_equal, merged[-1][1], (stride * extent for stride in strides))):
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
