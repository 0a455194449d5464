"""The arrays that a command feeds to a model: read from files, or seeded random."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from netconv.formats.tensor_files import read_arrays
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.signature import checked_inputs, concrete_shapes, input_error, input_types
from netconv.model.types import Array, Shape, shape_text


@dataclass(frozen=True)
class InputRequest:
    files: Sequence[str] = ()  # each FILE or NAME=FILE
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    batch: int | None = None
    seed: int = 0


def gather_inputs(model: Model, request: InputRequest) -> dict[str, Array]:
    """All inputs come from files, or all are random: a forgotten one must not pass for real."""
    if not request.files:
        return random_inputs(model, concrete_shapes(model, request.shapes, request.batch), request.seed)
    arrays: dict[str, Array] = {}
    for entry in request.files:
        arrays |= _read_entry(model, entry)
    arrays = checked_inputs(model, arrays)
    for name, shape in concrete_shapes(
        model, {n: a.shape for n, a in arrays.items()} | dict(request.shapes), request.batch
    ).items():
        if shape != arrays[name].shape:
            raise NetconvError(
                f"--input-shape contradicts the file's {name!r}, which is {shape_text(arrays[name].shape)}."
            )
    return arrays


def _read_entry(model: Model, entry: str) -> dict[str, Array]:
    declared = list(input_types(model))
    name = next((name for name in declared if entry.startswith(f"{name}=")), None)
    if name is None and "=" in entry and not Path(entry).exists():
        name = entry.partition("=")[0]
    path = Path(entry if name is None else entry[len(name) + 1 :]).expanduser()
    loaded = read_arrays(path)
    if isinstance(loaded, dict):
        if name is None and list(loaded) != ["arr_0"]:  # numpy.savez's name for an unnamed array
            return loaded
        if len(loaded) != 1 and name not in loaded:
            raise NetconvError(f"{path} holds several arrays, and none is named {name!r}.")
        loaded = loaded[name if name in loaded else next(iter(loaded))]
    if name is None and len(declared) != 1:
        raise input_error(model, f"Say which input {path} is, as --input NAME={path}.")
    return {name or declared[0]: loaded}


def random_inputs(model: Model, shapes: Mapping[str, Shape], seed: int) -> dict[str, Array]:
    generator = np.random.default_rng(seed)
    arrays = {}
    for tensor in model.graph.inputs:
        shape = shapes[tensor.name]
        values = generator.standard_normal(shape) if tensor.dtype.kind == "f" else generator.integers(0, 2, shape)
        arrays[tensor.name] = np.asarray(values, tensor.dtype)
    return arrays
