"""DFT and STFT."""

from netconv.model.ops.record import Operator

OPERATORS = [Operator("DFT", structural=(1, 2)), Operator("STFT", structural=(1, 3))]
