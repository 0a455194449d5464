"""The tensors that pass between the steps of a run, and from one run to the next as its state."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from netconv.base.arrays import Array, DType, Shape
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl
from netconv.runtime.plan.specialization import SizeLabel

Place = tuple[cl.Buffer, int]  # a buffer, and an offset in it in bytes

_MOST_SPARES = 2  # a loop's body reads one value while it writes the next, and so does a run with its state


@dataclass(eq=False, slots=True, weakref_slot=True)
class Value:
    """A tensor on the host, on the device or on both. Its elements never change.

    A tensor of which only the shape is wanted has neither an array nor a place.
    """

    dtype: DType
    shape: Shape
    array: Array | None = None
    place: Place | None = None
    order: Shape = ()  # of its axes in the device's memory, from the outermost; empty for C order
    capacity: Shape = ()  # the larger shape that its buffer is laid out for; empty if it lies without gaps
    appended_by: str | None = None  # the one state that may write into that capacity
    labels: Sequence[SizeLabel | None] = ()  # for each axis, its label if its size varies
    is_for_caller: bool = False  # its array was made to be returned, so it needs no copy
    claim: "_Claim | None" = None  # on a buffer of a pool

    @classmethod
    def of(cls, array: Array) -> "Value":
        return cls(array.dtype, array.shape, array)

    @classmethod
    def from_caller(cls, array: Array) -> "Value":
        """Kernels take true for 1, while NumPy takes any other byte than 0, such as the 255 of Pillow's masks."""
        return cls.of(array.view("u1").astype(bool) if array.dtype.kind == "b" else array)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def padded_axis(self) -> int | None:
        """The axis with spare capacity. A state that is appended to always has some, on the axis that it grows on."""
        return next((axis for axis, extent in enumerate(self.capacity) if extent != self.shape[axis]), None)

    def is_laid_out_for(self, capacity: Shape) -> bool:
        """An empty capacity stands for the value's own shape."""
        return (self.capacity or self.shape) == (capacity or self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


class _Claim(weakref.ref[Value]):
    """A weak reference to a value, which still knows the value's buffer when the value is gone."""

    buffer: cl.Buffer


class BufferPool:
    """Gives values their buffers, and takes each buffer back when nothing refers to its value any more."""

    def __init__(self) -> None:
        self._released: deque[_Claim] = deque(maxlen=_MOST_SPARES)

    def give_buffer(self, value: Value, device: Device) -> Place:
        buffer = self._released.pop().buffer if self._released else None
        if buffer is None or buffer.size < value.nbytes:
            buffer = device.allocate(value.nbytes if buffer is None else 2 * value.nbytes)
        # The callback is a built-in method. Python discards a Ctrl-C that lands in a finalizer written in Python.
        claim = _Claim(value, self._released.append)
        claim.buffer = buffer
        value.claim = claim
        value.place = buffer, 0
        return value.place


class ValueSequence:
    """A sequence of tensors that never changes. One that is made by appending shares its list with the shorter one."""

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
