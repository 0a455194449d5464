"""How a convolution or product reads its operands: as floats, or as 32-bit lanes that each pack several integers."""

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
    """Operands with one float in each lane."""

    target: Target

    @property
    def multiply_cost(self) -> float:
        """Estimates the instructions of one lane's multiply-add."""
        return 1

    def steps(self, k: int) -> int:
        """Estimates the time of a dot product of length k, in multiply-adds."""
        return k

    def packed_length(self, k: int) -> int:
        """The number of lanes that hold k values."""
        return k

    def builder(self, template: str) -> LaunchBuilder:
        return LaunchBuilder(template, self.target)

    def inputs(self, builder: LaunchBuilder, name: str, x: View, axes: Iterable[object]) -> list[Launch]:
        """Passes x, whose last axis is K. Returns the launches that must come first."""
        x, copies = with_unit_stride(x, self.target, FLOAT32)
        builder.tensor(name, x, axes)
        return copies

    def weights(self, builder: LaunchBuilder, w: View, panel: int) -> View:
        """Returns w, which is [group, channel, taps..., K], in the form that the kernel multiplies."""
        return w

    def padding(self, builder: LaunchBuilder, k: int) -> list[Launch]:
        """Passes `zeros`, which a tap in the padding points to."""
        builder.tensor("zeros", zeros(k, FLOAT32), "")
        return []


@dataclass(frozen=True)
class PackedOperands(FloatOperands):
    """Operands with four bytes or two shorts in each lane, for the dot-product instruction `dot`."""

    dot: str
    dtype: DType  # of the inputs in a lane: unsigned bytes, or shorts
    zero: View
    shift: int  # makes signed bytes unsigned

    @property
    def per_lane(self) -> int:
        return INT32.itemsize // self.dtype.itemsize

    @property
    def multiply_cost(self) -> int:
        return {"bytes": 8, "shorts": 4, "pmaddwd": 2}.get(self.dot, 1)

    def steps(self, k: int) -> int:
        return self.packed_length(k) * self.multiply_cost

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
            # The padding past K is not initialized, since its weights are zero.
            copy = View.empty((*rows, round_up(k, self.per_lane)), self.dtype).slice(-1, 0, k)
            shifted = term("{0} + {1}", as_float(x), literal(self.shift))
            x = copy
            copies = [elementwise(Output(copy).of(shifted), self.target)]
        builder.packed_tensor(name, x, axes)
        return copies

    def weights(self, builder: LaunchBuilder, w: View, panel: int) -> View:
        self.totals(builder, w, panel)
        return self.pack_lanes(w)

    def totals(self, builder: LaunchBuilder, w: View, panel: int) -> None:
        """Passes the sum of each channel's weights, in whole panels."""
        builder.tensor("totals", totals_of(w, panel), ["group"])

    def pack_lanes(self, w: View) -> View:
        count = self.packed_length(w.shape[-1])
        dtype = INT8 if self.dtype == UINT8 else INT16

        def join(values: Array) -> Array:
            padded = np.zeros((*values.shape[:-1], count * self.per_lane), dtype)
            padded[..., : values.shape[-1]] = values
            return padded.view(INT32)

        return w.derive(("packed lanes", self.per_lane), (*w.shape[:-1], count), join, INT32)

    def filled(self, count: int, dtype: DType) -> tuple[View, list[Launch]]:
        """Returns a row of `count` zero points, and the launch that fills it, if one is needed."""
        if self.zero.is_constant:
            value = int(self.zero.values()) + self.shift
            return View.constant(np.full(count, value, dtype), key=("filled", value, count, dtype)), []
        row = View.empty((count,), dtype)
        return row, [elementwise(Output(row).of(term("{0} + {1}", self.zero, literal(self.shift))), self.target)]

    def padding(self, builder: LaunchBuilder, k: int) -> list[Launch]:
        row, filling = self.filled(round_up(k, self.per_lane), self.dtype)
        builder.packed_tensor("zeros", row, "")
        return filling


def totals_of(w: View, panel: int, factor: int = 1) -> View:
    """Returns `factor` times the sum of each channel's weights, in whole panels. w is [group, channel, K...]."""
    groups, channels = w.shape[:2]
    shape = groups, round_up(channels, panel)

    def totals(values: Array) -> Array:
        return np.pad(factor * values.sum(tuple(range(2, w.rank)), INT32), ((0, 0), (0, shape[1] - channels)))

    return w.derive(("totals", panel, factor), shape, totals, INT32)


def operands_of(problem: Conv | MatMul, target: Target) -> FloatOperands:
    if not isinstance(problem, IntegerConv | IntegerMatMul):
        return FloatOperands(target)
    x, w = (problem.x, problem.w) if isinstance(problem, Conv) else (problem.a, problem.b)
    if (dot := target.dot_instructions.of_bytes) and w.dtype == INT8 and x.dtype != INT16:
        return PackedOperands(target, dot, UINT8, problem.zero, 128 if x.dtype == INT8 else 0)
    return shorts(problem, target)


def shorts(problem: IntegerConv | IntegerMatMul, target: Target) -> PackedOperands:
    return PackedOperands(target, target.dot_instructions.of_shorts, INT16, problem.zero, 0)


def input_type(target: Target) -> DType:
    """The type in which a quantized tensor needs no copy on its way into a product."""
    return UINT8 if target.dot_instructions.of_bytes else INT16


def pass_zero(builder: LaunchBuilder, zero: View, shift: int = 0) -> None:
    builder.define(SHIFT=shift)
    if zero.is_constant:
        value = int(zero.values()) + shift
        builder.define_if(value == 0, ZERO=value)  # 0 is common, and lets the compiler drop work
    else:
        builder.tensor("zero", zero, "")
        builder.define(ZERO="(READ(zero, 0) + SHIFT)")


def describe_plain_sums(builder: LaunchBuilder, problem: Conv | MatMul, dtype: DType) -> None:
    """Sets the type of the sums, for a kernel that reads one element of `dtype` at a time."""
    if isinstance(problem, IntegerConv | IntegerMatMul):
        dtype = INT32
        builder.sum_integers()
        pass_zero(builder, problem.zero)
    builder.define(RESULT_TYPE=variable_type(dtype))


def inexact_refusal(problem: Conv) -> str | None:
    """Refuses integers whose sums floats cannot hold exactly. Subtracting the zero point at most doubles a sum."""
    is_inexact = isinstance(problem, IntegerConv) and 2 * problem.largest_sum > _EXACT_FLOATS
    return "its sums are too large to be exact as floats" if is_inexact else None


def in_floats(builder: LaunchBuilder, problem: Conv) -> Conv:
    """Prepares a kernel that sums integers as floats: passes the inputs' zero point, and widens the weights."""
    if not isinstance(problem, IntegerConv):
        return problem
    builder.sum_integers()
    pass_zero(builder, problem.zero)
    return with_float_weights(problem)


def with_float_weights(problem: Conv) -> Conv:
    if not isinstance(problem, IntegerConv):
        return problem
    return replace(problem, w=problem.w.derive("float32", problem.w.shape, lambda values: values))
