"""Lets the open sessions of one model share a compiler, with its packed weights and its specializations."""

import threading
import weakref
import zlib
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from netconv.ir.copying import copy_model
from netconv.ir.graph import Model
from netconv.ir.node import Constant, stored_values
from netconv.runtime.compiler.compiler import Compiler
from netconv.runtime.compiler.mapped_tables import map_tables
from netconv.runtime.compiler.ownership import is_handed_over
from netconv.runtime.compiler.support import check_support
from netconv.runtime.on_demand import SpecializationCache


class _Entry(NamedTuple):
    compiler: weakref.ref[Compiler]
    parts: list[object]  # what the model consisted of when it was copied
    checksum: int  # of its arrays at that time, which a user can also change in place


_LOCK = threading.RLock()
_ENTRIES: weakref.WeakKeyDictionary[Model, _Entry] = weakref.WeakKeyDictionary()
_CACHES: weakref.WeakValueDictionary[Hashable, SpecializationCache] = weakref.WeakValueDictionary()


def compiler_for(model: Model) -> Compiler:
    """Returns the compiler of the model's open sessions, or else a new one. That works on a copy of a user's model."""
    with _LOCK:
        parts = _parts(model)
        checksum = _checksum(parts)
        entry = _ENTRIES.get(model)
        if entry and (compiler := entry.compiler()):
            is_unchanged = checksum == entry.checksum and list(map(id, parts)) == list(map(id, entry.parts))
            if is_unchanged:
                return compiler
        check_support(model)
        compiler = Compiler(model) if is_handed_over(model) else Compiler(copy_model(model), copied_from=model)
        map_tables(compiler.model)
        _ENTRIES[model] = _Entry(weakref.ref(compiler), parts, checksum)
        return compiler


def _parts(model: Model) -> list[object]:
    """Lists objects of which some are replaced whenever the model is changed. They are compared by identity."""
    parts: list[object] = [
        *model.placement.copied,
        *model.training_states.values(),
        *model.graph.inputs,
        *model.graph.outputs,
    ]
    for node in model.graph.nodes:
        parts += [node, node.op, *node.attrs.values(), *node.inputs, *node.outputs, *model.group(node)]
        parts += [item for value in node.attrs.values() if isinstance(value, list) for item in value]
    for tensor in model.tensors():
        if not isinstance(tensor, Constant):
            parts += [tensor, tensor.name, tensor.shape, tensor.dtype]
        elif not is_handed_over(model):  # whose arrays the compiler itself replaces
            parts.append(stored_values(tensor))
    return parts


def _checksum(parts: list[object]) -> int:
    checksum = 0
    for part in parts:
        if isinstance(part, np.ndarray) and not part.dtype.hasobject:
            checksum = zlib.crc32(part.ravel("K").view(np.uint8).data, checksum)
    return checksum


def shared_cache(key: Hashable) -> SpecializationCache:
    """Returns the cache of all open sessions with this key, which must hold their compiler, device and settings."""
    with _LOCK:
        return _CACHES.setdefault(key, SpecializationCache())
