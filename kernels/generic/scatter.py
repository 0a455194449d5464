"""Writes updates at computed offsets."""

import math

from netconv.kernels.core.formula import VALUE_TYPES
from netconv.kernels.core.launch import Call, Launch
from netconv.kernels.core.problems import Scatter
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.variant import Tile, Variant


class ScatterKernel(Variant[Scatter]):
    name = "scatter"
    solves = Scatter

    def launches(self, problem: Scatter, target: Target, tile: Tile) -> list[Launch]:
        shape = problem.updates.shape
        apart = len(shape) - problem.colliding_axes
        rows, steps = math.prod(shape[:apart]), math.prod(shape[apart:])
        rows_each = target.share(rows, steps)
        call = Call("scatter", target, lanes=1)
        call.fix(VALUE_TYPE=VALUE_TYPES[problem.updates.dtype.name])
        call.tensor("y", problem.output.view, written=True)
        call.tensor("updates", problem.updates)
        call.tensor("offsets", problem.offsets)
        call.give_each("EXTENT_", range(len(shape)), shape)
        call.give(ROWS=rows, ROWS_EACH=rows_each, STEPS=steps)
        combine = problem.combine.format("old", "update")
        return [call.launch(ceil_div(rows, rows_each), apart=apart, rank=len(shape), combine=combine)]
