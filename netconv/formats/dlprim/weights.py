"""Float32 weights by name, in either kind of file.

A .dlp file is `DLPW`, the header's length as a big-endian 32-bit number, a JSON header, and the data.
"""

import math
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from netconv.base.errors import NetconvError
from netconv.base.limits import check_generated
from netconv.formats.files import blaming, refuse_pointer
from netconv.formats.native.hdf5 import read_weights
from netconv.formats.native.schema import ConstantEntry
from netconv.formats.writing.authorship import PRODUCER
from netconv.ir.node import unpacked
from netconv.ir.types import FLOAT32, Array, Shape

_START, _MAGIC = struct.Struct(">4sI"), b"DLPW"


class _Place(BaseModel):
    shape: Shape
    dtype: Literal["float", "float32"]
    start: NonNegativeInt
    size: NonNegativeInt


class _Header(BaseModel):
    producer: str = ""  # netconv's addition, which DLPrimitives ignores
    tensors: dict[str, _Place]


def write_dlp(path: Path, weights: Mapping[str, Array]) -> None:
    tensors: dict[str, Any] = {}
    start = 0
    for name, values in weights.items():
        tensors[name] = {"shape": values.shape, "dtype": "float", "start": start, "size": values.nbytes}
        start += values.nbytes
    header = _Header(producer=PRODUCER, tensors=tensors).model_dump_json().encode()
    with path.open("wb") as file:
        file.write(_START.pack(_MAGIC, len(header)) + header)
        for values in weights.values():
            file.write(np.ascontiguousarray(values).data)


def read_parameters(path: Path, shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Reads a .dlp or an HDF5 file. As in DLPrimitives, the file's first bytes decide which, and not its name."""
    with blaming(path), path.open("rb") as file:
        magic, length = _START.unpack(file.read(_START.size).ljust(_START.size))
        if magic != _MAGIC:
            refuse_pointer(path)
            entries = [ConstantEntry(name=n, dtype="float32", shape=list(s), dataset=n) for n, s in shapes.items()]
            return {name: unpacked(stored) for name, stored in read_weights(path, entries).items()}
        data_bytes = path.stat().st_size - _START.size - length
        if data_bytes < 0:
            raise NetconvError("it is cut short. Convert or download it again.")
        places = _Header.model_validate_json(file.read(length)).tensors
        check_generated(4 * sum(map(math.prod, shapes.values())), "its weights", data_bytes)
        weights = {}
        for name, shape in shapes.items():
            place = places.get(name)
            if place is None or (place.shape, place.size) != (shape, 4 * math.prod(shape)):
                raise NetconvError(f"it holds no {name!r} of shape {list(shape)}. Is it another network's?")
            if place.start + place.size > data_bytes:
                raise NetconvError(f"it ends within {name!r}. Convert or download it again.")
            file.seek(_START.size + length + place.start)
            weights[name] = np.fromfile(file, FLOAT32, math.prod(shape)).reshape(shape)
        return weights
