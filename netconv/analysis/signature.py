"""Checks arrays and shapes against the inputs that a model declares."""

import math
import shlex
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from netconv.base.errors import NetconvError, UnsupportedError, abridged, suggestion
from netconv.base.given_inputs import by_name
from netconv.base.limits import MOST_ELEMENTS
from netconv.ir.graph import Model
from netconv.ir.node import Tensor
from netconv.ir.types import Dimension, Shape, TensorType, shape_text, static_shape

_USUAL_IMAGE_SIZE = 224
USUAL_LENGTH = 64
_MOST_LISTED = 8


def input_types(model: Model) -> dict[str, TensorType]:
    """Returns the types of the inputs that are the user's to give."""
    return {
        tensor.name: TensorType.of(tensor) for tensor in model.graph.inputs if tensor.name not in model.training_states
    }


def input_error(model: Model, problem: str) -> NetconvError:
    expected = abridged((f"{name!r} {kind}" for name, kind in input_types(model).items()), _MOST_LISTED)
    return NetconvError(f"{problem} The model expects {expected or 'no input'}.")


def check_input_names(model: Model, names: Iterable[str]) -> None:
    declared = {tensor.name for tensor in model.graph.inputs}
    for name in names:
        if name not in declared:
            raise input_error(model, f"There is no input {name!r}.{suggestion(str(name), declared)}")


def fits(shape: Sequence[Dimension], declared: Sequence[Dimension] | None) -> bool:
    return declared is None or (
        len(shape) == len(declared)
        and all(not isinstance(dim, int) or dim == extent for extent, dim in zip(shape, declared, strict=True))
    )


def named_arrays(model: Model, inputs: Any, optional: Collection[str] = ()) -> dict[str, Any]:
    """Returns the inputs by name. A model with one input takes that alone, and a tuple gives all in order."""
    if isinstance(inputs, Mapping):  # the usual case, which needs no look at the model
        return by_name(inputs, (), NetconvError)
    needed = {name: kind for name, kind in input_types(model).items() if name not in optional}
    takes_sequences = any(kind.container for kind in needed.values())
    return by_name(inputs, list(needed), partial(input_error, model), takes_sequences=takes_sequences)


def checked_inputs(model: Model, inputs: Any, optional: Collection[str] = ()) -> dict[str, Any]:
    """Returns the inputs as C-ordered arrays. A sequence is a list of them, and an empty optional is None."""
    check_input_names(model, inputs := named_arrays(model, inputs, optional))
    arrays = {}
    for tensor in model.graph.inputs:
        if (name := tensor.name) in inputs:
            arrays[name] = _checked(model, name, inputs[name], tensor if tensor.dtype else TensorType.of(tensor))
        elif tensor.dtype is None and TensorType.of(tensor).to_proto().HasField("optional_type"):
            arrays[name] = None
        elif name not in optional and name not in model.training_states:
            raise input_error(model, f"The input {name!r} is missing.")
    return arrays


def _checked(model: Model, name: str, given: Any, kind: Tensor | TensorType) -> Any:
    if isinstance(kind, TensorType) and kind.container:
        proto = kind.to_proto()
        if proto.HasField("optional_type"):
            element = TensorType.from_proto(proto.optional_type.elem_type)
            return None if given is None else _checked(model, name, given, element)
        if not isinstance(given, list | tuple):
            raise input_error(model, f"The input {name!r} must be a list of arrays.")
        element = replace(TensorType.from_proto(proto.sequence_type.elem_type), shape=None)
        return [_checked(model, name, item, element) for item in given]
    try:
        array = np.asarray(given, order="C")
    except (TypeError, ValueError) as error:
        raise input_error(model, f"The input {name!r} is a {type(given).__name__} that makes no array.") from error
    if array.dtype != kind.dtype or not fits(array.shape, kind.shape):
        is_numeric = array.dtype.kind not in "OSU" or isinstance(given, np.ndarray)
        found = TensorType.of(array) if is_numeric else f"a {type(given).__name__}, and no array"
        byte_order = "" if array.dtype.isnative else " with swapped bytes"
        raise input_error(model, f"The input {name!r} is {found}{byte_order}.")
    return array


def has_batch(model: Model, name: str) -> bool:
    """Whether an input has a batch: the first of several axes does, and those that start alike. Tables do not."""
    types = input_types(model)
    shapes = [kind.shape for kind in types.values() if kind.shape]
    own, leader = types[name].shape, next((shape for shape in shapes if len(shape) > 1), shapes[0] if shapes else ())
    return own is None or (bool(own) and (own[0] == leader[0] or (len(own) > 1 and not isinstance(own[0], int))))


def dimensions(model: Model) -> dict[str, list[tuple[str, int]]]:
    """Returns the inputs and axes of each dynamic size, by its name in the model, and also as INPUT[AXIS]."""
    places = defaultdict(list)
    for name, kind in input_types(model).items():
        for axis, dim in enumerate(kind.shape or ()):
            for label in () if isinstance(dim, int) else filter(None, (dim, f"{name}[{axis}]")):
                places[label].append((name, axis))
    return dict(places)


def check_size_names(model: Model, names: Iterable[str]) -> None:
    known = {*input_types(model), *dimensions(model)}
    for name in names:
        if name not in known:
            raise input_error(model, f"There is no input {name!r}, nor such a dimension.{suggestion(name, known)}")


def check_given_shapes(model: Model, given: Mapping[str, Shape], batch: int | None) -> None:
    """Checks sizes by input or dimension. A fixed first axis is left out, since asking for another re-batches."""
    check_size_names(model, given)
    declared = input_types(model)
    if batch and not any(has_batch(model, name) for name in declared):
        raise input_error(model, "--batch fits no input.")
    if max([batch or 0, *map(math.prod, given.values())]) > MOST_ELEMENTS:
        raise NetconvError(f"An input may have at most {MOST_ELEMENTS:,} elements.")
    for name, shape in given.items():
        if name not in declared:
            if len(shape) != 1:
                raise NetconvError(f"The dimension {name!r} takes one size, not {shape_text(shape)}.")
            continue
        own = declared[name].shape
        if not fits(shape, own and (None, *own[1:])):
            raise input_error(model, f"The input {name!r} cannot be {shape_text(shape)}.")
        if batch and has_batch(model, name) and shape[:1] != (batch,):
            raise NetconvError(f"--batch {batch} contradicts the shape {shape_text(shape)} of {name!r}.")


def given_shapes(model: Model, given: Mapping[str, Shape], batch: int | None) -> dict[str, list[Dimension]]:
    """Returns the shapes that the user has said anything about. What is left open is as the model declares it."""
    check_given_shapes(model, given, batch)
    declared, places = input_types(model), dimensions(model)
    shapes: dict[str, list[Dimension]] = {
        name: [batch, *kind.shape[1:]]
        for name, kind in declared.items()
        if batch and kind.shape and has_batch(model, name)
    }
    shapes |= {name: list(shape) for name, shape in given.items() if name in declared}
    for label in (label for label in given if label not in declared):
        for name, axis in places[label]:
            dims = shapes.setdefault(name, list(declared[name].shape or ()))
            if isinstance(dims[axis], int) and (dims[axis],) != tuple(given[label]):
                raise NetconvError(f"{label}={given[label][0]} contradicts the size {dims[axis]} given for {name!r}.")
            dims[axis] = given[label][0]
    return shapes


def open_shapes(model: Model, given: Mapping[str, Shape], batch: int | None) -> dict[str, list[int | str]]:
    """Returns all shapes. Sizes of one name follow each other, a batch is 1 by default, and the rest keep names."""
    declared, shapes = input_types(model), given_shapes(model, given, batch)
    named: dict[Dimension, Dimension] = {
        dim: extent
        for name, shape in shapes.items()
        for dim, extent in zip(declared[name].shape or (), shape, strict=False)
        if isinstance(dim, str) and isinstance(extent, int)
    }
    firsts = (shape[0] for name, shape in shapes.items() if shape and has_batch(model, name))
    batch = batch or next((first for first in firsts if isinstance(first, int)), None)
    for name, kind in declared.items():
        if kind.container:
            raise UnsupportedError(f"The input {name!r} has the type {kind}, which only Session.run can be given.")
        if kind.shape is None and name not in given:
            raise unknown_size(model, name, ())
        dims = shapes[name] = [named.get(dim, dim) for dim in shapes.get(name, kind.shape or ())]
        if dims and name not in given and has_batch(model, name) and (kind.shape or (None,))[0] not in named:
            dims[0] = batch or (dims[0] if isinstance(dims[0], int) else 1)
    return {n: [f"{n}[{axis}]" if dim is None else dim for axis, dim in enumerate(shapes[n])] for n in declared}


def concrete_shapes(model: Model, given: Mapping[str, Shape], batch: int | None = None) -> dict[str, Shape]:
    """Returns a shape for every input. Dynamic sizes other than the batch must be given."""
    shapes = {}
    for name, dims in open_shapes(model, given, batch).items():
        if (shape := static_shape(tuple(dims))) is None:
            raise unknown_size(model, name, dims)
        shapes[name] = shape
    check_given_shapes(model, shapes, None)
    return shapes


def usual_size(rank: int) -> int:
    return _USUAL_IMAGE_SIZE if rank > 3 else USUAL_LENGTH


def shape_flag(name: str, shape: Sequence[int]) -> str:
    return "--input-shape " + shlex.quote(f"{name}={','.join(map(str, shape))}")


def unknown_size(model: Model, name: str, dims: Sequence[Dimension]) -> NetconvError:
    example = [dim if isinstance(dim, int) else usual_size(len(dims)) for dim in dims] or [1, USUAL_LENGTH]
    return input_error(model, f"The size of {name!r} is dynamic: give it, as in {shape_flag(name, example)}.")
