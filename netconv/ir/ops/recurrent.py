"""LSTM, GRU and RNN."""

import math

from netconv.ir.ops.record import Batch, Call, Operator
from netconv.ir.types import Dimension, Dimensions

_STATES = (5, 6)  # the positions of the hidden and the cell state


def _shapes(call: Call) -> list[Dimensions]:
    (first, second, _), (directions, _, hidden) = call.dims(), call.dims(2)
    _check_batch(call, first if call.attrs["layout"] else second)
    if call.attrs["layout"]:
        return [(first, second, directions, hidden), (first, directions, hidden)]
    return [(first, directions, second, hidden), (directions, second, hidden)]


def _check_batch(call: Call, batch: Dimension) -> None:
    """Refuses a state for another batch. Otherwise a trial with an empty state would take it for one that grows."""
    for position in filter(call.has, _STATES):
        shape = call.known(position).type.shape or ()
        own = shape[0 if call.attrs["layout"] else 1] if len(shape) == 3 else None
        if isinstance(own, int) and isinstance(batch, int) and own != batch:
            raise ValueError(f"Its state has a batch of {own}, and must be for {batch}.")


def _flops(call: Call) -> int:
    """Counts the products of each item with all input weights and all recurrent ones, at each step."""
    return 2 * math.prod(call.shape()[:2]) * (math.prod(call.shape(1)) + math.prod(call.shape(2)))


OPERATORS = [Operator(name, shape=_shapes, flops=_flops, batch=Batch.RECURRENT) for name in ("GRU", "LSTM", "RNN")]
