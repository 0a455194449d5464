"""Sets the kernels' arguments once, and after that only those that a new size or a new buffer changes."""

import itertools
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from netconv.ir.sizes.size import identity, size_hint, varies
from netconv.ir.types import Shape
from netconv.kernels.core.launch import RANGE_FLAGS, Launch
from netconv.kernels.core.problems import Loop
from netconv.kernels.core.view import Storage, View
from netconv.runtime.compiler.schedule import Task
from netconv.runtime.device.opencl import cl, set_bytes
from netconv.runtime.execution.allocation import Allocation

_pack = struct.Struct("i").pack


@dataclass
class _VaryingInteger:
    size: int
    uses: list[tuple[cl.Kernel, int]] = field(default_factory=list)
    value: int | None = None


class Arguments:
    def __init__(
        self, kernels: Sequence[cl.Kernel], tasks: Sequence[Task], memory: Allocation, range_flags: cl.Buffer
    ) -> None:
        launches = [launch for task in tasks for launch in task.launches]
        self._memory = memory
        self._pointers: dict[Storage, list[tuple[cl.Kernel, int, View]]] = defaultdict(list)
        integers: dict[object, _VaryingInteger] = {}
        # The launches of each grid that varies, by their numbers.
        self._grids: dict[object, tuple[Launch, list[int]]] = {}
        self.launches: list[tuple[cl.Kernel, Shape, Shape]] = []
        for number, (kernel, launch) in enumerate(zip(kernels, launches, strict=True)):
            index = 0
            for argument in launch.arguments:
                if argument is RANGE_FLAGS:
                    kernel.set_arg(index, range_flags)
                    set_bytes(kernel, index + 1, _pack(number))
                elif isinstance(argument, View):
                    self._pointers[argument.storage].append((kernel, index, argument))
                elif varies(argument):
                    integers.setdefault(identity(argument), _VaryingInteger(argument)).uses.append((kernel, index))
                else:
                    set_bytes(kernel, index, _pack(argument))
                index += 1 + isinstance(argument, View)
            if any(map(varies, launch.extents)):
                grid = launch.local_size, *map(identity, launch.extents)
                self._grids.setdefault(grid, (launch, []))[1].append(number)
            self.launches.append((kernel, launch.global_size, launch.local_size))
        self._integers = list(integers.values())
        # The launches of each output whose size varies, and of these the ones that have nothing to do at present.
        self._outputs: dict[object, tuple[int, list[int]]] = {}
        self._idle: set[int] = set()
        for number, size in enumerate(task.problem.output.view.size for task in tasks for _ in task.launches):
            if varies(size):
                self._outputs.setdefault(identity(size), (size, []))[1].append(number)
        self._sliding = [use for uses in self._pointers.values() for use in uses if varies(use[2].offset)]
        self._stretches: list[tuple[range, Loop | None]] = []
        for loop, stretch in itertools.groupby(tasks, lambda task: task.loop):
            start = self._stretches[-1][0].stop if self._stretches else 0
            self._stretches.append((range(start, start + sum(len(task.launches) for task in stretch)), loop))

    def in_order(self) -> Iterator[int]:
        """The numbers of a run's launches. Each must be enqueued before the next is asked for."""
        for numbers, loop in self._stretches:
            busy = [number for number in numbers if number not in self._idle] if self._idle else numbers
            yield from self._turns(busy, loop) if loop else busy

    def uses(self, storage: Storage) -> bool:
        return storage in self._pointers

    def _turns(self, numbers: Sequence[int], loop: Loop) -> Iterator[int]:
        inside = {id(self.launches[number][0]) for number in numbers}
        moving = [
            (kernel, index + 1, self._memory.place(view)[1] // view.dtype.itemsize, size_hint(advance))
            for storage, advance in loop.advances.items()
            for kernel, index, view in self._pointers.get(storage, ())
            if id(kernel) in inside
        ]
        for turn in range(size_hint(loop.iterations)):
            for kernel, index, start, advance in moving:
                set_bytes(kernel, index, _pack(start + turn * advance))
            yield from numbers

    def point_to(self, storages: Iterable[Storage]) -> None:
        """After they have got new places."""
        for storage in storages:
            self._set_pointers(self._pointers.get(storage, ()))

    def resize(self) -> None:
        for integer in self._integers:
            if (value := size_hint(integer.size)) != integer.value:
                packed, integer.value = _pack(value), None  # it stays unknown if this is interrupted
                for kernel, index in integer.uses:
                    set_bytes(kernel, index, packed)
                integer.value = value
        self._set_pointers(use for use in self._sliding if use[2].storage in self._memory.places)
        self._idle = {number for size, numbers in self._outputs.values() if not size_hint(size) for number in numbers}
        for launch, numbers in self._grids.values():
            sizes = launch.global_size, launch.local_size
            for number in numbers:
                self.launches[number] = self.launches[number][0], *sizes

    def _set_pointers(self, uses: Iterable[tuple[cl.Kernel, int, View]]) -> None:
        for kernel, index, view in uses:
            buffer, offset = self._memory.place(view)
            kernel.set_arg(index, buffer)
            set_bytes(kernel, index + 1, _pack(offset // view.dtype.itemsize))
