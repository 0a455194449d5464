"""Sets the kernels' arguments once, and after that only those that a new size or a new buffer changes."""

import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from netconv.base.arrays import Shape
from netconv.runtime.device.opencl import cl, set_bytes
from netconv.runtime.execution.values import Place
from netconv.runtime.plan.specialization import Buffer, PlannedLaunch, PlannedLoop, SizeRef, SizeValues, is_register

_pack = struct.Struct("i").pack


class _Pointer(NamedTuple):
    """Where a launch takes a buffer. The offset is the next argument."""

    launch: int
    position: int
    buffer: int
    offset: SizeRef
    itemsize: int


class Arguments:
    def __init__(
        self,
        launches: Sequence[PlannedLaunch],
        loops: Sequence[PlannedLoop],
        buffers: Sequence[Buffer],
        kernels: Sequence[cl.Kernel],
        places: Mapping[int, Place],
        sizes: SizeValues,
    ) -> None:
        """`places` is kept, and must be up to date whenever a method is called."""
        self._planned, self.loops, self._buffers = launches, loops, buffers
        self._kernels, self._places, self._sizes = kernels, places, sizes
        self._pointers: dict[int, list[_Pointer]] = defaultdict(list)  # by buffer
        # What varies with the sizes: integer arguments by their register, and the launches of each grid and output.
        self._integers: dict[SizeRef, list[tuple[cl.Kernel, int]]] = defaultdict(list)
        self._grids: dict[tuple[tuple[SizeRef, ...], Shape], list[int]] = defaultdict(list)
        self._outputs: dict[SizeRef, list[int]] = defaultdict(list)
        self._set_integers: dict[SizeRef, int] = {}  # the values that the kernels have at present
        self._idle: set[int] = set()  # the launches whose output is empty at present
        # What clEnqueueNDRangeKernel takes for each launch.
        self.launches: list[tuple[cl.Kernel, Shape, Shape]] = []
        for number, (kernel, launch) in enumerate(zip(kernels, launches, strict=True)):
            self._note_arguments(number)
            if any(map(is_register, launch.extents)):
                self._grids[launch.extents, launch.local_size].append(number)
            if is_register(launch.output_size):
                self._outputs[launch.output_size].append(number)
            self.launches.append((kernel, self._global_size(launch.extents, launch.local_size), launch.local_size))
        self._varying_pointers = [each for uses in self._pointers.values() for each in uses if is_register(each.offset)]

    def _note_arguments(self, launch: int) -> None:
        kernel, position = self._kernels[launch], 0
        for value, buffer in self._planned[launch].arguments:
            if buffer is not None:
                itemsize = self._buffers[buffer].dtype.itemsize
                self._pointers[buffer].append(_Pointer(launch, position, buffer, value, itemsize))
                position += 1
            elif is_register(value):
                self._integers[value].append((kernel, position))
            else:
                set_bytes(kernel, position, _pack(self._sizes[value]))
            position += 1

    def _global_size(self, extents: Sequence[SizeRef], local_size: Shape) -> Shape:
        axes = zip(extents, local_size, strict=True)
        return tuple(-(-self._sizes[extent] // local) * local for extent, local in axes)

    def resize(self, sizes: SizeValues) -> None:
        self._sizes = sizes
        for register, uses in self._integers.items():
            if self._set_integers.get(register) != (value := sizes[register]):
                self._set_integers.pop(register, None)  # it stays unknown if this is interrupted
                packed = _pack(value)
                for kernel, position in uses:
                    set_bytes(kernel, position, packed)
                self._set_integers[register] = value
        self._set_pointers(pointer for pointer in self._varying_pointers if pointer.buffer in self._places)
        self._idle = {launch for size, launches in self._outputs.items() if not sizes[size] for launch in launches}
        for (extents, local_size), launches in self._grids.items():
            global_size = self._global_size(extents, local_size)
            for launch in launches:
                self.launches[launch] = self._kernels[launch], global_size, local_size

    def point_to(self, buffers: Iterable[int]) -> None:
        """Tells the kernels the new places of these buffers."""
        for buffer in buffers:
            self._set_pointers(self._pointers.get(buffer, ()))

    def _set_pointers(self, pointers: Iterable[_Pointer]) -> None:
        for launch, position, buffer, offset, itemsize in pointers:
            memory, start = self._places[buffer]
            kernel = self._kernels[launch]
            kernel.set_arg(position, memory)
            set_bytes(kernel, position + 1, _pack(start // itemsize + self._sizes[offset]))

    def in_order(self) -> Iterator[int]:
        """Yields the numbers of a run's launches. Each must be enqueued before the next is asked for."""
        start = 0
        for loop in self.loops:
            yield from self._busy(range(start, loop.start))
            yield from self._iterations(loop)
            start = loop.stop
        yield from self._busy(range(start, len(self.launches)))

    def _busy(self, launches: range) -> Sequence[int]:
        return [launch for launch in launches if launch not in self._idle] if self._idle else launches

    def _iterations(self, loop: PlannedLoop) -> Iterator[int]:
        launches, sizes = self._busy(range(loop.start, loop.stop)), self._sizes
        moving = [
            (self._kernels[launch], position + 1, self._places[buffer][1] // itemsize + sizes[offset], sizes[step])
            for buffer, step in loop.advances.items()
            for launch, position, _, offset, itemsize in self._pointers.get(buffer, ())
            if loop.start <= launch < loop.stop
        ]
        for iteration in range(sizes[loop.iterations]):
            for kernel, position, start, step in moving:
                set_bytes(kernel, position, _pack(start + iteration * step))
            yield from launches
