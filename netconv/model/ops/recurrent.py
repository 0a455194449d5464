"""LSTM, GRU and RNN."""

import math

from netconv.model.ops.record import Batch, Call, Operator


def _flops(call: Call) -> int:
    """At each step, each item meets all input weights and all recurrent ones."""
    return 2 * math.prod(call.shape()[:2]) * (math.prod(call.shape(1)) + math.prod(call.shape(2)))


OPERATORS = [Operator(name, flops=_flops, batch=Batch.RECURRENT) for name in ("GRU", "LSTM", "RNN")]
