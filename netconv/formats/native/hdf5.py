"""The HDF5 file: one plain dataset for each constant."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import cast
from urllib.parse import quote

import h5py
import numpy as np

from netconv.base.errors import NetconvError
from netconv.base.heap import LARGE_BYTES, empty_weights
from netconv.base.limits import check_generated
from netconv.formats.native.schema import ConstantEntry
from netconv.formats.writing.authorship import HDF5_MARK
from netconv.ir.nibbles import NIBBLE_TYPES, kept_paired, paired, paired_size
from netconv.ir.node import Stored, unpacked
from netconv.ir.types import Array, DType, type_named

_LARGE = 1 << 16


def dataset_name(tensor: str) -> str:
    """Escapes a tensor's name, since HDF5 reads "/" and a lone "." as paths."""
    return "%2E" if tensor == "." else quote(tensor, safe=":")


def _stored_type(dtype: DType) -> DType:
    """The type in the file. Strings are UTF-8, and a type that HDF5 lacks is kept as unsigned integers."""
    if dtype.kind == "O":
        return cast(DType, h5py.string_dtype())
    return dtype if dtype.isbuiltin == 1 else np.dtype(f"u{dtype.itemsize}")


def _as_stored(values: Array) -> Array:
    stored = _stored_type(values.dtype)
    if values.dtype in NIBBLE_TYPES:
        return paired(values)
    return values.astype(stored) if stored.kind == "O" else values.view(stored)


def write_weights(path: Path, constants: Mapping[str, Stored], dataset: Callable[[str], str] = dataset_name) -> str:
    """Writes the constants, and returns the file's SHA-256.

    HDF5 only allocates the large datasets. One core then writes their values while another hashes them.
    """
    early = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    early.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    # Through Python's file, since HDF5's own driver turns a full disk into a crash at exit.
    with path.open("w+b") as stream, ThreadPoolExecutor(1) as hasher:
        places = {}
        with h5py.File(stream, "w") as file:
            file.attrs["producer"] = np.bytes_(HDF5_MARK)  # first, so that it lies at the file's start
            for name, stored in constants.items():
                values = _as_stored(unpacked(stored))
                if values.nbytes < _LARGE or values.dtype.kind == "O":
                    file.create_dataset(dataset(name), data=values, track_times=False)
                    continue
                options = {"dcpl": early.copy(), "fill_time": "never", "track_times": False}
                entry = file.create_dataset(dataset(name), values.shape, values.dtype, **options)
                places[entry.id.get_offset()] = np.ascontiguousarray(values).reshape(-1).view(np.uint8).data
        digest = hashlib.sha256()
        stream.seek(0)
        for offset, content in sorted(places.items()):
            hasher.submit(digest.update, stream.read(offset - stream.tell()))
            hasher.submit(digest.update, content)
            stream.write(content)
        hasher.submit(digest.update, stream.read())
    return digest.hexdigest()


def read_weights(path: Path, entries: Sequence[ConstantEntry]) -> dict[str, Stored]:
    declared = sum(math.prod(entry.shape) * type_named(entry.stored_as or entry.dtype).itemsize for entry in entries)
    check_generated(declared, "its weights", 2 * path.stat().st_size)
    try:
        # Through Python's file, since HDF5's own driver refuses a file that a viewer holds open.
        with path.open("rb") as stream, h5py.File(stream, "r") as file:
            return {entry.name: _read(file, entry) for entry in entries}
    except (OSError, KeyError, OverflowError, RuntimeError, TypeError, ValueError) as error:
        refuse_locked(path)
        raise NetconvError(f"it is not an HDF5 file, or it is damaged. Convert the model again. ({error})") from error


def refuse_locked(path: Path) -> None:
    """Raises an error if another program is writing the file, so that it is not reported as damaged."""
    try:
        h5py.File(path, "r").close()
    except OSError as error:
        if isinstance(error, BlockingIOError):
            raise NetconvError(f"{path} is locked by another program. Close it there, and try again.") from error


def _read(file: h5py.File, entry: ConstantEntry) -> Stored:
    dataset = file
    for name in filter(None, entry.dataset.split("/")):  # a link could lead to any file
        is_here = isinstance(dataset, h5py.Group) and isinstance(dataset.get(name, getlink=True), h5py.HardLink)
        dataset = dataset[name] if is_here else None
    if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
        raise NetconvError(
            f"it holds no plain dataset {entry.dataset!r} for the constant {entry.name!r}. "
            "Links and external storage are not followed."
        )
    dtype = type_named(entry.stored_as or entry.dtype)
    shape = tuple(entry.shape)
    is_paired = dtype in NIBBLE_TYPES
    if dataset.dtype != _stored_type(dtype) or dataset.shape != ((paired_size(shape),) if is_paired else shape):
        raise NetconvError(
            f"the constant {entry.name!r} is {dataset.dtype}{list(dataset.shape)} here, "
            f"and {entry.stored_as or entry.dtype}{entry.shape} in the JSON."
        )
    if is_paired:
        return kept_paired(dataset[()], shape, dtype)
    if dtype.kind == "O":
        return np.asarray(dataset.asstr()[()], dtype)
    if dataset.nbytes < LARGE_BYTES:  # indexing has less overhead
        return np.asarray(dataset[()]).view(dtype)
    dataset.read_direct(values := empty_weights(shape, dataset.dtype))
    return values.view(dtype)
