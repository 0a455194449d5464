"""LSTM, GRU and RNN."""

from netconv.model.ops.record import Operator

OPERATORS = [Operator(name) for name in ("GRU", "LSTM", "RNN")]
