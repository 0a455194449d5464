"""A description and its weights, as an ONNX model."""

import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import onnx

from netconv.formats.dlprim.schema import Network
from netconv.formats.dlprim.translation import Translation
from netconv.formats.dlprim.weights import read_parameters
from netconv.formats.files import read_json, refuse_pointer, sha256_of
from netconv.model.errors import NetconvError
from netconv.model.limits import check_generated
from netconv.model.types import Array, Shape


def weights_files(path: Path) -> list[Path]:
    """Those that the description lists, or else those of its own name."""
    listed = Network.model_validate(read_json(path)).netconv_weights
    files = [path.parent / name for name in listed] or [path.with_suffix(suffix) for suffix in (".dlp", ".h5")]
    present = [file for file in files if file.is_file()]
    for name, digest in listed.items():
        if (file := path.parent / name) in present and sha256_of([file]) != digest:
            refuse_pointer(file)
            raise NetconvError(
                f"{file} is damaged, or belongs to another conversion. Convert the model again, or, if you "
                'changed the weights on purpose, remove "netconv_weights" and give both files one name.'
            )
    return present


def dlprim_as_onnx(path: Path, *, may_invent_weights: bool = False) -> onnx.ModelProto:
    translation, files = Translation(Network.model_validate(read_json(path))), weights_files(path)
    if files:
        weights, *others = (read_parameters(file, translation.parameters) for file in files)
        if not all(np.array_equal(weights[name], other[name], equal_nan=True) for other in others for name in other):
            raise NetconvError(f"{files[0]} and {files[1]} hold different weights. Move one away.")
    elif may_invent_weights or not translation.parameters:
        weights = _random_weights(translation.parameters)
    else:
        beside = " or ".join(path.with_suffix(suffix).name for suffix in (".dlp", ".h5"))
        raise NetconvError(f"its weights are missing. Put them beside it, as {beside}. Only timing works without.")
    return translation.as_onnx(weights)


def _random_weights(shapes: Mapping[str, Shape]) -> dict[str, Array]:
    """Scaled to keep values from overflowing or vanishing, which would change the speed. Variances are positive."""
    check_generated(4 * sum(map(math.prod, shapes.values())), "random weights for it")
    random, weights = np.random.default_rng(0), {}
    for name, shape in shapes.items():
        values = weights[name] = random.random(shape, np.float32)
        values += 0.25 if len(shape) == 1 else -0.5
        values *= (12 / math.prod(shape[1:])) ** 0.5 if len(shape) > 1 else 0.5
    return weights
