"""How a convolution or product reads its operands: as floats, or as 32-bit words that hold several integers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from netconv.ir.sizes.size import found_equal
from netconv.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from netconv.kernels.core.formula import Output, as_float, literal, term, variable_type
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv, IntegerMatMul, MatMul
from netconv.kernels.core.sliding import zeros
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise, with_unit_stride

_EXACT_FLOATS = 2**24


@dataclass(frozen=True)
class FloatOperands:
    target: Target

    def steps(self, k: int) -> int:
        """What a dot product takes, in the time of a multiply-add."""
        return k

    def packed_length(self, k: int) -> int:
        return k

    def builder(self, template: str) -> LaunchBuilder:
        return LaunchBuilder(template, self.target)

    def inputs(self, builder: LaunchBuilder, name: str, x: View, axes: Iterable[object]) -> list[Launch]:
        """Passes x, whose last axis is the depth. Returns the launches that must come first."""
        x, copies = with_unit_stride(x, self.target, FLOAT32)
        builder.tensor(name, x, axes)
        return copies

    def weights(self, builder: LaunchBuilder, w: View, panel: int) -> View:
        """[group, channel, taps..., depth], with words along the depth."""
        return w

    def padding(self, builder: LaunchBuilder, k: int) -> list[Launch]:
        """Passes `zeros`, which a tap in the padding points to."""
        builder.tensor("zeros", zeros(k, FLOAT32), "")
        return []


@dataclass(frozen=True)
class PackedOperands(FloatOperands):
    dot: str
    dtype: DType  # of the inputs in a word: unsigned bytes, or shorts
    zero: View
    shift: int  # makes signed bytes unsigned

    @property
    def per_lane(self) -> int:
        return INT32.itemsize // self.dtype.itemsize

    def steps(self, k: int) -> int:
        return self.packed_length(k) * {"bytes": 8, "shorts": 4, "pmaddwd": 2}.get(self.dot, 1)

    def packed_length(self, k: int) -> int:
        return ceil_div(k, self.per_lane)

    def builder(self, template: str) -> LaunchBuilder:
        builder = LaunchBuilder(template, self.target)
        builder.sum_integers(self.dot)
        pass_zero(builder, self.zero, self.shift)
        return builder

    def inputs(self, builder: LaunchBuilder, name: str, x: View, axes: Iterable[object]) -> list[Launch]:
        *rows, k = x.shape
        copies = []
        if (
            x.dtype != self.dtype
            or k % self.per_lane
            or not found_equal(x.strides[-1], 1)
            or not x.aligns(self.per_lane)
        ):
            # What lies past the depth meets weights of zero.
            copy = View.empty((*rows, round_up(k, self.per_lane)), self.dtype).slice(-1, 0, k)
            shifted = term("{0} + {1}", as_float(x), literal(self.shift))
            x, copies = copy, [elementwise(Output(copy).of(shifted), self.target)]
        builder.packed_tensor(name, x, axes)
        return copies

    def weights(self, builder: LaunchBuilder, w: View, panel: int) -> View:
        self.totals(builder, w, panel)
        return self.pack_lanes(w)

    def totals(self, builder: LaunchBuilder, w: View, panel: int) -> None:
        """Passes the sum of each channel's weights, in whole panels."""
        groups, channels = w.shape[:2]
        shape = groups, round_up(channels, panel)

        def totals(values: Array) -> Array:
            return np.pad(values.sum(tuple(range(2, w.rank)), INT32), ((0, 0), (0, shape[1] - channels)))

        builder.tensor("totals", w.derive(("totals", panel), shape, totals, INT32), ["group"])

    def pack_lanes(self, w: View) -> View:
        count, dtype = self.packed_length(w.shape[-1]), INT8 if self.dtype == UINT8 else INT16

        def join(values: Array) -> Array:
            padded = np.zeros((*values.shape[:-1], count * self.per_lane), dtype)
            padded[..., : values.shape[-1]] = values
            return padded.view(INT32)

        return w.derive(("packed lanes", self.per_lane), (*w.shape[:-1], count), join, INT32)

    def filled(self, count: int, dtype: DType) -> tuple[View, list[Launch]]:
        """So many times the zero point."""
        if self.zero.is_constant:
            value = int(self.zero.values()) + self.shift
            return View.constant(np.full(count, value, dtype), key=("filled", value, count, dtype)), []
        row = View.empty((count,), dtype)
        return row, [elementwise(Output(row).of(term("{0} + {1}", self.zero, literal(self.shift))), self.target)]

    def padding(self, builder: LaunchBuilder, k: int) -> list[Launch]:
        row, filling = self.filled(round_up(k, self.per_lane), self.dtype)
        builder.packed_tensor("zeros", row, "")
        return filling


def operands_of(problem: Conv | MatMul, target: Target) -> FloatOperands:
    if not isinstance(problem, IntegerConv | IntegerMatMul):
        return FloatOperands(target)
    x, w = (problem.x, problem.w) if isinstance(problem, Conv) else (problem.a, problem.b)
    if (dot := target.dot_instructions.of_bytes) and w.dtype == INT8 and x.dtype != INT16:
        return PackedOperands(target, dot, UINT8, problem.zero, 128 * (x.dtype == INT8))
    return shorts(problem, target)


def shorts(problem: IntegerConv | IntegerMatMul, target: Target) -> PackedOperands:
    return PackedOperands(target, target.dot_instructions.of_shorts, INT16, problem.zero, 0)


def input_type(target: Target) -> DType:
    """Stored in this type, a quantized tensor needs no copy on its way into a product."""
    return UINT8 if target.dot_instructions.of_bytes else INT16


def pass_zero(builder: LaunchBuilder, zero: View, shift: int = 0) -> None:
    builder.define(SHIFT=shift)
    if zero.is_constant:
        value = int(zero.values()) + shift
        (builder.pass_in if value else builder.define)(ZERO=value)  # 0 is usual, and saves work
    else:
        builder.tensor("zero", zero, "")
        builder.define(ZERO="(READ(zero, 0) + SHIFT)")


def describe_plain_sums(builder: LaunchBuilder, problem: Conv | MatMul, dtype: DType) -> None:
    """For a kernel that takes one element of that type at a time."""
    if isinstance(problem, IntegerConv | IntegerMatMul):
        dtype = INT32
        builder.sum_integers()
        pass_zero(builder, problem.zero)
    builder.define(RESULT_TYPE=variable_type(dtype))


def inexact_refusal(problem: Conv) -> str | None:
    """For a kernel that sums integers as floats. Centring the inputs at most doubles a sum."""
    is_inexact = isinstance(problem, IntegerConv) and 2 * problem.largest_sum > _EXACT_FLOATS
    return "its sums are too large to be exact as floats" if is_inexact else None


def in_floats(builder: LaunchBuilder, problem: Conv) -> Conv:
    """For such a kernel, which takes the ZERO off each input."""
    if not isinstance(problem, IntegerConv):
        return problem
    builder.sum_integers()
    pass_zero(builder, problem.zero)
    return replace(problem, w=problem.w.derive("float32", problem.w.shape, lambda values: values))
