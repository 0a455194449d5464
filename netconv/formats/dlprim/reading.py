"""A description and its weights, as an ONNX model."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from netconv.base.errors import NetconvError
from netconv.base.limits import check_generated
from netconv.formats.dlprim.schema import Network
from netconv.formats.dlprim.translation import Translation
from netconv.formats.dlprim.weights import read_parameters
from netconv.formats.files import read_json, refuse_pointer, sha256_of
from netconv.formats.native.hdf5 import refuse_locked
from netconv.formats.writing.companions import namesake, recorded_file
from netconv.ir.types import Array, Shape


def weights_files(path: Path) -> list[Path]:
    """The weights files that the description lists, and those that have its name."""
    listed = {recorded_file(name, path): digest for name, digest in _network(path).netconv_weights.items()}
    converted = namesake(path, ".json")
    namesakes = [namesake(path, ".dlp"), namesake(path, ".h5")]
    if converted != path and converted.is_file() and b'"format": "netconv"' in converted.read_bytes():
        namesakes.pop()  # the .h5 belongs to that converted model
    present = [file for file in dict.fromkeys([*listed, *namesakes]) if file.is_file()]
    # If none is where the list says, they were renamed.
    for file in [found for found in present if found in listed] or present[: len(listed)]:
        if sha256_of([file]) not in listed.values():
            refuse_pointer(file)
            refuse_locked(file)
            raise NetconvError(
                f"{file} is damaged, or belongs to another conversion. Convert the model again, or, if you "
                'changed the weights on purpose, remove "netconv_weights" and give both files one name.'
            )
    return present


def _network(path: Path) -> Network:
    return Network.model_validate(read_json(path))


def _read_agreeing(files: Sequence[Path], shapes: Mapping[str, Shape]) -> dict[str, Array]:
    weights = read_parameters(files[0], shapes)
    for file in files[1:]:
        ambiguity = NetconvError(f"{files[0]} and {file} both belong to it, and hold different weights. Move one away.")
        try:
            others = read_parameters(file, shapes)
        except NetconvError as error:
            raise ambiguity from error
        if not all(np.array_equal(weights[name], others[name], equal_nan=True) for name in shapes):
            raise ambiguity
    return weights


def dlprim_as_onnx(path: Path, *, may_invent_weights: bool = False) -> onnx.ModelProto:
    translation = Translation(_network(path))
    files = weights_files(path)
    if files:
        weights = _read_agreeing(files, translation.parameters)
    elif may_invent_weights or not translation.parameters:
        weights = _random_weights(translation.parameters)
    else:
        beside = " or ".join(namesake(path, suffix).name for suffix in (".dlp", ".h5"))
        raise NetconvError(f"its weights are missing. Put them beside it, as {beside}. Only timing works without.")
    return translation.as_onnx(weights)


def _random_weights(shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Random weights for timing. Variances are positive.

    They are scaled to keep values from overflowing or vanishing, which would change the speed.
    """
    check_generated(4 * sum(map(math.prod, shapes.values())), "random weights for it")
    random = np.random.default_rng(0)
    weights = {}
    for name, shape in shapes.items():
        values = weights[name] = random.random(shape, np.float32)
        values += 0.25 if len(shape) == 1 else -0.5
        values *= (12 / math.prod(shape[1:])) ** 0.5 if len(shape) > 1 else 0.5
    return weights
