"""The patches and transformed weights that all Winograd convolutions share."""

import math
from dataclasses import dataclass

import numpy as np

from netconv.ir.types import INT8, INT16, Array, Shape
from netconv.kernels.core.formula import literal
from netconv.kernels.core.host_packing import pack_weights
from netconv.kernels.core.launch import LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv
from netconv.kernels.core.sliding import describe_window, is_planar, packing_refusal
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.view import View

# The interpolation points besides infinity, by a patch's side. Their rounding error is about a third of that of the
# textbook's whole numbers, and their powers are exact in float32. A side of 8 would have six times the error of 6.
_POINTS = {4: (0, 1, -1), 6: (0, 0.625, -0.625, 1.5, -1.5), 7: (0.375, -0.375, 0.875, -0.875, 1.5, -1.5)}
_STRIDED_MATRIX = ((1, 0, 0), (0, 1, 0), (1, 0, 1), (0, 1, 0), (0, 0, 1))
_OUTPUTS: dict[tuple[Shape, Shape], Shape] = {  # by filter and strides
    ((1, 3, 3), (1, 1)): (4, 2, 5),
    ((1, 4, 4), (1, 1)): (4,),
    ((1, 5, 5), (1, 1)): (2, 3),
    ((1, 3, 3), (2, 2)): (2,),
}
_USUAL_SIDES = (4, 6)
_INTEGERS_REFUSED = "with integers, it takes 3x3 filters of 8 bits whose sums are small enough to stay exact"
# For integers, by a patch's side: the filter's transform at the textbook's points, and how many times too large
# that makes a result. The last line of 6 lacks a factor of 4, so that it fits shorts, and the kernel supplies that.
_WHOLE_MATRICES = {
    4: ((-2, 0, 0), (1, 1, 1), (1, -1, 1), (0, 0, 2)),
    6: ((6, 0, 0), (-4, -4, -4), (-4, 4, -4), (1, 2, 4), (1, -2, 4), (0, 0, 6)),
}
_EXCESS = {4: (1, 2), 6: (9, 6)}  # an odd factor, and a number of bits


def winograd_refusal(problem: Conv, target: Target) -> str | None:
    window = problem.window
    if (window.size, window.strides[1:]) not in _OUTPUTS or {*window.dilations} != {1} or not is_planar(problem):
        return "it takes 3x3, 4x4 and 5x5 filters at stride 1, and 3x3 at stride 2, without dilation"
    if not Patches.choices(problem, target):
        return "none of its patches fits this filter" if type(problem) is Conv else _INTEGERS_REFUSED
    return packing_refusal(problem)


@dataclass(frozen=True)
class Patches:
    """The division of a convolution's output into square patches."""

    problem: Conv
    outputs: int  # along one side of a patch

    @classmethod
    def choices(cls, problem: Conv, target: Target) -> list["Patches"]:
        """Lists the patch sizes that suit the problem.

        Sides other than 4 and 6 are only for constant float weights on a CPU: 7 would spill a GPU's registers, and has
        a larger rounding error.
        """
        is_plain = problem.w.is_constant and not isinstance(problem, IntegerConv)
        every = [cls(problem, outputs) for outputs in _OUTPUTS[problem.window.size, problem.window.strides[1:]]]
        every = [each for each in every if each.side in _USUAL_SIDES or (is_plain and target.family == "cpu")]
        if not isinstance(problem, IntegerConv):
            return every
        fits = problem.w.dtype == INT8 and problem.window.size[-1] == 3
        return [each for each in every if fits and problem.largest_sum << _EXCESS[each.side][1] < 2**31]

    @property
    def side(self) -> int:
        return self.problem.window.span(2, self.outputs)

    @property
    def positions(self) -> int:
        return self.side**2

    @property
    def grid(self) -> tuple[int, int, int]:
        batch, _, height, width, _ = self.problem.output.shape
        return batch, ceil_div(height, self.outputs), ceil_div(width, self.outputs)

    @property
    def count(self) -> int:
        return math.prod(self.grid)

    @property
    def weight_count(self) -> int:
        return self.positions * self.problem.w.shape[0] * self.problem.w.shape[-1]

    def describe(self, builder: LaunchBuilder) -> None:
        """Defines and passes what winograd.cl needs."""
        describe_window(builder, self.problem)
        builder.define(OUTS=self.outputs, SIDE=self.side)
        points = [literal(point).code for point in _POINTS.get(self.side, ()) if point > 0]
        builder.define_each("", "ABC"[: len(points)], points)
        if isinstance(self.problem, IntegerConv):
            odd, bits = _EXCESS[self.side]
            builder.define(A=1, B=2, INVERSE=pow(odd, -1, 2**32), EXCESS_BITS=bits)
        builder.pass_in(PATCHES=self.count, PATCHES_H=self.grid[1], PATCHES_W=self.grid[2])

    @property
    def matrix(self) -> Array:
        """The matrix G, which turns a line of a filter into a line of a patch."""
        if self.side == len(_STRIDED_MATRIX):
            return np.array(_STRIDED_MATRIX, float)
        points = _POINTS[self.side]
        taps = self.problem.window.size[-1]
        lagrange = [[p**k / math.prod(p - q for q in points if q != p) for k in range(taps)] for p in points]
        return np.array([*lagrange, np.eye(taps)[-1]])

    def weights(self, panel: int) -> View:
        """Transforms constant weights to [group, block, position, input channel, panel].

        They are never stored as half, since the output transform would magnify that rounding.
        """
        w = self.problem.w
        groups = self.problem.groups
        matrix = self.matrix
        taps, inputs = w.shape[-2:]
        packed = pack_weights(w.split(0, groups, w.shape[0] // groups), panel)

        def transform(values: Array) -> Array:
            filters = values.astype(np.float32, copy=False).reshape(-1, taps**2, inputs * panel)
            return np.asarray(np.kron(matrix, matrix).astype(np.float32) @ filters)

        shape = (*packed.shape[:2], self.positions, inputs, panel)
        return packed.derive(("winograd", self.side, taps), shape, transform)

    def whole_weights(self) -> View:
        """Transforms integer weights, exactly, to [output channel, position, input channel]."""
        w = self.problem.w
        matrix = np.array(_WHOLE_MATRICES[self.side], np.float32)

        def transform(values: Array) -> Array:
            return np.asarray(np.kron(matrix, matrix) @ values.astype(np.float32).reshape(len(values), 9, -1))

        return w.derive(("winograd", self.side), (w.shape[0], self.positions, w.shape[-1]), transform, INT16)
