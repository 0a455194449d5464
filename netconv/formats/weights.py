"""The HDF5 file: one plain dataset for each constant, all at the root."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from urllib.parse import quote

import h5py
import numpy as np

from netconv.formats.schema import ConstantEntry
from netconv.model.errors import NetconvError
from netconv.model.types import Array


def dataset_name(tensor: str) -> str:
    """HDF5 reads "/" and a lone "." as paths."""
    return "%2E" if tensor == "." else quote(tensor, safe=":")


def write_weights(path: Path, constants: Mapping[str, Array]) -> None:
    with h5py.File(path, "w") as file:
        for name, values in constants.items():
            file.create_dataset(dataset_name(name), data=values, track_times=False)


def read_weights(path: Path, entries: Iterable[ConstantEntry]) -> dict[str, Array]:
    with h5py.File(path, "r") as file:
        return {entry.name: _read(file, entry) for entry in entries}


def _read(file: h5py.File, entry: ConstantEntry) -> Array:
    is_here = "/" not in entry.dataset and isinstance(file.get(entry.dataset, getlink=True), h5py.HardLink)
    dataset = file[entry.dataset] if is_here else None
    if not isinstance(dataset, h5py.Dataset) or dataset.external or dataset.is_virtual:
        raise NetconvError(f"it holds no plain dataset {entry.dataset!r} for the constant {entry.name!r}.")
    if dataset.dtype != entry.dtype or list(dataset.shape) != entry.shape:
        raise NetconvError(
            f"the constant {entry.name!r} is {dataset.dtype}{list(dataset.shape)} here, "
            f"and {entry.dtype}{entry.shape} in the JSON."
        )
    return np.asarray(dataset[()])
