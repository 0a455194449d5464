"""The inputs that stay on the device from one run to the next.

A run never changes what is held: it appends behind it, or writes to another buffer. So one that fails loses nothing.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import numpy as np

from netconv.ir.sizes.size import size_hint
from netconv.ir.types import Array, DType, Shape
from netconv.runtime.device.devices import Device
from netconv.runtime.device.opencl import cl, raw
from netconv.runtime.execution.plan import Plan
from netconv.runtime.execution.values import Value


@dataclass(frozen=True)
class Held:
    buffer: cl.Buffer
    dtype: DType
    shape: Shape
    room: Shape  # the shape that the buffer is laid out for, which may be longer along one axis
    value: Value | None = None  # in a model of several segments: what keeps the buffer from being used again


class DeviceState:
    def __init__(self, device: Device) -> None:
        self.held: dict[str, Held] = {}
        self._device = device
        self._queue = cl.CommandQueue(device.context)
        self._spare: dict[str, cl.Buffer] = {}

    def clear(self) -> None:
        self.held, self._spare = {}, {}

    def checkpoint(self) -> Callable[[], None]:
        """Returns a function that takes back the next `commit` or `hold`, each of which replaces these two records."""
        held, spare = self.held, self._spare

        def restore() -> None:
            self.held, self._spare = held, spare

        return restore

    def read(self, name: str) -> Array:
        held = self.held[name]
        array = np.empty(held.shape, held.dtype)
        if array.size:
            cl.enqueue_copy(self._queue, raw(array), self._laid_out(held, held.shape).buffer)
        return array

    def write(self, name: str, array: Array) -> None:
        array = np.asarray(array, order="C")
        self.held[name] = Held(self._device.allocate(array.nbytes, array), array.dtype, array.shape, array.shape)

    def attach(self, plan: Plan, given: Mapping[str, Array]) -> dict[str, Held]:
        """Lends the plan its state, which is `given` or else held. Returns what to `commit` if the run succeeds."""
        after = {}
        for name, views in plan.schedule.states.items():
            room, shape = (tuple(map(size_hint, sizes)) for sizes in (views.capacity, views.after.shape))
            if name in given:
                array = given[name]
                before = Held(self._device.allocate(array.nbytes, array), array.dtype, array.shape, array.shape)
                before = self._laid_out(before, room)
            else:
                before = self.held[name] = self._laid_out(self.held[name], room)
            plan.lend(views.before.storage, before.buffer)
            if views.after.storage is views.before.storage:
                after[name] = before if shape == before.shape else replace(before, shape=shape)
            else:
                after[name] = Held(
                    self._spare_of(name, math.prod(shape) * before.dtype.itemsize), before.dtype, shape, shape
                )
                plan.lend(views.after.storage, after[name].buffer)
        return after

    def hold(self, values: Mapping[str, Value]) -> None:
        """Takes the place of `attach` and `commit` in a model of several segments."""
        self.held = {n: Held(v.place[0], v.dtype, v.shape, v.shape, v) for n, v in values.items() if v.place}

    def commit(self, after: dict[str, Held]) -> None:
        spare = {name: buffer for name, buffer in self._spare.items() if buffer is not after[name].buffer}
        swapped = {name: self.held[name].buffer for name in self._spare.keys() - spare.keys() if name in self.held}
        self.held, self._spare = after, spare | swapped

    def _spare_of(self, name: str, size: int) -> cl.Buffer:
        if name not in self._spare or self._spare[name].size < size:
            self._spare[name] = self._device.allocate(2 * size if name in self._spare else size)
        return self._spare[name]

    def _laid_out(self, held: Held, room: Shape) -> Held:
        if held.room == room:
            return held
        axis, *others = (a for a, extent in enumerate(held.shape) if (held.room[a], room[a]) != (extent, extent))
        if others:
            return self._laid_out(self._laid_out(held, held.shape), room)
        moved = replace(held, buffer=self._device.allocate(math.prod(room) * held.dtype.itemsize), room=room)
        if math.prod(held.shape):
            step = math.prod(held.shape[axis + 1 :]) * held.dtype.itemsize
            cl.enqueue_copy(
                self._queue,
                moved.buffer,
                held.buffer,
                src_origin=(0, 0),
                dst_origin=(0, 0),
                region=(held.shape[axis] * step, math.prod(held.shape[:axis])),
                src_pitches=(held.room[axis] * step,),
                dst_pitches=(room[axis] * step,),
            ).wait()
        return moved
