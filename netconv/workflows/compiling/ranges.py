"""Reads the sizes and ranges that the user has given, for each axis of the inputs."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from netconv.analysis.signature import check_size_names, dimensions, has_batch, input_error, input_types
from netconv.base.errors import NetconvError
from netconv.base.limits import MOST_ELEMENTS
from netconv.ir.graph import Model
from netconv.runtime.compiler.rebatching import rebatched

Place = tuple[str, int]  # an input, and an axis of it
Ranges = dict[Place, range]


def size_range(given: Any, name: str) -> range:
    """Takes a size, a range, or (low, high) or (low, high, step), where `high` is included."""
    if isinstance(given, range) and len(given):
        given = given[0], given[-1], given.step
    numbers = list(given) if isinstance(given, list | tuple) else [given, given]
    if len(numbers) in (2, 3) and all(isinstance(number, Integral) for number in numbers):
        low, high, step = map(int, (*numbers, 1)[:3])
        if 0 <= low <= high <= MOST_ELEMENTS and 1 <= step <= MOST_ELEMENTS:
            return range(low, high + 1, step)
    raise NetconvError(f"{name} takes a size, or a range from the least to the largest such as 1:512, not {given!r}.")


def batch_places(model: Model, input_shape: Mapping[str, Any]) -> list[Place]:
    """The axes that --batch is for. One whose dimension has a range of its own is no batch."""
    named = {place for label, places in dimensions(model).items() if label in input_shape for place in places}
    firsts = [(name, 0) for name, kind in input_types(model).items() if kind.shape and has_batch(model, name)]
    return [place for place in firsts if place not in named] or firsts


def given_ranges(model: Model, input_shape: Mapping[str, Any], batch: Any) -> Ranges:
    """Returns the range of each axis that the user has said anything about."""
    check_size_names(model, input_shape)
    types, places = input_types(model), dimensions(model)
    ranges: Ranges = {}

    def note(place: Place, sizes: range) -> None:
        if ranges.setdefault(place, sizes) != sizes:
            raise NetconvError(f"--input-shape and --batch give the axis {place[1]} of {place[0]!r} two ranges.")

    if batch is not None:
        if not (batched := batch_places(model, input_shape)):
            raise input_error(model, "--batch fits no input.")
        for place in batched:
            note(place, size_range(batch, "--batch"))
    for name, given in input_shape.items():
        label, axes = f"--input-shape {name}", list(given) if isinstance(given, list | tuple) else [given]
        if name not in types:
            for place in places[name]:
                note(place, size_range(axes[0] if len(axes) == 1 else given, label))
        elif (declared := types[name].shape) is not None and len(declared) != len(axes):
            raise input_error(model, f"--input-shape gives {name!r} {len(axes)} axes.")
        else:
            for axis, sizes in enumerate(axes):
                note((name, axis), size_range(sizes, label))
    return ranges


def with_batch(model: Model, ranges: Ranges) -> Model:
    """Returns the model, or a re-batched copy if the ranges change a fixed first axis. No other fixed size may."""
    shapes = {name: kind.shape or () for name, kind in input_types(model).items()}
    fixed = {
        (name, axis): range(dim, dim + 1)
        for name, shape in shapes.items()
        for axis, dim in enumerate(shape)
        if isinstance(dim, int)
    }
    changed = [place for place, sizes in fixed.items() if ranges.get(place, sizes) != sizes]
    for name, axis in changed:
        if axis or len(ranges[name, axis]) > 1:
            problem = f"The axis {axis} of {name!r} is fixed at {shapes[name][axis]}."
            raise input_error(model, f"{problem} Export the model with that axis dynamic.")
    if not changed:
        return model

    def size(name: str, axis: int) -> int:
        if len(sizes := (fixed | ranges).get((name, axis), range(0))) != 1:
            raise input_error(model, f"To change the fixed batch, give one size for the axis {axis} of {name!r}.")
        return sizes[0]

    return rebatched(model, {name: tuple(size(name, axis) for axis in range(len(shapes[name]))) for name in shapes})
