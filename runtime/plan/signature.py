"""The inputs and outputs of a compiled plan, and the ranges of sizes that it was compiled for."""

import math
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from netconv.base.arrays import DType, Shape
from netconv.base.errors import NetconvError

MOST_AXES = 16  # of a tensor that passes between steps, which the C runner holds in a record of fixed size


class Dimension(NamedTuple):
    """A size that the caller chooses. All axes that refer to it must have the same extent."""

    name: str
    low: int
    high: int
    step: int = 1
    # If there are terms, it must equal the constant plus those earlier dimensions, as a mask covers past and present.
    terms: tuple[int, ...] = ()
    constant: int = 0

    @property
    def sizes(self) -> range:
        return range(self.low, self.high + 1, self.step)

    def total(self, sizes: Mapping[int, Any] | Sequence[Any]) -> Any:
        """What a sum must equal, where the dimensions have these sizes."""
        return self.constant + sum(sizes[term] for term in self.terms)

    @property
    def span(self) -> str:
        """The range as `--input-shape` takes it."""
        if self.low == self.high:
            return str(self.low)
        return f"{self.low}:{self.high}" + (f":{self.step}" if self.step > 1 else "")


class PlannedInput(NamedTuple):
    """An axis from 0 up is a fixed extent. A negative one n is the dimension ~n, so -1 is the first."""

    name: str
    dtype: DType
    axes: tuple[int, ...]
    first_axes: tuple[int, ...] | None = None  # of the zeros that a state starts from, if it need not be given


class PlannedOutput(NamedTuple):
    name: str
    dtype: DType
    dims: tuple[int | str, ...] | None  # with a name, which may be empty, for each size that varies


@dataclass(frozen=True)
class Signature:
    dimensions: tuple[Dimension, ...]
    inputs: tuple[PlannedInput, ...]
    outputs: tuple[PlannedOutput, ...]  # with those of the states

    def type_text(self, planned: PlannedInput) -> str:
        axes = (str(axis) if axis >= 0 else self.dimensions[~axis].span for axis in planned.axes)
        return f"{planned.dtype}[{', '.join(axes)}]"

    def input_dims(self, *, has_fixed_sizes: bool = True) -> dict[str, tuple[int | str, ...]]:
        """The inputs' shapes, with a name for each dimension. With fixed sizes, one that cannot vary is its size."""
        dims = [each.low if has_fixed_sizes and each.low == each.high else each.name for each in self.dimensions]
        return {each.name: tuple(axis if axis >= 0 else dims[~axis] for axis in each.axes) for each in self.inputs}

    def most_elements(self, planned: PlannedInput) -> int:
        return math.prod(axis if axis >= 0 else self.dimensions[~axis].high for axis in planned.axes)

    def shape_of(self, axes: tuple[int, ...], sizes: Mapping[int, int]) -> Shape:
        """`sizes` has dimensions by number. Any other has its least size."""
        return tuple(axis if axis >= 0 else sizes.get(~axis, self.dimensions[~axis].low) for axis in axes)

    def sizes_in(self, shapes: Mapping[str, Shape]) -> dict[int, int]:
        """Returns the dimensions that these inputs have, by number. Raises an error for a size outside the plan's."""
        sizes: dict[int, int] = {}
        owners: dict[int, str] = {}
        for planned in self.inputs:
            if (shape := shapes.get(planned.name)) is None:
                continue
            for axis, extent in zip(planned.axes, shape, strict=True):
                if axis >= 0 or sizes.get(~axis) == extent:
                    continue
                dimension = self.dimensions[~axis]
                opening = f"The input {planned.name!r} is {list(shape)}, so {dimension.name!r} is {extent}"
                if ~axis in sizes:
                    raise NetconvError(
                        f"{opening}, but it is {sizes[~axis]} in {owners[~axis]!r}. They must be equal, unless you "
                        "compile with a range for each axis, as in --input-shape 'INPUT[1]=1:64'."
                    )
                if extent not in dimension.sizes:
                    flag = shlex.quote(f"{dimension.name}={dimension.span}")
                    raise NetconvError(
                        f"{opening}, but the plan was compiled for --input-shape {flag}. Compile it for a wider range."
                    )
                sizes[~axis], owners[~axis] = extent, planned.name
        for number, extent in sizes.items():
            dimension = self.dimensions[number]
            if dimension.terms and all(term in sizes for term in dimension.terms):
                total = dimension.total(sizes)
                if extent != total:
                    raise NetconvError(
                        f"The input {owners[number]!r} is {list(shapes[owners[number]])}, but the other inputs and the "
                        f"state make {dimension.name!r} {total}."
                    )
        return sizes
