"""Turns a compiled plan into bytes and back. docs/plan-format.md describes them.

runtime/c/netconv_load.c reads them too. The records' fields are written in the order of their declaration, so
changing a record changes the format. The plan cache writes its own records in the same way.
"""

import dataclasses
import itertools
import math
import mmap
import struct
import types
import typing
from collections.abc import Callable, Iterator
from enum import IntEnum
from functools import cache, partial
from typing import Any, TypeVar

import numpy as np
import xxhash

from netconv.base.arrays import Array, host_memory
from netconv.base.errors import NetconvError
from netconv.runtime.plan.compiled import CompiledPlan
from netconv.runtime.plan.specialization import PackedConstant

MAGIC = b"netconv plan"
VERSION = 1
# The magic, the version and the digest of all that follows. Then the lengths of the file, the words and the texts.
_PREFIX, _LENGTHS = struct.Struct("<12sIQ"), struct.Struct("<QQQ")
_HEADER_BYTES = _PREFIX.size + _LENGTHS.size
_PAGE = 4096
_ALIGNMENT = 128  # of each constant
_TWO_WORDS, _INT64, _FLOAT64 = struct.Struct("<ii"), struct.Struct("<q"), struct.Struct("<d")

Bytes = bytes | memoryview
Record = TypeVar("Record")


def parts_of(record: object) -> list[Bytes]:
    """Returns the file in pieces, which share the weights' memory."""
    writer = _Writer()
    writer.write(record, type(record))
    body, writer.words = writer.words, [len(writer.constants)]
    contents: list[Bytes] = []
    start = 0
    for array in (constant.array for constant in writer.constants):
        writer.write(array.dtype.name, str)
        writer.write(array.shape, tuple[int, ...])
        writer.words += _TWO_WORDS.unpack(_INT64.pack(start))
        contents += [np.ascontiguousarray(array).reshape(-1).view(np.uint8).data, bytes(-array.nbytes % _ALIGNMENT)]
        start += array.nbytes + -array.nbytes % _ALIGNMENT
    texts = [text.encode(errors="surrogatepass") for text in writer.texts]
    words = np.array([len(texts), *map(len, texts), *writer.words, *body], "<i4").tobytes()
    joined = b"".join(text + b"\0" for text in texts)
    end = _HEADER_BYTES + len(words) + len(joined)
    lengths = _LENGTHS.pack(end + -end % _PAGE + start, len(words), len(joined))
    parts: list[Bytes] = [lengths, words, joined, bytes(-end % _PAGE), *contents]
    digest = xxhash.xxh64()
    for part in parts:
        digest.update(part)
    return [_PREFIX.pack(MAGIC, VERSION, digest.intdigest()), *parts]


def to_bytes(record: object) -> bytes:
    return b"".join(parts_of(record))


def from_bytes(data: bytes | mmap.mmap) -> CompiledPlan:
    return record_from(data, CompiledPlan)


def record_from(data: bytes | mmap.mmap, kind: type[Record]) -> Record:
    """The record's constants lie in `data` itself, if that is aligned as a mapped file is."""
    word_bytes, text_bytes = _checked_lengths(data)
    end = _HEADER_BYTES + word_bytes + text_bytes
    contents = np.frombuffer(data, np.uint8)[end + -end % _PAGE :]
    if contents.ctypes.data % _ALIGNMENT:
        aligned = host_memory(contents.size)
        aligned[:] = contents
        contents = aligned
    try:
        words = iter(np.frombuffer(data, "<i4", word_bytes // 4, _HEADER_BYTES).tolist())
        reader = _Reader(words, data[end - text_bytes : end], contents)
        record = reader.read_last(kind)
    except (LookupError, OverflowError, RecursionError, StopIteration, TypeError, ValueError) as error:
        raise NetconvError("the plan's tables are damaged. Compile it again.") from error
    return record


def _checked_lengths(data: bytes | mmap.mmap) -> tuple[int, int]:
    if not len(data) or not MAGIC.startswith(data[: len(MAGIC)]):
        raise NetconvError("it is not a netconv plan. `netconv compile` makes one.")
    if len(data) < _HEADER_BYTES:
        raise NetconvError("the plan is cut short. Copy it again.")
    _, version, digest = _PREFIX.unpack_from(data)
    if version > VERSION:
        raise NetconvError(f"the plan has format version {version}, and this netconv reads {VERSION}. Upgrade netconv.")
    file_bytes, word_bytes, text_bytes = _LENGTHS.unpack_from(data, _PREFIX.size)
    if len(data) < file_bytes:
        raise NetconvError(f"the plan is cut short: it has {len(data)} of its {file_bytes} bytes. Copy it again.")
    if not version or xxhash.xxh64_intdigest(memoryview(data)[_PREFIX.size :]) != digest:
        raise NetconvError("the plan is damaged, since it does not match its digest. Copy or compile it again.")
    return word_bytes, text_bytes


@cache
def _field_types(record: type) -> dict[str, Any]:
    return typing.get_type_hints(record)


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, types.UnionType)


class _Writer:
    def __init__(self) -> None:
        self.words: list[int] = []
        self.texts: dict[str, int] = {}
        self.constants: dict[PackedConstant, int] = {}

    def write(self, value: Any, kind: Any) -> None:
        if kind is int or kind is bool:
            self.words.append(int(value))
            return
        origin, members = typing.get_origin(kind), typing.get_args(kind)
        if kind is PackedConstant:
            self.words.append(self.constants.setdefault(value, len(self.constants)))
        elif _is_record(kind):
            for name, field_type in _field_types(kind).items():
                self.write(getattr(value, name), field_type)
        elif kind == int | float:
            is_float = isinstance(value, float)
            self.words += [is_float, *_TWO_WORDS.unpack((_FLOAT64 if is_float else _INT64).pack(value))]
        elif _is_union(kind):
            choice = next(n for n, each in enumerate(members) if isinstance(value, typing.get_origin(each) or each))
            self.words.append(choice)
            self.write(value, members[choice])
        elif origin is dict:
            self.write(tuple(value.items()), tuple[tuple[members], ...])  # type: ignore[valid-type]
        elif origin is tuple:
            if members[-1] is Ellipsis:
                self.words.append(len(value))
                members = members[:1] * len(value)
            for item, member in zip(value, members, strict=True):
                self.write(item, member)
        elif origin is np.dtype:
            self.write(value.name, str)
        elif kind is str:
            self.words.append(self.texts.setdefault(value, len(self.texts)))
        elif kind is float:
            self.words += _TWO_WORDS.unpack(_FLOAT64.pack(value))
        elif kind is not types.NoneType:
            assert issubclass(kind, IntEnum), f"a plan cannot hold a {kind}"
            self.words.append(int(value))


class _Reader:
    """Makes a function for each type that reads one value of it, since looking at the type each time would be slow."""

    def __init__(self, words: Iterator[int], texts: bytes, contents: Array) -> None:
        self._words, self._word = words, words.__next__
        self._readers: dict[Any, Callable[[], Any]] = {}
        starts = itertools.accumulate((length + 1 for length in self._integers()), initial=0)
        decoded = (texts[start : end - 1].decode(errors="surrogatepass") for start, end in itertools.pairwise(starts))
        self._texts = dict(enumerate(decoded))  # unlike a list, this refuses a negative index
        self._constants = {number: self._constant(contents) for number in range(self._word())}

    def read_last(self, kind: type[Record]) -> Record:
        record: Record = self.reader_of(kind)()
        self._readers.clear()  # they refer to this object, and that cycle would keep the file mapped
        return record

    def _integers(self) -> tuple[int, ...]:
        return tuple(itertools.islice(self._words, self._word()))

    def _wide(self, kind: struct.Struct) -> Any:
        return kind.unpack(_TWO_WORDS.pack(self._word(), self._word()))[0]

    def _constant(self, contents: Array) -> PackedConstant:
        dtype, shape, start = self.reader_of(np.dtype[Any])(), self._integers(), self._wide(_INT64)
        return PackedConstant(contents[start : start + math.prod(shape) * dtype.itemsize].view(dtype).reshape(shape))

    def reader_of(self, kind: Any) -> Callable[[], Any]:
        if kind not in self._readers:
            self._readers[kind] = lambda: self._readers[kind]()  # for a type that holds itself, as a block does
            self._readers[kind] = self._new_reader(kind)
        return self._readers[kind]

    def _new_reader(self, kind: Any) -> Callable[[], Any]:
        origin, members, word = typing.get_origin(kind), typing.get_args(kind), self._word
        simple: dict[Any, Callable[[], Any]] = {
            int: word,
            float: partial(self._wide, _FLOAT64),
            int | float: lambda: self._wide(_FLOAT64 if word() else _INT64),
            str: lambda: self._texts[word()],
            tuple[int, ...]: self._integers,
            types.NoneType: lambda: None,
            PackedConstant: lambda: self._constants[word()],
        }
        if kind in simple:
            return simple[kind]
        if origin is np.dtype:
            return lambda: np.dtype(self._texts[word()])
        if origin is dict:
            items = self.reader_of(tuple[tuple[members], ...])  # type: ignore[valid-type]
            return lambda: dict(items())
        if origin is tuple and members[-1] is Ellipsis:
            item = self.reader_of(members[0])
            return lambda: tuple([item() for _ in range(word())])
        if _is_record(kind):
            fields = list(map(self.reader_of, _field_types(kind).values()))
            return lambda: kind(*[read() for read in fields])
        readers = dict(enumerate(map(self.reader_of, members)))
        if origin is tuple:
            return lambda: tuple([read() for read in readers.values()])
        if _is_union(kind):
            return lambda: readers[word()]()
        choices = {int(choice): choice for choice in ((False, True) if kind is bool else kind)}
        return lambda: choices[word()]
