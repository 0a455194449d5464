"""Writes one launch that calls the kernels of several in order, over all their work-items."""

import itertools
import re
from collections.abc import Collection, Hashable, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import jinja2
import numpy as np

from netconv.ir.sizes.size import Size, varies
from netconv.ir.types import INT32
from netconv.kernels.core.launch import RANGE_FLAGS, Launch
from netconv.kernels.core.problems import Loop
from netconv.kernels.core.templates import template_texts
from netconv.kernels.core.view import Storage, View

_MOST_PARAMETER_BYTES = 1024  # that every driver takes
_BUFFER_BYTES, _INTEGER_BYTES = 12, 4
_OWN_BUFFERS = 3  # the counters, and the tables of addresses and of integers
_PAUSES_PER_MICROSECOND = 50
_MOST_ITEMS = 2**32 - 1
_COUNTER_STRIDE = 32  # integers, so that no two counters share a cache line or its prefetched neighbour

_TYPE_NAME = re.compile(r"^ *typedef\b.*?(\w+)(?: __attribute__.*)?;", re.MULTILINE)
_FUNCTION_NAME = re.compile(r"^(?:INLINE )?(?:__attribute__\(\(\w+\)\) )?\w+ (?!__)(\w+)\(", re.MULTILINE)
_MACRO_NAME = re.compile(r"^ *#define (\w+)", re.MULTILINE)
# What would mean something else in a function, or reach the sources that follow.
_OWN_LAUNCH_ONLY = re.compile(r"\bget_(?!global_id)\w+\(|\bbarrier\(|\b__local\b|#pragma OPENCL FP_CONTRACT")


class Call(NamedTuple):
    launch: Launch
    number: int  # among the segment's launches, which is where its range flags lie
    output_size: int  # it is skipped where this is 0


class Block(NamedTuple):
    """One task's launches, or those of a loop. If it is not shared, one worker does all of it."""

    calls: Sequence[Call]
    loop: Loop | None
    is_shared: bool = False


def can_be_called(launch: Launch) -> bool:
    """Such a kernel cannot tell its work-group, so its local size does not matter."""
    return _is_plain(launch.source, launch.name)


def count_fitting(blocks: Sequence[Block], external: Collection[Storage]) -> int:
    """Returns how many of the first blocks have few enough arguments for one launch."""
    parameters = _Parameters(external)
    for count, block in enumerate(blocks):
        parameters.written(block, {})
        if parameters.size + _OWN_BUFFERS * _BUFFER_BYTES > _MOST_PARAMETER_BYTES:
            return count
    return len(blocks)


def new_counters(workers: int) -> Storage:
    """Zeros, with which the workers divide their work. Merged launches can share them, as each leaves zeros behind."""
    size = (workers + 2) * _COUNTER_STRIDE
    return Storage(INT32, size, elements=[0] * size)


def merged_launch(
    blocks: Sequence[Block], external: Collection[Storage], workers: int, counters: Storage, patience: float
) -> Launch:
    """A worker gives up after waiting for about `patience` microseconds."""
    if not any(block.is_shared for block in blocks):
        workers = 1
    kernels = dict.fromkeys((call.launch.source, call.launch.name) for block in blocks for call in block.calls)
    functions = {source: _as_function(source, name, number) for number, (source, name) in enumerate(kernels)}
    parameters = _Parameters(external)
    written = [parameters.written(block, functions) for block in blocks]
    most_pauses = parameters.integer(int(min(max(patience * _PAUSES_PER_MICROSECOND, 1), 2**31 - 1)))
    addresses = Storage(np.dtype(np.uint64), len(parameters.addressed), addressed=list(parameters.addressed))
    steps = itertools.groupby(written, lambda block: workers > 1 and not block.is_shared)
    source = _template().render(
        functions=functions.values(),
        steps=[(is_one_item, list(own)) for is_one_item, own in steps],
        workers=workers,
        counters=parameters.buffer(counters) if workers > 1 else None,
        addresses=parameters.buffer(addresses) if addresses.size else None,
        integers=parameters.buffer(View.constant(np.array(parameters.integers, INT32)).storage),
        most_pauses=most_pauses,
        most_items=_MOST_ITEMS,
        counter_stride=_COUNTER_STRIDE,
        parameters=parameters.declarations,
    )
    return Launch("merged", source, tuple(parameters.arguments), (workers,), (1,))


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template_texts("merged.cl")["merged.cl"])


def _head(name: str) -> str:
    return f"KERNEL void {name}(PARAMETERS)"


@lru_cache(maxsize=1024)
def _is_plain(source: str, name: str) -> bool:
    return _head(name) in source and not _OWN_LAUNCH_ONLY.search(source)


class _Function(NamedTuple):
    name: str
    source: str
    declared: list[str]  # its types and its other functions
    macros: list[str]


def _as_function(source: str, kernel: str, number: int) -> _Function:
    name = f"{kernel}_{number}"
    ids = ", ".join(f"const size_t global_id_{axis}" for axis in range(3))
    return _Function(
        name,
        source.replace(_head(kernel), f"static __attribute__((noinline)) void {name}({ids}, PARAMETERS)"),
        sorted({*_TYPE_NAME.findall(source), *_FUNCTION_NAME.findall(source)}),
        sorted(set(_MACRO_NAME.findall(source))),
    )


class _WrittenCall(NamedTuple):
    function: str
    extents: Sequence[str]
    arguments: str
    condition: str


class _WrittenBlock(NamedTuple):
    calls: list[_WrittenCall]
    iterations: str
    is_shared: bool


class _Parameters:
    """The merged kernel takes the `external` buffers and the sizes that vary, and finds all else in two tables.

    A driver spends time on each buffer in each launch, so one table has the addresses of those that stay in place.
    The other has the integers. As literals those would make each shape a new program, and Intel's compiler gets some
    loops of known length wrong.
    """

    def __init__(self, external: Collection[Storage]) -> None:
        self._external = external
        self.addressed: dict[Storage, int] = {}
        self._names: dict[Hashable, str] = {}
        self.declarations: list[str] = []
        self.arguments: list[View | int] = []
        self.integers: list[int] = []
        self.size = 0  # in bytes

    def buffer(self, storage: Storage) -> str:
        if storage not in self._names:
            self._names[storage] = name = f"buffer_{len(self._names)}"
            self.declarations.append(f"__global void* {name}, const int {name}_offset")
            self.arguments.append(View(storage, 0, (), ()))
            self.size += _BUFFER_BYTES
        return self._names[storage]

    def integer(self, value: int | Size) -> str:
        if not isinstance(value, Size):
            self.integers.append(value)
            return f"integers[{len(self.integers) - 1}]"
        if (key := (id(value.trace), value.number)) not in self._names:
            self._names[key] = name = f"size_{len(self._names)}"
            self.declarations.append(f"const int {name}")
            self.arguments.append(value)
            self.size += _INTEGER_BYTES
        return self._names[key]

    def _argument(self, argument: View | int, call: Call, loop: Loop | None) -> str:
        if not isinstance(argument, View):
            return self.integer(argument)
        storage = argument.storage
        offset = self.integer(call.number if argument is RANGE_FLAGS else argument.offset)
        if loop and storage in loop.advances:
            offset += f" + iteration * {self.integer(loop.advances[storage])}"
        if storage in self._external or argument is RANGE_FLAGS:
            buffer = self.buffer(storage)
            return f"{buffer}, {buffer}_offset + {offset}"
        return f"BUFFER({self.addressed.setdefault(storage, len(self.addressed))}), {offset}"

    def written(self, block: Block, functions: dict[str, _Function]) -> _WrittenBlock:
        calls = [
            _WrittenCall(
                functions[call.launch.source].name if functions else "",
                [*map(self.integer, call.launch.extents), "1", "1"][:3],
                ", ".join(self._argument(each, call, block.loop) for each in call.launch.arguments),
                self.integer(call.output_size) if varies(call.output_size) else "",
            )
            for call in block.calls
        ]
        return _WrittenBlock(calls, self.integer(block.loop.iterations) if block.loop else "", block.is_shared)
