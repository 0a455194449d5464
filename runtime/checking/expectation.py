"""What a right kernel may store at the sampled positions of its output.

The tolerance applies to the results before the epilogue. The epilogue is evaluated at both ends of it, so one that
magnifies an error, or that jumps as a rounding or a comparison does, raises no false alarm.
"""

from typing import NamedTuple

import numpy as np

from netconv.ir.types import FLOAT16, Array
from netconv.kernels.core.view import View
from netconv.runtime.checking.operands import Index, Operands
from netconv.runtime.checking.plain import PlainKernels
from netconv.runtime.checking.samples import SAMPLERS
from netconv.runtime.compiler.schedule import Task

# Shares of the largest result. Both leave room for a kernel that rounds its factors to half precision.
_TOLERANCE, _HALF_TOLERANCE = 2e-3, 1e-2
# Shares of a stored value, for the epilogue's own arithmetic and for storing.
_ROUNDING, _HALF_ROUNDING = 1e-5, 2e-3
_LEAST_SENSITIVE = 1 / 32  # the share of the values that must show it if a kernel computes nothing


class Expectation(NamedTuple):
    positions: Index
    values: Array
    allowed: Array  # the error of each value. It is infinite where a right kernel may give anything.
    is_conclusive: bool  # whether meeting it says something about the kernel

    def mismatch(self, output: Array) -> str | None:
        is_right = np.isinf(self.allowed) | (
            np.abs(output[self.positions].astype(np.float64) - self.values) <= self.allowed
        )
        wrong = np.count_nonzero(~is_right)
        return f"{wrong:,} of {is_right.size:,} sampled values are wrong" if wrong else None


def expectation_of(task: Task, operands: Operands, plain: PlainKernels) -> Expectation:
    output, dtype = task.problem.output, task.problem.output.view.dtype
    index, results, magnitude = SAMPLERS[type(task.problem)](task.problem, operands, plain)
    views = (each for launch in task.launches for each in launch.arguments if isinstance(each, View))
    tolerance = _HALF_TOLERANCE if any(view.dtype == FLOAT16 for view in views) else _TOLERANCE
    ends = (results - tolerance * magnitude, results + tolerance * magnitude) if magnitude else (results, results)
    tried = np.stack([results, *ends, np.zeros_like(results)])
    values, below, above, of_nothing = plain.epilogue(output, operands, index, tried).astype(np.float64)
    allowed = np.maximum(np.abs(below - values), np.abs(above - values))
    # At a pole or a turning point, the two ends do not bound what lies between them.
    is_bounded = np.isfinite(results) & np.isfinite(allowed) & ((below - values) * (above - values) <= 0)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        is_bounded &= np.abs(values) + allowed < limits.max
        usual = np.quantile(np.abs(values[is_bounded]), 0.9) if is_bounded.any() else 0
        rounding = _HALF_ROUNDING if dtype == FLOAT16 else _ROUNDING
        allowed += rounding * (np.abs(values) + usual) + limits.smallest_normal
    elif dtype.kind != "b" and results.dtype.kind == "f":
        allowed += 1  # a tie may be rounded either way
    is_sensitive = is_bounded & ~(np.abs(of_nothing - values) <= allowed)
    return Expectation(index, values, np.where(is_bounded, allowed, np.inf), is_sensitive.mean() >= _LEAST_SENSITIVE)
