"""Checks arrays and shapes against the inputs that a model declares."""

import logging
import math
import shlex
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from netconv.model.errors import NetconvError, UnsupportedError, suggestion
from netconv.model.graph import Model
from netconv.model.limits import MOST_ELEMENTS
from netconv.model.types import Array, Dimension, Shape, TensorType, shape_text

log = logging.getLogger(__name__)

_USUAL_IMAGE_SIZE = 224
_USUAL_LENGTH = 64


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


def has_batch(model: Model, name: str) -> bool:
    """The first input of several axes has one. So have those that start alike; the rest are tables or sizes."""
    types = input_types(model)
    shapes = [kind.shape for kind in types.values() if kind.shape]
    own, leader = types[name].shape, next((shape for shape in shapes if len(shape) > 1), shapes[0] if shapes else ())
    return own is None or (bool(own) and (own[0] == leader[0] or (len(own) > 1 and not isinstance(own[0], int))))


def check_given_shapes(model: Model, given: Mapping[str, Shape], batch: int | None) -> None:
    """A fixed first axis is not checked: asking for another re-batches the model."""
    check_input_names(model, given)
    if batch and not any(has_batch(model, name) for name in input_types(model)):
        raise input_error(model, "--batch fits no input.")
    if max([batch or 0, *map(math.prod, given.values())]) > MOST_ELEMENTS:
        raise NetconvError(f"An input may have at most {MOST_ELEMENTS:,} elements.")
    for name, shape in given.items():
        own = input_types(model)[name].shape
        if not fits(shape, own and (None, *own[1:])):
            raise input_error(model, f"The input {name!r} cannot be {shape_text(shape)}.")
        if batch and has_batch(model, name) and shape[:1] != (batch,):
            raise NetconvError(f"--batch {batch} contradicts the shape {shape_text(shape)} of {name!r}.")


def concrete_shapes(
    model: Model, given: Mapping[str, Shape], batch: int | None = None, *, guess: bool = False
) -> dict[str, Shape]:
    """A shape for every input. A dynamic batch is 1 by default. Other sizes must be given, or may be guessed."""
    check_given_shapes(model, given, batch)
    declared = input_types(model)
    named: dict[Dimension, int] = {
        dim: extent
        for name, shape in given.items()
        for dim, extent in zip(declared[name].shape or (), shape, strict=False)
        if isinstance(dim, str)
    }
    batch = batch or next((shape[0] for name, shape in given.items() if shape and has_batch(model, name)), None)
    shapes = {}
    for name, kind in declared.items():
        if kind.container:
            raise UnsupportedError(f"The input {name!r} is a {kind}, which netconv cannot feed.")
        dims: list[Dimension] = list(given.get(name) or (named.get(dim, dim) for dim in kind.shape or ()))
        if dims and name not in given and has_batch(model, name) and (kind.shape or (None,))[0] not in named:
            dims[0] = batch or (dims[0] if isinstance(dims[0], int) else 1)
        usual = _USUAL_IMAGE_SIZE if len(dims) > 3 else _USUAL_LENGTH
        shapes[name] = tuple(dim if isinstance(dim, int) else usual for dim in dims)
        is_unknown = kind.shape is None and name not in given
        if is_unknown or list(shapes[name]) != dims:
            flag = "--input-shape " + shlex.quote(f"{name}={','.join(map(str, shapes[name] or (1, usual)))}")
            if is_unknown or not guess:
                raise input_error(model, f"The size of {name!r} is dynamic: give it, as in {flag}.")
            log.warning(f"The size of {name!r} is dynamic. Assuming {flag}.")
    check_given_shapes(model, shapes, None)
    return shapes
