"""Arrays on disk: `.npy` and `.npz`."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from netconv.base.errors import NetconvError
from netconv.formats.files import blaming
from netconv.formats.writing.replacing import replacing
from netconv.ir.types import Array


def read_arrays(path: Path) -> Array | dict[str, Array]:
    with blaming(path):
        try:
            loaded = np.load(path, allow_pickle=False)
            if isinstance(loaded, np.ndarray):
                return loaded
            with loaded:
                return dict(loaded)
        except (ValueError, EOFError, zipfile.BadZipFile) as error:
            raise NetconvError("it is not a .npy or .npz file of plain arrays. Write it with numpy.save.") from error


def as_named_arrays(outputs: Mapping[str, Array | list[Array] | None]) -> dict[str, Array]:
    """Flattens the outputs. A sequence `y` becomes `y[0]`, `y[1]` and so on, and an empty optional is omitted."""
    arrays: dict[str, Array] = {}
    for name, output in outputs.items():
        if isinstance(output, list):
            arrays |= {f"{name}[{position}]": array for position, array in enumerate(output)}
        elif output is not None:
            arrays[name] = output
    return arrays


def write_arrays(path: Path, arrays: Mapping[str, Array]) -> None:
    if path.suffix == ".npy" and len(arrays) != 1:
        raise NetconvError(f"{path} can hold one array, and the model has {len(arrays)} outputs. Use .npz.")
    with blaming(path), replacing(path) as temporary, temporary.open("wb") as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        # numpy.savez takes names as keywords, and so cannot write an output named "file".
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, array)
