"""A quantized tensor on the device, and the arithmetic between its integers and the floats that they stand for."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from ml_dtypes import iinfo

from netconv.ir.types import FLOAT32, INT8, INT16, INT32, Array, DType
from netconv.kernels.core.formula import Expression, Rounded, as_float, literal, number, term
from netconv.kernels.core.target import ceil_div
from netconv.kernels.core.view import View

_ROUNDER = literal(1.5 * 2**23)  # adding it rounds a small float to a whole one, and a tie to the even one
_ZERO = literal(0)


@dataclass(frozen=True)
class Scaling:
    """How quantized values stand for floats: float = (value - zero) * scale.

    The scale and the zero point broadcast against the values, unless each is for a `block` of them along `axis`.
    """

    scale: View
    zero: View
    dtype: DType  # the model's type, which may differ from the type that the values are stored in
    offset: int = 0  # what storing adds to each value; `zero` includes it
    axis: int = 0
    block: int = 0

    @property
    def bits(self) -> int:
        return int(iinfo(self.dtype).bits)  # type: ignore[no-untyped-call]

    @property
    def is_uniform(self) -> bool:
        return self.scale.size == self.zero.size == 1

    def real(self, quantized: Expression) -> Expression:
        return dequantized(quantized, parameter(self.scale), parameter(self.zero))

    @property
    def limits(self) -> tuple[int, int]:
        """The lowest and the highest value that is stored."""
        limits = np.iinfo(self.dtype)
        return limits.min + self.offset, limits.max + self.offset

    def rounded(self, ratio: Expression, zero: Expression | None = None, most: Expression | None = None) -> Expression:
        """Quantizes a value that is already divided by the scale, and may be limited to `most`."""
        zero = zero or parameter(self.zero)
        lowest, highest = (term("{0} - {1}", literal(limit), zero) for limit in self.limits)
        whole = rounded_within(ratio, lowest, most or highest)
        if zero is _ZERO:
            return whole
        return term("({0} + {1}) - {2}", *whole.arguments, term("{0} - {1}", _ROUNDER, zero))


def rounded_within(value: Expression, least: Expression, most: Expression) -> Rounded:
    """Returns the nearest whole float within the limits, which is the least for NaN."""
    limited = term("{0} < {1} ? {0} : {1}", term("{0} > {1} ? {0} : {1}", value, least), most)
    return Rounded("({0} + {1}) - {1}", (limited, _ROUNDER))


@dataclass(frozen=True)
class QuantizedValues:
    values: View
    scaling: Scaling

    def transposed(self) -> Self:
        """Transposes a quantized matrix, with its scales and zero points."""
        old = self.scaling
        values, scale, zero = (v.unsqueeze(0, 2 - v.rank).permute((1, 0)) for v in (self.values, old.scale, old.zero))
        return replace(self, values=values, scaling=replace(old, scale=scale, zero=zero, axis=1 - old.axis))

    @property
    def is_constant(self) -> bool:
        return all(view.is_constant for view in (self.values, self.scaling.scale, self.scaling.zero))

    def varies_only_along(self, axis: int) -> bool:
        views = (view.broadcast(self.values.shape) for view in (self.scaling.scale, self.scaling.zero))
        return not self.scaling.block and all(view.at(axis, 0).distinct().size == 1 for view in views)

    def narrow_obstacle(self) -> str | None:
        """Returns why a matrix [K, N] cannot stay at its own width beside floats, or None if it can."""
        scaling = self.scaling
        if not self.is_constant:
            return "its weights, or their scales, are computed and not constant"
        if not self.values.size:
            return "its weights are empty"
        if scaling.bits not in (4, 8):
            return "only weights of 4 or 8 bits stay quantized beside floats"
        if not (scaling.axis == 0 if scaling.block else self.varies_only_along(1)):
            return "its weights' scales are neither for output channels nor for blocks of inputs"
        return None

    def in_parts(self) -> tuple[View, View, int]:
        """Returns such a matrix's scales and zero points as [part of K, N], and the length of a part."""
        k, columns = self.values.shape
        part = self.scaling.block or k
        shape = ceil_div(k, part), columns
        scales = self.scaling.scale
        if scales.dtype != FLOAT32:
            scales = scales.derive("float32", scales.shape, lambda values: values)
        return scales.broadcast(shape), self.scaling.zero.broadcast(shape), part

    def centred(self) -> View:
        """Returns the constant values minus their zero points, as bytes if they fit."""
        zeros = self.scaling.zero.values().astype(INT16)
        if self.values.dtype == INT8 and not zeros.any():
            return self.values

        def centre(values: Array) -> Array:
            return values.astype(INT16) - zeros

        centred = centre(self.values.values())
        dtype = INT8 if centred.min() >= -128 and centred.max() <= 127 else INT16
        return self.values.derive(("centred", zeros.shape, zeros.tobytes()), self.values.shape, centre, dtype)


def dequantized(quantized: Expression, scale: Expression, zero: Expression) -> Expression:
    if quantized.dtype == INT32:  # a float cannot hold every int32, so subtract first
        return term("(real)({0} - (int){1}) * {2}", quantized, zero, scale)
    return term("({0} - {1}) * {2}", as_float(quantized), zero, scale)


def parameter(view: View) -> Expression:
    """Returns a scale, zero point or bias as a float expression."""
    if not view.is_constant:
        return as_float(view)
    if view.size == 1:
        value = float(view.values().item())
        return number(value) if value else _ZERO  # the zero point after a ReLU, which saves work
    return view if view.dtype == FLOAT32 else view.derive("float32", view.shape, lambda values: values)
