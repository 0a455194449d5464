"""Checks arrays and shapes against the inputs that a model declares."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from netconv.model.errors import NetconvError, suggestion
from netconv.model.graph import Model
from netconv.model.types import Array, Dimension, Shape, TensorType, shape_text


def input_types(model: Model) -> dict[str, TensorType]:
    return {tensor.name: TensorType.of(tensor) for tensor in model.graph.inputs}


def input_error(model: Model, problem: str) -> NetconvError:
    expected = ", ".join(f"{name!r} {kind}" for name, kind in input_types(model).items())
    return NetconvError(f"{problem} The model expects {expected or 'no input'}.")


def check_input_names(model: Model, names: Iterable[str]) -> None:
    declared = input_types(model)
    for name in names:
        if name not in declared:
            raise input_error(model, f"There is no input {name!r}.{suggestion(name, declared)}")


def fits(shape: Sequence[Dimension], declared: Sequence[Dimension] | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(not isinstance(dim, int) or dim == extent for extent, dim in zip(shape, declared, strict=True))
    )


def checked_inputs(model: Model, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs as C-ordered arrays, in the model's order."""
    check_input_names(model, inputs)
    arrays = {}
    for name, kind in input_types(model).items():
        if name not in inputs:
            raise input_error(model, f"The input {name!r} is missing.")
        array = np.asarray(inputs[name], order="C")
        if array.dtype != kind.dtype or not fits(array.shape, kind.shape):
            raise input_error(model, f"The input {name!r} is {TensorType.of(array)}.")
        arrays[name] = array
    return arrays


def concrete_shapes(model: Model, given: Mapping[str, Shape], batch: int | None = None) -> dict[str, Shape]:
    """A shape for every input. A dynamic first axis is the batch, 1 by default; the others must be given."""
    check_input_names(model, given)
    declared = input_types(model)
    named: dict[Dimension, int] = {}
    for name, shape in given.items():
        if not fits(shape, declared[name].shape):
            raise input_error(model, f"The input {name!r} cannot be {shape_text(shape)}.")
        if batch is not None and shape[:1] != (batch,):
            raise NetconvError(f"--batch {batch} contradicts the shape {shape_text(shape)} of {name!r}.")
        named.update(zip(declared[name].shape or (), shape, strict=False))
    named.pop(None, None)
    shapes = {}
    for name, kind in declared.items():
        if name in given:
            shapes[name] = given[name]
            continue
        dims = [named.get(dim, dim) for dim in kind.shape or ()]
        if dims and (batch is not None or not isinstance(dims[0], int)):
            dims[0] = batch or 1
        shapes[name] = tuple(dim for dim in dims if isinstance(dim, int))
        if kind.shape is None or len(shapes[name]) != len(dims):
            example = ",".join(str(dim) if isinstance(dim, int) else "N" for dim in dims or [None])
            raise input_error(model, f"The size of {name!r} is dynamic: give --input-shape {name}={example}.")
        if not fits(shapes[name], kind.shape):
            raise input_error(model, f"The input {name!r} cannot be {shape_text(shapes[name])}.")
    return shapes
