"""The arrays that a command feeds to a model: read from files, or seeded random."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from netconv.analysis.signature import (
    check_input_names,
    checked_inputs,
    concrete_shapes,
    input_error,
    input_types,
    named_arrays,
)
from netconv.base.errors import NetconvError
from netconv.data.array_files import read_arrays
from netconv.data.guessing import guess_sizes
from netconv.data.images import ImageOptions, is_image, read_images
from netconv.ir.graph import Model
from netconv.ir.ops.table import VIEWS
from netconv.ir.types import BFLOAT16, Array, Shape, TensorType, shape_text
from netconv.runtime.compiler.rebatching import rebatched

_WORDS = ("The", "quick", "brown", "fox", "42", "")


@dataclass(frozen=True)
class InputRequest:
    """What to feed a model: files, arrays or, with neither, random values of the given sizes."""

    files: Sequence[str] = ()  # each FILE or NAME=FILE
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    batch: int | None = None
    seed: int = 0
    images: ImageOptions = field(default_factory=ImageOptions)
    states: Collection[str] = ()  # the inputs that files may leave out
    arrays: Any = None  # in place of files: whatever `Session.run` takes

    @property
    def is_given(self) -> bool:
        return bool(self.files) or self.arrays is not None


def gather_inputs(model: Model, request: InputRequest) -> tuple[Model, dict[str, Array]]:
    """Returns the model that takes the inputs, and the inputs. It is a copy if the request changes a fixed batch.

    Either all inputs are given or all are random, so that a forgotten one is an error and never gets random values.
    """
    arrays = _read_files(model, request)
    if not request.is_given:
        shapes = guess_sizes(model, request.shapes, request.batch).shapes()
        model = rebatched(model, shapes)
        return model, random_inputs(model, shapes, request.seed)
    if request.shapes or request.batch:
        shapes = concrete_shapes(model, {n: a.shape for n, a in arrays.items()} | dict(request.shapes), request.batch)
        for name, array in arrays.items():
            if shapes[name] != array.shape:
                raise NetconvError(f"--input-shape contradicts the given {name!r}, of {shape_text(array.shape)}.")
        model = rebatched(model, shapes)
    return model, checked_inputs(model, arrays, optional=request.states)


def _read_files(model: Model, request: InputRequest) -> dict[str, Array]:
    declared = input_types(model)
    arrays = {} if request.arrays is None else named_arrays(model, request.arrays, request.states)
    images: dict[str, list[Path]] = defaultdict(list)
    for entry in request.files:
        name = next((name for name in declared if entry.startswith(f"{name}=")), None)
        if name is None and "=" in entry and not Path(entry).exists():
            name = entry.partition("=")[0]
        path = Path(entry if name is None else entry[len(name) + 1 :]).expanduser()
        if is_image(path):
            images[_input_named(model, name, path, request)].append(path)
            continue
        loaded = _arrays_in(model, name, path, request)
        for key, array in loaded.items():  # a .npy file records bfloat16 as two bytes of no type
            if array.dtype == "V2" and key in declared and declared[key].dtype == BFLOAT16:
                loaded[key] = array.view(BFLOAT16)
        if repeated := loaded.keys() & arrays.keys():
            raise NetconvError(f"--input gives {min(repeated)!r} twice.")
        arrays |= loaded
    if not images and request.images != ImageOptions():
        raise NetconvError("--resize, --crop, --mean and --std apply to images, and --input gives none.")
    return arrays | {name: read_images(paths, declared[name], request.images) for name, paths in images.items()}


def read_file(model: Model, path: Path, request: InputRequest) -> dict[str, Array]:
    """Reads one file that holds all inputs."""
    if is_image(path):
        name = _input_named(model, None, path, request)
        return {name: read_images([path], input_types(model)[name], request.images)}
    if request.images != ImageOptions():
        raise NetconvError(f"--resize, --crop, --mean and --std apply to images, and {path} is not one.")
    return _arrays_in(model, None, path, request)


def _input_named(model: Model, name: str | None, path: Path, request: InputRequest) -> str:
    needed = [name for name in input_types(model) if name not in request.states]
    if name is None and len(needed) != 1:
        raise input_error(model, f"Say which input {path} is, as --input NAME={path}.")
    name = name or needed[0]
    check_input_names(model, [name])
    return name


def _arrays_in(model: Model, name: str | None, path: Path, request: InputRequest) -> dict[str, Array]:
    loaded = read_arrays(path)
    if isinstance(loaded, dict):
        if name is None and list(loaded) != ["arr_0"]:  # numpy.savez's name for an unnamed array
            return loaded
        if len(loaded) != 1 and name not in loaded:
            raise NetconvError(f"{path} holds several arrays, and none is named {name!r}.")
        loaded = loaded[name if name in loaded else next(iter(loaded))]
    return {_input_named(model, name, path, request): loaded}


def random_inputs(model: Model, shapes: Mapping[str, Shape], seed: int) -> dict[str, Array]:
    """Draws values that suit each input's type and use, such as token ids that are within their table."""
    generator = np.random.default_rng(seed)
    rows = indexed_rows(model)
    arrays = {}
    for tensor in (tensor for tensor in model.graph.inputs if tensor.name not in model.training_states):
        shape, dtype = shapes[tensor.name], tensor.dtype
        if dtype is None:
            raise NetconvError(
                f"The input {tensor.name!r} has the type {TensorType.of(tensor)}, which netconv cannot feed."
            )
        if dtype.kind == "O":
            values: Array = generator.choice(_WORDS, shape)
        elif dtype.kind == "f" or dtype == BFLOAT16:
            values = generator.standard_normal(shape)
        elif dtype.kind == "b":
            values = generator.random(shape) < 0.9  # most are masks, which must not hide everything
        elif tensor.name in rows:
            values = generator.integers(0, min(rows[tensor.name], np.iinfo(dtype).max), shape)
        elif dtype.itemsize == 1:
            values = generator.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, endpoint=True)
        else:
            values = np.ones(shape)  # valid as a mask, a length or a size
        arrays[tensor.name] = np.asarray(values, dtype)
    return arrays


def indexed_rows(model: Model) -> dict[str, int]:
    """Returns, for each input that indexes tables as token ids do, the size of the smallest one."""
    shapes = {tensor.name: tensor.shape for tensor in model.tensors()}
    sources = {tensor.name: tensor.name for tensor in model.graph.inputs}
    rows: dict[str, int] = {}
    for operation in model.operations():
        data, indices, *_ = *operation.inputs, "", ""
        if operation.op in (*VIEWS, "Cast") and data in sources:
            sources |= dict.fromkeys(filter(None, operation.outputs), sources[data])
        elif operation.op in ("Gather", "GatherElements") and indices in sources and (shape := shapes.get(data)):
            size = shape[operation.attrs.get("axis", 0)]
            name = sources[indices]
            if isinstance(size, int) and size:
                rows[name] = min(size, rows.get(name, size))
    return rows
