"""Whether a convolution or product of quantized operands can run as exact sums of integers."""

import math
from dataclasses import dataclass

import numpy as np

from netconv.kernels.core.formula import RESULT, Expression, term
from netconv.kernels.core.view import View
from netconv.model.types import FLOAT32, INT8, INT32
from netconv.runtime.lowering.codes import Codes, parameter


@dataclass(frozen=True)
class IntegerOperands:
    x: View
    zero: View
    w: View  # centred
    scales: tuple[View, View]  # of x, and of each output channel

    @classmethod
    def of(cls, x: Codes | None, w: Codes | None, channel_axis: int, *, may_wrap: bool) -> "IntegerOperands | None":
        """A sum `may_wrap` around only where the operator itself is defined on int32."""
        if not (x and w and x.scaling.bits == 8 and w.scaling.bits <= 8 and x.scaling.is_uniform and w.is_constant):
            return None
        if not w.values.size or not w.varies_only_along(channel_axis):
            return None
        centred = w.centred()
        largest = w.values.size // w.values.shape[channel_axis] * 255 * (128 if centred.dtype == INT8 else 255)
        if largest >= 2**31 and not may_wrap:
            return None
        scales = (view.reshape(() if view.size == 1 else (view.size,)) for view in (x.scaling.scale, w.scaling.scale))
        return cls(x.values, x.scaling.zero.reshape(()), centred, (next(scales), next(scales)))

    def largest_sum(self) -> int:
        """For weights whose first axis is the output channel."""
        rows = self.w.values().reshape(self.w.shape[0], -1)
        positive, total = np.maximum(rows, 0).sum(1, INT32), rows.sum(1, INT32)
        return 256 * int(np.maximum(positive, positive - total).max())

    def scaled(self, value: Expression = RESULT, divisor: View | None = None) -> Expression:
        """The sum, whose last axis is the channel, in the unit of the floats or of `divisor`."""
        views = (*self.scales, *filter(None, [divisor]))
        if not all(view.is_constant for view in views):
            return term("{0} * ({1} * {2}" + " / {3}" * bool(divisor) + ")", value, *map(parameter, views))
        a, b, *unit = (view.values().astype(FLOAT32) for view in views)
        with np.errstate(all="ignore"):
            return term("{0} * {1}", value, parameter(View.constant(np.asarray(a * b / math.prod(unit)))))
