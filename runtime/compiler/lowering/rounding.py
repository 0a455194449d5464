"""Quantizes a value that a kernel has just computed, in as few operations as possible.

A layer with a small K spends most of its time in its epilogue. So the quantizer's scale, zero point and limits absorb
the constant factors and the bounds that come before them.
"""

from dataclasses import dataclass

import numpy as np

from netconv.ir.types import FLOAT32, Array
from netconv.kernels.core.formula import Expression, Literal, Opcode, Term, literal, multiply_add, times
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.quantized import Scaling, parameter, rounded_within

_ABSORBED = (Opcode.MULTIPLY, Opcode.AT_LEAST, Opcode.AT_MOST)


@dataclass(frozen=True)
class _Ratio:
    """min(value * factor, most), which the quantizer then raises to at least `least`."""

    value: Expression
    factor: Array
    least: Array
    most: Array

    def absorbing(self) -> "_Ratio | None":
        """Returns the same ratio of the value's argument, if the value's last operation can be absorbed."""
        if not isinstance(self.value, Term) or len(self.value.arguments) > 2:
            return None
        opcode, arguments = self.value.opcode, self.value.arguments
        if opcode is Opcode.RELU:
            opcode, arguments = Opcode.AT_LEAST, (*arguments, literal(0))
        if opcode is Opcode.MULTIPLY and _constant(arguments[1]) is None:
            arguments = arguments[::-1]
        if opcode not in _ABSORBED or (given := _constant(arguments[1])) is None:
            return None
        scaled = self.factor * given
        if opcode is Opcode.MULTIPLY:
            return _Ratio(arguments[0], scaled, self.least, self.most) if _is_moderate(scaled) else None
        if not (self.factor > 0).all() or np.isnan(given).any():
            return None
        if opcode is Opcode.AT_MOST:
            return _Ratio(arguments[0], self.factor, self.least, np.clip(scaled, self.least, self.most))
        # A higher bound stays where it is, so that a NaN still gives the lowest value.
        return _Ratio(arguments[0], self.factor, self.least, self.most) if (scaled <= self.least).all() else None


def quantized_by_reciprocal(x: Expression, scaling: Scaling) -> Expression | None:
    """Quantizes x without a division, or returns None if the scaling does not allow that."""
    if scaling.block or not (scaling.scale.is_constant and scaling.zero.is_constant):
        return None
    scale, zero = (view.values().astype(np.float64) for view in (scaling.scale, scaling.zero))
    if not _is_moderate(scale):
        return None
    lowest, highest = scaling.limits
    ratio = _Ratio(x, 1 / scale, lowest - zero, highest - zero)
    while shorter := ratio.absorbing():
        ratio = shorter
    value, factor = ratio.value, _parameter(ratio.factor)
    # Adding an odd zero point first turns a tie the other way. Only an exact reciprocal keeps ties in any case.
    if ((zero % 2 == 1) & (np.abs(np.frexp(scale)[0]) == 0.5)).any():
        return scaling.rounded(times(value, factor), most=_parameter(ratio.most))
    shifted = multiply_add(value, factor, _parameter(zero)) if zero.any() else times(value, factor)
    most = ratio.most + zero
    return rounded_within(shifted, literal(lowest), literal(highest) if (most == highest).all() else _parameter(most))


def _constant(part: Expression) -> Array | None:
    """Returns the values of a constant number or vector, in a shape that broadcasts as it does."""
    if isinstance(part, Literal):
        return np.array(part.value)
    if isinstance(part, View) and part.is_constant and (view := part.distinct()).size == max(view.shape, default=1):
        return view.values().astype(np.float64)
    return None


def _is_moderate(values: Array) -> bool:
    return bool(((np.abs(values) > 1e-30) & (np.abs(values) < 1e30)).all())


def _parameter(values: Array) -> Expression:
    return parameter(View.constant(np.asarray(values, FLOAT32)))
