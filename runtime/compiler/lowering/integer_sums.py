"""Decides whether a convolution or product of quantized operands can run as exact sums of integers."""

import math
from dataclasses import dataclass

import numpy as np

from netconv.ir.sizes.size import found_equal
from netconv.ir.types import FLOAT32, INT8, INT32, Array
from netconv.kernels.core.formula import (
    RESULT,
    Expression,
    Number,
    Opcode,
    Output,
    Term,
    multiply_add,
    substitute,
    term,
    times,
    walk,
)
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.quantized import QuantizedValues, parameter

_AFFINE = (Opcode.MULTIPLY, Opcode.ADD, Opcode.MULTIPLY_ADD)


def integer_obstacle(x: QuantizedValues, w: QuantizedValues, channel_axis: int, *, may_wrap: bool) -> str | None:
    """Returns why the integer kernels cannot take these operands, or None if they can.

    A sum `may_wrap` around only where the operator itself is defined on int32.
    """
    if x.scaling.bits != 8:
        return f"its input has {x.scaling.bits} bits, and the integer kernels take 8"
    if w.scaling.bits > 8:
        return f"its weights have {w.scaling.bits} bits, and the integer kernels take at most 8"
    if not x.scaling.is_uniform:
        return "its input has more than one scale or zero point"
    if not w.is_constant:
        return "its weights, or their scales, are computed and not constant"
    if not w.values.size:
        return "its weights are empty"
    if not w.varies_only_along(channel_axis):
        return "its weights have more than one scale or zero point for an output channel"
    if not may_wrap and _may_overflow(w, w.values.size // w.values.shape[channel_axis]):
        return "its sums could overflow 32 bits"
    return None


def _may_overflow(w: QuantizedValues, terms: int) -> bool:
    if terms * 255 * 255 < 2**31:  # most layers need no look at their weights
        return False
    return w.centred().dtype != INT8 or terms * 255 * 128 >= 2**31


@dataclass(frozen=True)
class IntegerOperands:
    x: View
    zero: View
    w: View  # with its zero points subtracted
    scales: tuple[View, View]  # of x, and of each output channel

    @classmethod
    def of(cls, x: QuantizedValues, w: QuantizedValues) -> "IntegerOperands":
        scales = (view.reshape(() if view.size == 1 else (view.size,)) for view in (x.scaling.scale, w.scaling.scale))
        return cls(x.values, x.scaling.zero.reshape(()), w.centred(), (next(scales), next(scales)))

    def largest_sum(self) -> int:
        """Returns a bound on the kernel's sums. The weights' first axis must be the output channel."""
        rows = self.w.values().reshape(self.w.shape[0], -1)
        positive, total = np.maximum(rows, 0).sum(1, INT32), rows.sum(1, INT32)
        return 256 * int(np.maximum(positive, positive - total).max())

    def scaled(self, value: Expression = RESULT, divisor: View | None = None) -> Expression:
        """Scales a sum, whose last axis is the channel, to the float that it stands for, divided by any `divisor`."""
        views = (*self.scales, *filter(None, [divisor]))
        if not all(view.is_constant for view in views):
            return term(
                "{0} * QUOTIENT({1} * {2}, {3})" if divisor else "{0} * ({1} * {2})", value, *map(parameter, views)
            )
        a, b, *unit = (view.values().astype(FLOAT32) for view in views)
        with np.errstate(all="ignore"):
            return times(value, parameter(View.constant(np.asarray(a * b / math.prod(unit)))))


def with_one_rescaling(output: Output) -> Output:
    """Merges the constant multiplications and additions at the start of an epilogue into one multiply-add.

    A layer with a small K spends most of its time in the epilogue.
    """
    terms = [part for part in walk(output.expression) if isinstance(part, Term)]
    value = RESULT
    factor, summand = np.ones(1), np.zeros(1)
    steps = 0
    while len(readers := [part for part in terms if value in part.arguments]) == 1:
        (reader,) = readers
        given = [values for part in reader.arguments[1:] if (values := _by_channel(part)) is not None]
        if reader.opcode not in _AFFINE or reader.arguments[0] is not value or len(given) < len(reader.arguments) - 1:
            break
        if reader.opcode is not Opcode.ADD:
            factor = factor * given[0]
            summand = summand * given[0]
        if reader.opcode is not Opcode.MULTIPLY:
            summand = summand + given[-1]
        value = reader
        steps += 1
    if steps < 2 or not all((np.abs(values) < 1e30).all() for values in (factor, summand)):
        return output
    joined = (parameter(View.constant(values.astype(FLOAT32))) for values in (factor, summand))
    return Output(output.view, substitute(output.expression, {value: RESULT})).of(multiply_add(RESULT, *joined))


def _by_channel(part: Expression) -> Array | None:
    """Returns a constant's values, if they vary along the last axis at most."""
    if isinstance(part, Number):
        return np.array([part.value])
    if not isinstance(part, View) or not part.is_constant or not part.rank:
        return None
    values = part.distinct()
    return values.values().ravel().astype(np.float64) if found_equal(values.size, values.shape[-1]) else None
