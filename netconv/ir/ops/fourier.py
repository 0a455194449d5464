"""DFT and STFT."""

from netconv.ir.ops.record import Batch, Call, NotKnownError, Operator
from netconv.ir.types import Shape


def _stft_shape(call: Call) -> list[Shape]:
    """Infers STFT, also for a real signal without its last axis, which engines accept."""
    signal, (hop,) = call.shape(), call.integers(1)
    (length,) = call.integers(3) or (call.shape(2) if call.has(2) else signal[1:2])
    if signal[2:] not in ((), (1,)) or hop < 1 or signal[1] < length:
        raise NotKnownError
    return [(signal[0], (signal[1] - length) // hop + 1, length // 2 + 1 if call.attrs["onesided"] else length, 2)]


OPERATORS = [
    Operator("DFT", structural=(1, 2), batch=Batch.OTHER_AXES, along=lambda call: [*(call.integers(2) or [-2]), -1]),
    Operator("STFT", structural=(1, 3), shape=_stft_shape, batch=Batch.FIRST_AXIS),
]
