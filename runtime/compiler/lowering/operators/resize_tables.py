"""The tables that tell Resize, for each output position along an axis, which source positions it reads, and how much.

For fixed sizes they are constants. For sizes that vary, a small launch computes them, with the same positions.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from netconv.ir.sizes.size import maximum, varies
from netconv.ir.types import BOOL, FLOAT32, INT32, Array, DType
from netconv.kernels.core.formula import Expression, argument, literal, number, term
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.builder import Builder
from netconv.runtime.compiler.lowering.exact_floats import ExactFloat
from netconv.runtime.compiler.lowering.operators.indexing import along, offset_along, positions

COORDINATE_MODES = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)
_HALF = np.float32(0.5)


@dataclass(frozen=True, eq=False)
class Axis:
    index: int
    source: int
    target: int
    given_scale: np.float32 | None  # otherwise the scale follows from the sizes
    crop: tuple[np.float32, np.float32]

    @property
    def is_idle(self) -> bool:
        return self.given_scale in (None, 1) and [*map(float, self.crop)] == [0, 1] and self.source == self.target


class Tap(NamedTuple):
    offset: Expression
    weight: Expression


def tables_of(builder: Builder, attrs: Mapping[str, Any], x: View, axis: Axis) -> "Tables":
    kind = _DeviceTables if varies(axis.source) or varies(axis.target) else _ConstantTables
    return kind(builder, attrs, x, axis)


@dataclass
class Tables(ABC):
    """Each table is lined up with its axis of x. Offsets count elements of x's storage."""

    builder: Builder
    attrs: Mapping[str, Any]
    x: View
    axis: Axis

    @abstractmethod
    def nearest_offsets(self) -> Expression: ...

    @abstractmethod
    def taps(self) -> list[Tap]: ...

    @abstractmethod
    def is_outside(self) -> Expression: ...

    @abstractmethod
    def _float(self, size: int) -> Any: ...

    @abstractmethod
    def _if_single(self, single: Any, otherwise: Any) -> Any:
        """Chooses by whether the output has only one position."""

    @abstractmethod
    def _symmetric(self, centers: Any, scale: Any, shift: Any) -> Any:
        """shift + centers / scale - 0.5, which is rounded to float32 only once."""

    def _scale(self) -> Any:
        axis = self.axis
        return self._float(axis.target) / self._float(axis.source) if axis.given_scale is None else axis.given_scale

    def _coordinates(self, x: Any) -> Any:
        """Where the output positions x lie in the source. They are arrays or `ExactFloat`s.

        This is float32 arithmetic, as in other engines, since with `nearest` the last bit can pick another pixel.
        """
        axis, scale = self.axis, self._scale()
        last, steps = self._float(axis.source - 1), self._float(maximum(axis.target - 1, 1))
        match self.attrs["coordinate_transformation_mode"]:
            case "align_corners":
                return x * last / steps
            case "asymmetric":
                return x / scale
            case "half_pixel":
                return (x + _HALF) / scale - _HALF
            case "half_pixel_symmetric":
                source, target = self._float(axis.source), self._float(axis.target)
                shift = _HALF * source * (np.float32(1) - target / (scale * source))
                return self._symmetric(x + _HALF, scale, shift)
            case "pytorch_half_pixel":
                return self._if_single(x, (x + _HALF) / scale - _HALF)
            case "tf_crop_and_resize":
                start, end = axis.crop
                middle = x + _HALF * (start + end) * last
                return self._if_single(middle, start * last + x * (end - start) * last / steps)
            case _:
                return (x + _HALF) / scale

    def _reach(self) -> tuple[int, float]:
        """The number of taps on either side, and the factor by which antialiasing squeezes distances."""
        squeeze = min(float(self._scale()), 1) if self.attrs["antialias"] else 1
        return math.ceil((2 if self.attrs["mode"] == "cubic" else 1) / squeeze), squeeze

    def _lined_up(self, table: View) -> View:
        return along(table, self.axis.index, self.x.rank)


class _ConstantTables(Tables):
    def nearest_offsets(self) -> Expression:
        coordinates = self._all_coordinates()
        # A tie that float32 misses by a last bit is still a tie.
        is_tie = np.abs(coordinates - np.floor(coordinates) - 0.5) < 1e-6
        rounded = {"floor": np.floor(coordinates), "ceil": np.ceil(coordinates)}
        rounded["round_prefer_floor"] = np.where(is_tie, rounded["floor"], np.rint(coordinates))
        rounded["round_prefer_ceil"] = np.where(is_tie, rounded["ceil"], np.rint(coordinates))
        return self._offsets(rounded[self.attrs["nearest_mode"]])

    def taps(self) -> list[Tap]:
        coordinates = self._all_coordinates()
        reach, squeeze = self._reach()
        sources = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
        d, a = np.abs(sources - coordinates) * squeeze, self.attrs["cubic_coeff_a"]
        if self.attrs["mode"] == "cubic":
            near, far = ((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a
            weights = np.select([d <= 1, d < 2], [near, far])
        else:
            weights = np.maximum(1 - d, 0)
        if self.attrs["exclude_outside"]:
            weights *= (sources >= 0) & (sources < self.axis.source)
        totals = weights.sum(axis=0)
        weights /= np.where(totals == 0, 1, totals)
        return [Tap(self._offsets(s), self._table(w, FLOAT32)) for s, w in zip(sources, weights, strict=True)]

    def is_outside(self) -> Expression:
        coordinates = self._all_coordinates()
        return self._table((coordinates < 0) | (coordinates > self.axis.source - 1), BOOL)

    def _float(self, size: int) -> Any:
        return np.float32(size)

    def _if_single(self, single: Any, otherwise: Any) -> Any:
        return otherwise if self.axis.target > 1 else single

    def _symmetric(self, centers: Any, scale: Any, shift: Any) -> Any:
        return (shift + centers.astype(np.float64) / scale - 0.5).astype(FLOAT32)

    def _all_coordinates(self) -> Array:
        return np.asarray(self._coordinates(np.arange(self.axis.target, dtype=FLOAT32)))

    def _offsets(self, sources: Array) -> Expression:
        inside, stride = np.clip(sources, 0, self.axis.source - 1).astype(INT32), self.x.strides[self.axis.index]
        if varies(stride):
            return offset_along(self.x, self.axis.index, self._table(inside, INT32))
        return self._table(inside * stride, INT32)

    def _table(self, values: Array, dtype: DType) -> View:
        return self._lined_up(View.constant(values.astype(dtype)))


class _DeviceTables(Tables):
    def nearest_offsets(self) -> Expression:
        coordinate = self._coordinate(rank=1)
        mode = self.attrs["nearest_mode"]
        rounded = term("ceil({0})" if mode.endswith("ceil") else "floor({0})", coordinate)
        if mode.startswith("round"):
            rounded = term("fabs({0} - floor({0}) - 0.5f) < 1e-6f ? {1} : rint({0})", coordinate, rounded)
        return self._lined_up(self.builder.scratch(self._offset(rounded), (self.axis.target,)))

    def taps(self) -> list[Tap]:
        """One launch fills a row for each position: first the taps' offsets, and then the bits of their weights."""
        coordinate = self._coordinate(rank=2)
        reach, squeeze = self._reach()
        count = 2 * reach
        column = positions(2 * count, 1, 2)

        def source(tap: Expression) -> Expression:
            return term("floor({0}) + ({1} - {2})", coordinate, tap, literal(reach - 1, INT32))

        weights = [self._weight(source(literal(tap, INT32)), coordinate, squeeze) for tap in range(count)]
        total = functools.reduce(lambda a, b: term("{0} + {1}", a, b), weights)
        own = source(term("{0} % {1}", column, literal(count, INT32), dtype=INT32))
        weight = ExactFloat(self._weight(own, coordinate, squeeze)) / ExactFloat(term("{0} == 0 ? 1.0f : {0}", total))
        choices = column, literal(count, INT32), self._offset(own), weight.value
        entry = term("{0} < {1} ? {2} : as_int({3})", *choices, dtype=INT32)
        table = self.builder.scratch(entry, (self.axis.target, 2 * count))
        columns = [self._lined_up(table.at(1, position)) for position in range(2 * count)]
        return [Tap(columns[tap], term("as_float({0})", columns[count + tap])) for tap in range(count)]

    def is_outside(self) -> Expression:
        outside = term("{0} < 0 || {0} > {1}", self._coordinate(rank=1), argument(self.axis.source - 1), dtype=BOOL)
        return self._lined_up(self.builder.scratch(outside, (self.axis.target,)))

    def _float(self, size: int) -> Any:
        return ExactFloat(term("{0}", argument(size)))

    def _if_single(self, single: Any, otherwise: Any) -> Any:
        return ExactFloat(term("{0} > 1 ? {1} : {2}", argument(self.axis.target), otherwise.value, single.value))

    def _symmetric(self, centers: Any, scale: Any, shift: Any) -> Any:
        """A device may lack float64, so each step's rounding error is carried along."""
        quotient, first_error = centers.quotient_and_error(ExactFloat.of(scale))
        shifted, second_error = quotient.sum_and_error(shift)
        total, third_error = shifted.sum_and_error(-_HALF)
        return total + (first_error + second_error + third_error)

    def _coordinate(self, rank: int) -> Expression:
        coordinate: ExactFloat = self._coordinates(ExactFloat(term("{0}", positions(self.axis.target, 0, rank))))
        return coordinate.value

    def _offset(self, source: Expression) -> Expression:
        inside = term("clamp(convert_int_sat({0}), 0, {1})", source, argument(self.axis.source - 1), dtype=INT32)
        return offset_along(self.x, self.axis.index, inside)

    def _weight(self, source: Expression, coordinate: Expression, squeeze: float) -> Expression:
        """The filter's value for a source position, before the taps are scaled to add up to 1."""
        distance = term("fabs({0} - {1}) * {2}", source, coordinate, number(squeeze))
        if self.attrs["mode"] == "cubic":
            # The same polynomials as for constants, in factors, so that float32 loses no digits near their zeros.
            near, far = "({0} - 1) * ((({1} + 2) * {0} - 1) * {0} - 1)", "{1} * ({0} - 1) * ({0} - 2) * ({0} - 2)"
            weight = term(f"{{0}} <= 1 ? {near} : {{0}} < 2 ? {far} : 0", distance, number(self.attrs["cubic_coeff_a"]))
        else:
            weight = term("fmax(1 - {0}, 0.0f)", distance)
        if self.attrs["exclude_outside"]:
            return term("{0} >= 0 && {0} < {1} ? {2} : 0", source, argument(self.axis.source), weight)
        return weight
