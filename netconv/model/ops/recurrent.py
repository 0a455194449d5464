"""LSTM, GRU and RNN."""

import math

from netconv.model.ops.record import Batch, Call, Operator
from netconv.model.types import Dimensions


def _shapes(call: Call) -> list[Dimensions]:
    (first, second, _), (directions, _, hidden) = call.dims(), call.dims(2)
    if call.attrs["layout"]:
        return [(first, second, directions, hidden), (first, directions, hidden)]
    return [(first, directions, second, hidden), (directions, second, hidden)]


def _flops(call: Call) -> int:
    """At each step, each item meets all input weights and all recurrent ones."""
    return 2 * math.prod(call.shape()[:2]) * (math.prod(call.shape(1)) + math.prod(call.shape(2)))


OPERATORS = [Operator(name, shape=_shapes, flops=_flops, batch=Batch.RECURRENT) for name in ("GRU", "LSTM", "RNN")]
