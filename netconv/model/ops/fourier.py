"""DFT and STFT."""

from netconv.model.ops.record import Batch, Operator

OPERATORS = [
    Operator("DFT", structural=(1, 2), batch=Batch.OTHER_AXES, along=lambda call: [*(call.integers(2) or [-2]), -1]),
    Operator("STFT", structural=(1, 3), batch=Batch.FIRST_AXIS),
]
