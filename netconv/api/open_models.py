"""Remembers the files and ModelProtos that have an open session, so that a further session does not read them again."""

import contextlib
import hashlib
import os
import threading
from pathlib import Path
from typing import NamedTuple
from weakref import WeakKeyDictionary, WeakValueDictionary

from google.protobuf.message import EncodeError
from onnx import ModelProto

from netconv.formats.files import sha256_of
from netconv.ir.graph import Model
from netconv.runtime.compiler.compiler import Compiler
from netconv.runtime.sharing import compiler_for
from netconv.workflows.conversion.workflow import ModelLike, file_of, is_converted, opened


class _Origin(NamedTuple):
    path: str | None  # None for a ModelProto
    files: tuple[Path, ...]  # that decide what the model is
    digest: str  # of those files, or of the ModelProto


_LOCK = threading.Lock()  # guards the two tables, and is never held while a model is read
_ORIGINS: WeakKeyDictionary[Compiler, _Origin] = WeakKeyDictionary()
# Threads that open one source take turns, so that it is read once. The key is a path, or a ModelProto's identity.
_OPENING: "WeakValueDictionary[str | int, threading.Lock]" = WeakValueDictionary()


def compiler_of(source: ModelLike) -> Compiler:
    """Returns the compiler of an open session if that has the same contents, and otherwise opens the source."""
    if isinstance(source, Model):
        return compiler_for(source)
    file = file_of(source)
    path = os.path.abspath(file) if file else None
    with _LOCK:
        opening = _OPENING.setdefault(path or id(source), threading.Lock())
    with opening:
        digest = None
        with contextlib.suppress(OSError, EncodeError):  # opening the source then says what is wrong with it
            if shared := _unchanged(source, path):
                return shared
            if file and is_converted(file):  # the JSON holds the digest of its weights
                digest = sha256_of([file])
        compiler = compiler_for(model := opened(source))
        if file and is_converted(file):
            if digest == sha256_of([file]):  # or it was replaced while it was read
                _remember(compiler, _Origin(path, (file.resolve(),), digest))
        elif model.source:
            _remember(compiler, _Origin(path, model.read_from, model.source.sha256))
        return compiler


def _remember(compiler: Compiler, origin: _Origin) -> None:
    with _LOCK:
        _ORIGINS[compiler] = origin


def _unchanged(source: ModelLike, path: str | None) -> Compiler | None:
    with _LOCK:
        candidates = {compiler: origin for compiler, origin in _ORIGINS.items() if origin.path == path}
    if candidates and isinstance(source, ModelProto):
        digest = hashlib.sha256(source.SerializeToString()).hexdigest()
        return next((compiler for compiler, origin in candidates.items() if origin.digest == digest), None)
    file = file_of(source)
    for compiler, origin in candidates.items():
        if file and origin.files[:1] == (file.resolve(),) and sha256_of(origin.files) == origin.digest:
            return compiler
    return None
