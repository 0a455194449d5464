"""Tensors between the segments of a run, and the copies that sequences and loops make of them."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from netconv.base.limits import MOST_ELEMENTS
from netconv.ir.graph import Model
from netconv.ir.node import Constant
from netconv.ir.types import Array, DType, Shape, TensorType
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl, raw
from netconv.runtime.execution.allocation import Place

_MOST_SPARES = 2  # a loop's body reads one value while it writes the next


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """It lies on the host, on the device or on both, and never changes. One that is only measured lies nowhere."""

    dtype: DType
    shape: Shape
    array: Array | None = None
    place: Place | None = None
    order: Shape = ()  # of its axes in the device's memory, from the outermost; empty for C's
    labels: Sequence[Hashable] = ()  # of the sizes that vary, as a trace takes them
    claim: "_Claim | None" = None  # on a buffer of a pool

    @classmethod
    def of(cls, array: Array, labels: Sequence[Hashable] = ()) -> "Value":
        return cls(array.dtype, array.shape, array, labels=labels)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class _Claim(weakref.ref[Value]):
    """A weak reference to a value, which still knows the value's buffer when the value is gone."""

    buffer: cl.Buffer


class BufferPool:
    """Gives values their buffers, and takes each buffer back when nothing refers to its value any more."""

    def __init__(self) -> None:
        self._released: deque[_Claim] = deque(maxlen=_MOST_SPARES)

    def give_buffer(self, value: Value, device: Device) -> cl.Buffer:
        buffer = self._released.pop().buffer if self._released else None
        if buffer is None or buffer.size < value.nbytes:
            buffer = device.allocate(value.nbytes if buffer is None else 2 * value.nbytes)
        # The callback is a built-in method. Python discards a Ctrl-C that lands in a finalizer written in Python.
        claim = _Claim(value, self._released.append)
        claim.buffer = buffer
        value.place, value.claim = (buffer, 0), claim
        return buffer


class ValueSequence:
    """It never changes either. One that is made by appending shares its list with the shorter one."""

    def __init__(self, values: Iterable[Value] = ()) -> None:
        self._values = list(values)
        self._length = len(self._values)

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Value]:
        return itertools.islice(self._values, self._length)

    def __getitem__(self, index: int) -> Value:
        return self._values[range(self._length)[index]]

    def inserted(self, index: int, value: Value) -> "ValueSequence":
        if not index == self._length == len(self._values):
            return ValueSequence([*self._values[:index], value, *self._values[index : self._length]])
        self._values.append(value)
        longer = ValueSequence()
        longer._values, longer._length = self._values, self._length + 1
        return longer

    def erased(self, index: int) -> "ValueSequence":
        return ValueSequence(self._values[:index] + self._values[index + 1 : self._length])


# What a layer can give: a tensor, a sequence of them, or an empty optional.
Item = Value | ValueSequence | None


class Weights(dict[str, Item]):
    """The model's constants, for a control layer that reads one or a body that returns one."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        self._constants = {tensor.name: tensor for tensor in model.tensors() if isinstance(tensor, Constant)}

    def __missing__(self, name: str) -> Item:
        return self.setdefault(name, Value.of(self._constants[name].values))


class Mover:
    """Each of its copies is done when its call returns."""

    def __init__(self, device: Device, *, may_borrow: bool) -> None:
        self._device, self._borrows = device, may_borrow and device.shares_memory
        self._queue = cl.CommandQueue(device.context)

    def place(self, value: Value) -> Place:
        if value.place is None:
            assert value.array is not None
            array = np.require(value.array, requirements=["C", "A"])
            borrows = self._borrows and array.size
            value.place = self._device.borrow(array) if borrows else (self._device.allocate(array.nbytes, array), 0)
        return value.place

    def array(self, value: Value) -> Array:
        """It is the value's own, and must not be changed."""
        if value.array is None:
            value.array = self._download(value)
        return value.array

    def copied_out(self, value: Value) -> Array:
        return self._download(value) if value.array is None else value.array.copy()

    def _download(self, value: Value) -> Array:
        order = value.order or range(len(value.shape))
        array = np.empty([value.shape[axis] for axis in order], value.dtype)
        if array.size:
            buffer, offset = self.place(value)
            cl.enqueue_copy(self._queue, raw(array), buffer, src_offset=offset)
        return array.transpose(np.argsort(order)) if value.order else array

    def owned(self, value: Value) -> Value:
        """At the start of a buffer that is no array of the caller's."""
        if value.array is None:
            return value
        return Value(value.dtype, value.shape, place=(self._device.allocate(value.nbytes, value.array), 0))

    def join(self, parts: Sequence[Value], axis: int, *, as_new_axis: bool) -> Value:
        """ValueError says that the parts do not fit each other."""
        axis = _counted_from_start(axis, len(parts[0].shape) + as_new_axis)
        shapes = [(*part.shape[:axis], 1, *part.shape[axis:]) if as_new_axis else part.shape for part in parts]
        outer, inner = shapes[0][:axis], shapes[0][axis + 1 :]
        for part, shape in zip(parts, shapes, strict=True):
            if (part.dtype, len(shape), shape[:axis], shape[axis + 1 :]) != (
                parts[0].dtype,
                len(shapes[0]),
                outer,
                inner,
            ):
                raise ValueError(f"{TensorType.of(parts[0])} and {TensorType.of(part)} cannot be joined")
        whole = self._empty(parts[0].dtype, (*outer, sum(shape[axis] for shape in shapes), *inner))
        self._move(whole, parts, math.prod(outer), into_whole=True)
        return whole

    def split(self, whole: Value, axis: int, extents: Sequence[int] | None) -> tuple[Value, ...]:
        """Without extents, into slices that lack the axis."""
        axis = _counted_from_start(axis, len(whole.shape))
        if extents is not None and (sum(extents) != whole.shape[axis] or min(extents, default=0) < 0):
            raise ValueError(f"an axis of {whole.shape[axis]} cannot be split into {list(extents)}")
        middles = [()] * whole.shape[axis] if extents is None else [(extent,) for extent in extents]
        parts = tuple(self._empty(whole.dtype, (*whole.shape[:axis], *m, *whole.shape[axis + 1 :])) for m in middles)
        self._move(whole, parts, math.prod(whole.shape[:axis]), into_whole=False)
        return parts

    def _empty(self, dtype: DType, shape: Shape) -> Value:
        if math.prod(shape) > MOST_ELEMENTS:
            raise ValueError(f"its output has more than {MOST_ELEMENTS:,} elements")
        return Value(dtype, shape, place=(self._device.allocate(math.prod(shape) * dtype.itemsize), 0))

    def _move(self, whole: Value, parts: Sequence[Value], rows: int, *, into_whole: bool) -> None:
        """Each row of the whole is that row of each part in turn."""
        buffer, start = self.place(whole)
        try:
            for part in (part for part in parts if part.nbytes):
                width = part.nbytes // rows
                ends = [(buffer, start, whole.nbytes // rows), (*self.place(part), width)]
                (target, to, target_pitch), (source, at, source_pitch) = ends if into_whole else ends[::-1]
                origins: dict[str, Any] = {"dst_origin": (to, 0), "src_origin": (at, 0)}
                pitches: dict[str, Any] = {"dst_pitches": (target_pitch,), "src_pitches": (source_pitch,)}
                cl.enqueue_copy(self._queue, target, source, region=(width, rows), **origins, **pitches)
                start += width
        finally:
            self._queue.finish()


def _counted_from_start(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis}")
    return axis % rank
