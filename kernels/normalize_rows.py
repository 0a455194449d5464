"""Softmax, and layer and RMS normalization: one launch each."""

from netconv.kernels.formula import literal
from netconv.kernels.launch import Call, Launch
from netconv.kernels.problems import Normalize
from netconv.kernels.rows import launch_by_rows
from netconv.kernels.target import Target
from netconv.kernels.variant import Tile, Variant
from netconv.model.types import FLOAT32


class NormalizeKernel(Variant[Normalize]):
    name = "normalize_rows"
    solves = Normalize

    def launches(self, problem: Normalize, target: Target, tile: Tile) -> list[Launch]:
        vectorizes = problem.x.dtype == FLOAT32 and problem.output.suits_vectors and problem.x.strides[-1] == 1
        call = Call("normalize_rows", target, target.lanes if vectorizes else 1)
        call.fix(EPSILON=literal(problem.epsilon).code)
        return [launch_by_rows(call, target, problem.x, problem.output, kind=problem.kind)]
