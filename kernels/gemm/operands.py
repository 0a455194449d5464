"""How a convolution or product reads its operands: as floats, or as 32-bit words that hold several integers."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from netconv.ir.sizes.size import found_equal
from netconv.ir.types import FLOAT32, INT8, INT16, INT32, UINT8, Array, DType
from netconv.kernels.core.formula import VALUE_TYPES, Output, as_float, literal, term
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv, IntegerMatMul, MatMul
from netconv.kernels.core.sliding import zeros
from netconv.kernels.core.target import Target, ceil_div, round_up
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import elementwise, with_unit_stride

_EXACT_FLOATS = 2**24


@dataclass(frozen=True)
class Floats:
    target: Target

    def steps(self, depth: int) -> int:
        """What a dot product takes, in the time of a multiply-add."""
        return depth

    def words_in(self, depth: int) -> int:
        return depth

    def call(self, template: str) -> LaunchBuilder:
        return LaunchBuilder(template, self.target)

    def inputs(self, call: LaunchBuilder, name: str, x: View, axes: Iterable[object]) -> list[Launch]:
        """Passes x, whose last axis is the depth. Returns the launches that must come first."""
        x, copies = with_unit_stride(x, self.target, FLOAT32)
        call.tensor(name, x, axes)
        return copies

    def weights(self, call: LaunchBuilder, w: View, panel: int) -> View:
        """[group, channel, taps..., depth], with words along the depth."""
        return w

    def padding(self, call: LaunchBuilder, depth: int) -> list[Launch]:
        """Passes `zeros`, which a tap in the padding points to."""
        call.tensor("zeros", zeros(depth, FLOAT32), "")
        return []


@dataclass(frozen=True)
class Words(Floats):
    dot: str
    dtype: DType  # of the inputs in a word: unsigned bytes, or shorts
    zero: View
    shift: int  # makes signed bytes unsigned

    @property
    def length(self) -> int:
        return INT32.itemsize // self.dtype.itemsize

    def steps(self, depth: int) -> int:
        return self.words_in(depth) * {"bytes": 8, "shorts": 4, "pmaddwd": 2}.get(self.dot, 1)

    def words_in(self, depth: int) -> int:
        return ceil_div(depth, self.length)

    def call(self, template: str) -> LaunchBuilder:
        call = LaunchBuilder(template, self.target)
        call.sum_integers(self.dot)
        pass_zero(call, self.zero, self.shift)
        return call

    def inputs(self, call: LaunchBuilder, name: str, x: View, axes: Iterable[object]) -> list[Launch]:
        *rows, depth = x.shape
        copies = []
        if (
            x.dtype != self.dtype
            or depth % self.length
            or not found_equal(x.strides[-1], 1)
            or not x.aligns(self.length)
        ):
            # What lies past the depth meets weights of zero.
            copy = View.empty((*rows, round_up(depth, self.length)), self.dtype).slice(-1, 0, depth)
            shifted = term("{0} + {1}", as_float(x), literal(self.shift))
            x, copies = copy, [elementwise(Output(copy).of(shifted), self.target)]
        call.words(name, x, axes)
        return copies

    def weights(self, call: LaunchBuilder, w: View, panel: int) -> View:
        self.totals(call, w, panel)
        return self.in_words(w)

    def totals(self, call: LaunchBuilder, w: View, panel: int) -> None:
        """Passes the sum of each channel's weights, in whole panels."""
        groups, channels = w.shape[:2]
        shape = groups, round_up(channels, panel)

        def totals(values: Array) -> Array:
            return np.pad(values.sum(tuple(range(2, w.rank)), INT32), ((0, 0), (0, shape[1] - channels)))

        call.tensor("totals", w.derive(("totals", panel), shape, totals, INT32), ["group"])

    def in_words(self, w: View) -> View:
        count, dtype = self.words_in(w.shape[-1]), INT8 if self.dtype == UINT8 else INT16

        def join(values: Array) -> Array:
            padded = np.zeros((*values.shape[:-1], count * self.length), dtype)
            padded[..., : values.shape[-1]] = values
            return padded.view(INT32)

        return w.derive(("words", self.length), (*w.shape[:-1], count), join, INT32)

    def filled(self, count: int, dtype: DType) -> tuple[View, list[Launch]]:
        """So many times the zero point."""
        if self.zero.is_constant:
            value = int(self.zero.values()) + self.shift
            return View.constant(np.full(count, value, dtype), key=("filled", value, count, dtype)), []
        row = View.empty((count,), dtype)
        return row, [elementwise(Output(row).of(term("{0} + {1}", self.zero, literal(self.shift))), self.target)]

    def padding(self, call: LaunchBuilder, depth: int) -> list[Launch]:
        row, filling = self.filled(round_up(depth, self.length), self.dtype)
        call.words("zeros", row, "")
        return filling


def operands_of(problem: Conv | MatMul, target: Target) -> Floats:
    if not isinstance(problem, IntegerConv | IntegerMatMul):
        return Floats(target)
    x, w = (problem.x, problem.w) if isinstance(problem, Conv) else (problem.a, problem.b)
    if (dot := target.dot_instructions.of_bytes) and w.dtype == INT8 and x.dtype != INT16:
        return Words(target, dot, UINT8, problem.zero, 128 * (x.dtype == INT8))
    return shorts(problem, target)


def shorts(problem: IntegerConv | IntegerMatMul, target: Target) -> Words:
    return Words(target, target.dot_instructions.of_shorts, INT16, problem.zero, 0)


def input_type(target: Target) -> DType:
    """Stored in this type, a quantized tensor needs no copy on its way into a product."""
    return UINT8 if target.dot_instructions.of_bytes else INT16


def pass_zero(call: LaunchBuilder, zero: View, shift: int = 0) -> None:
    call.fix(SHIFT=shift)
    if zero.is_constant:
        value = int(zero.values()) + shift
        (call.give if value else call.fix)(ZERO=value)  # 0 is usual, and saves work
    else:
        call.tensor("zero", zero, "")
        call.fix(ZERO="(READ(zero, 0) + SHIFT)")


def describe_plain_sums(call: LaunchBuilder, problem: Conv | MatMul, dtype: DType) -> None:
    """For a kernel that takes one element of that type at a time."""
    if isinstance(problem, IntegerConv | IntegerMatMul):
        dtype = INT32
        call.sum_integers()
        pass_zero(call, problem.zero)
    call.fix(RESULT_TYPE=VALUE_TYPES[dtype.name])


def inexact_refusal(problem: Conv) -> str | None:
    """For a kernel that sums integers as floats. Centring the inputs at most doubles a sum."""
    is_inexact = isinstance(problem, IntegerConv) and 2 * problem.largest_sum > _EXACT_FLOATS
    return "its sums are too large to be exact as floats" if is_inexact else None


def in_floats(call: LaunchBuilder, problem: Conv) -> Conv:
    """For such a kernel, which takes the ZERO off each input."""
    if not isinstance(problem, IntegerConv):
        return problem
    call.sum_integers()
    pass_zero(call, problem.zero)
    return replace(problem, w=problem.w.derive("float32", problem.w.shape, lambda values: values))
