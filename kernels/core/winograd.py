"""What both families' Winograd convolutions share: F(4, 3), F(2, 3) and F(2, 5), and their weights."""

import math
from dataclasses import dataclass

import numpy as np

from netconv.kernels.core.formula import literal
from netconv.kernels.core.launch import Call
from netconv.kernels.core.packing import pack_weights
from netconv.kernels.core.problems import Conv
from netconv.kernels.core.sliding import describe_window, is_planar, packing_refusal
from netconv.kernels.core.target import ceil_div
from netconv.kernels.core.view import View
from netconv.model.types import Array, Shape

# These round about three times less than the textbook's 1 and 2, and their powers are exact in float32.
_A, _B = 0.625, 1.5
_POINTS = {4: (0, 1, -1), 6: (0, _A, -_A, _B, -_B)}
_OUTPUTS: dict[Shape, Shape] = {(1, 3, 3): (4, 2), (1, 5, 5): (2,)}


def winograd_refusal(problem: Conv) -> str | None:
    window = problem.window
    if window.size not in _OUTPUTS or {*window.strides, *window.dilations} != {1} or not is_planar(problem):
        return "it takes 3x3 and 5x5 filters at stride 1, without dilation"
    return packing_refusal(problem)


@dataclass(frozen=True)
class Patches:
    problem: Conv
    outputs: int  # along one side of a patch

    @classmethod
    def choices(cls, problem: Conv) -> list["Patches"]:
        return [cls(problem, outputs) for outputs in _OUTPUTS[problem.window.size]]

    @property
    def side(self) -> int:
        return self.outputs + self.problem.window.size[-1] - 1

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

    def describe(self, call: Call) -> None:
        """What winograd.cl needs."""
        describe_window(call, self.problem)
        call.fix(OUTS=self.outputs, SIDE=self.side, A=literal(_A).code, B=literal(_B).code)
        call.give(PATCHES=self.count, PATCHES_H=self.grid[1], PATCHES_W=self.grid[2])

    @property
    def matrix(self) -> Array:
        """It turns a line of a filter into a line of a patch."""
        points, taps = _POINTS[self.side], self.problem.window.size[-1]
        lagrange = [[p**k / math.prod(p - q for q in points if q != p) for k in range(taps)] for p in points]
        return np.array([*lagrange, np.eye(taps)[-1]])

    def weights(self, panel: int) -> View:
        """[group, block, position, input channel, panel]. Never half: the output transform would magnify that."""
        w, groups, matrix = self.problem.w, self.problem.groups, self.matrix
        taps, inputs = w.shape[-2:]
        packed = pack_weights(w.split(0, groups, w.shape[0] // groups), panel)

        def transform(values: Array) -> Array:
            filters = values.astype(np.float32, copy=False).reshape(-1, taps**2, inputs * panel)
            return np.asarray(np.kron(matrix, matrix).astype(np.float32) @ filters)

        shape = (*packed.shape[:2], self.positions, inputs, panel)
        return packed.derive(("winograd", self.side, taps), shape, transform)
