"""Turns a plan into bytes and back.

The bytes are a header, a stream of little-endian 64-bit integers, the texts, and the constants, which start at a page
so that they can be used where they lie. The stream lists the plan's fields in the order of their declaration, and the
length of a tuple or dict before its items. Like a shared library, a plan holds code, so load only those you trust.
"""

import dataclasses
import hashlib
import itertools
import mmap
import struct
import types
import typing
from collections.abc import Iterator
from enum import IntEnum
from functools import cache
from typing import Any

import numpy as np

from netconv.base.arrays import Array, host_memory
from netconv.base.errors import NetconvError
from netconv.runtime.plan.plan import Plan
from netconv.runtime.plan.specialization import PackedConstant

_MAGIC = b"netconv plan"
_VERSION = 1
# The magic, the version, the digest of all that follows, and then the lengths of the stream and of the texts.
_PREFIX, _LENGTHS = struct.Struct("<12sI32s"), struct.Struct("<QQ")
_PAGE = 4096
_ALIGNMENT = 128  # of each constant


def to_bytes(plan: Plan) -> bytes:
    writer = _Writer()
    writer.write(plan, Plan)
    texts = [text.encode(errors="surrogatepass") for text in writer.texts]
    stream = np.array([len(texts), *map(len, texts), *writer.stream], "<i8").tobytes()
    tables = _LENGTHS.pack(len(stream), sum(map(len, texts))) + stream + b"".join(texts)
    parts = [tables, bytes(-(_PREFIX.size + len(tables)) % _PAGE), *writer.contents]
    digest = hashlib.sha256()
    for part in parts:
        digest.update(part)
    return b"".join([_PREFIX.pack(_MAGIC, _VERSION, digest.digest()), *parts])


def from_bytes(data: bytes | mmap.mmap) -> Plan:
    if len(data) < _PREFIX.size + _LENGTHS.size or data[: len(_MAGIC)] != _MAGIC:
        raise NetconvError("It is not a netconv plan.")
    _, version, digest = _PREFIX.unpack_from(data)
    if version != _VERSION:
        raise NetconvError(f"The plan has format version {version}, and this netconv reads version {_VERSION}.")
    if hashlib.sha256(memoryview(data)[_PREFIX.size :]).digest() != digest:
        raise NetconvError("The plan is damaged or cut short.")
    stream_bytes, text_bytes = _LENGTHS.unpack_from(data, _PREFIX.size)
    start = _PREFIX.size + _LENGTHS.size
    stream = iter(np.frombuffer(data, "<i8", stream_bytes // 8, start).tolist())
    lengths = list(itertools.islice(stream, next(stream)))
    bounds = itertools.pairwise(itertools.accumulate(lengths, initial=start + stream_bytes))
    texts = [data[low:high].decode(errors="surrogatepass") for low, high in bounds]
    end = start + stream_bytes + text_bytes
    contents = np.frombuffer(data, np.uint8)[end + -end % _PAGE :]
    if contents.ctypes.data % _ALIGNMENT:  # a mapped file is aligned, but Python's bytes are not
        aligned = host_memory(contents.size)
        aligned[:] = contents
        contents = aligned
    plan: Plan = _Reader(stream, texts, contents).read(Plan)
    return plan


@cache
def _field_types(record: type) -> dict[str, Any]:
    return typing.get_type_hints(record)


def _is_record(kind: Any) -> bool:
    return dataclasses.is_dataclass(kind) or hasattr(kind, "_fields")


def _is_union(kind: Any) -> bool:
    return typing.get_origin(kind) in (typing.Union, types.UnionType)


class _Writer:
    def __init__(self) -> None:
        self.stream: list[int] = []
        self.texts: dict[str, int] = {}
        self.contents: list[bytes] = []
        self._content_bytes = 0
        self._constants: dict[PackedConstant, int] = {}

    def write(self, value: Any, kind: Any) -> None:
        origin, members = typing.get_origin(kind), typing.get_args(kind)
        if kind is PackedConstant:
            self._write_constant(value)
        elif _is_record(kind):
            for name, field_type in _field_types(kind).items():
                self.write(getattr(value, name), field_type)
        elif _is_union(kind):
            choice = next(
                n for n, member in enumerate(members) if isinstance(value, typing.get_origin(member) or member)
            )
            self.stream.append(choice)
            self.write(value, members[choice])
        elif origin is dict:
            self.write(tuple(value.items()), tuple[tuple[members], ...])  # type: ignore[valid-type]
        elif origin is tuple:
            if members[-1] is Ellipsis:
                self.stream.append(len(value))
                members = members[:1] * len(value)
            for item, member in zip(value, members, strict=True):
                self.write(item, member)
        elif origin is np.dtype:
            self.write(value.name, str)
        elif kind is str:
            self.stream.append(self.texts.setdefault(value, len(self.texts)))
        elif kind is float:
            self.stream += struct.unpack("<q", struct.pack("<d", value))
        elif kind is not types.NoneType:
            self.stream.append(int(value))

    def _write_constant(self, constant: PackedConstant) -> None:
        """Writes the constant's number, and its contents the first time."""
        is_new = constant not in self._constants
        self.stream.append(self._constants.setdefault(constant, len(self._constants)))
        if not is_new:
            return
        array = constant.array
        self.write(array.dtype.name, str)
        self.write(array.shape, tuple[int, ...])
        if array.dtype.kind == "O":
            self.write(tuple(array.flat), tuple[str, ...])
            return
        self.stream.append(self._content_bytes)
        padding = -array.nbytes % _ALIGNMENT
        self.contents += [array.tobytes(), bytes(padding)]
        self._content_bytes += array.nbytes + padding


class _Reader:
    def __init__(self, stream: Iterator[int], texts: list[str], contents: Array) -> None:
        self._stream, self._texts, self._contents = stream, texts, contents
        self._constants: list[PackedConstant] = []

    def read(self, kind: Any) -> Any:
        origin, members = typing.get_origin(kind), typing.get_args(kind)
        if kind is PackedConstant:
            return self._read_constant()
        if _is_record(kind):
            return kind(*map(self.read, _field_types(kind).values()))
        if _is_union(kind):
            return self.read(members[next(self._stream)])
        if origin is dict:
            return dict(self.read(tuple[tuple[members], ...]))  # type: ignore[valid-type]
        if origin is tuple:
            return tuple(map(self.read, members[:1] * next(self._stream) if members[-1] is Ellipsis else members))
        if origin is np.dtype:
            return np.dtype(self.read(str))
        if kind is types.NoneType:
            return None
        number = next(self._stream)
        if kind is str:
            return self._texts[number]
        if kind is float:
            return struct.unpack("<d", struct.pack("<q", number))[0]
        assert kind in (int, bool) or issubclass(kind, IntEnum), f"a plan cannot hold a {kind}"
        return kind(number)

    def _read_constant(self) -> PackedConstant:
        number = next(self._stream)
        if number == len(self._constants):
            dtype, shape = np.dtype(self.read(str)), self.read(tuple[int, ...])
            if dtype.kind == "O":
                array = np.array(self.read(tuple[str, ...]), object).reshape(shape)
            else:
                array = np.ndarray(shape, dtype, self._contents, next(self._stream))
            self._constants.append(PackedConstant(array))
        return self._constants[number]
