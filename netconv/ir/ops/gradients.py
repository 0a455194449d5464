"""netconv's own operators, for what in a training step would take ONNX's several passes over the data."""

import math
from collections.abc import Sequence

from netconv.ir.ops.record import Call, Kind, Operator
from netconv.ir.ops.views import target_of
from netconv.ir.types import FLOAT32, Dimension

DOMAIN = "netconv"
DATA_GRADIENT = f"{DOMAIN}.ConvDataGradient"  # dy, w, the shape of x -> dx. It has the Conv's options.
WEIGHT_GRADIENT = f"{DOMAIN}.ConvWeightGradient"  # x, dy, the shape of w -> dw, as [taps..., input, output]
POOL_GRADIENT = f"{DOMAIN}.PoolGradient"  # dy, x -> dx. It has the pool's options, and its type as `of`.
CHANNEL_MOMENTS = f"{DOMAIN}.ChannelMoments"  # x -> each channel's mean, and its variance
CHANNEL_SUMS = f"{DOMAIN}.ChannelSums"  # dy, perhaps x and its mean -> each channel's sum of dy, and of dy * (x - mean)
SUM_TO_SHAPE = f"{DOMAIN}.SumToShape"  # dy, a shape that was broadcast to its own -> its sum over the repeats


def _products(dy: int, filters: Sequence[int]) -> int:
    return 2 * dy * math.prod(filters[1:])


def _filters_last(call: Call) -> list[list[Dimension]]:
    outputs, inputs, *taps = target_of(call, 2)
    return [[*taps, inputs, outputs]]


OPERATORS = [
    Operator(
        DATA_GRADIENT,
        Kind.LINEAR,
        (2,),
        lambda call: [target_of(call, 2)],
        flops=lambda call: _products(math.prod(call.shape()), call.shape(1)),
        result_type=FLOAT32,
    ),
    Operator(
        WEIGHT_GRADIENT,
        Kind.LINEAR,
        (2,),
        _filters_last,
        flops=lambda call: _products(math.prod(call.shape(1)), call.integers(2)),
        result_type=FLOAT32,
    ),
    Operator(POOL_GRADIENT, Kind.NORMALIZATION, shape=lambda call: [call.dims(1)], result_type=FLOAT32),
    *(
        Operator(op, shape=lambda call: [call.dims()[1:2]], result_type=FLOAT32)
        for op in (CHANNEL_MOMENTS, CHANNEL_SUMS)
    ),
    Operator(SUM_TO_SHAPE, structural=(1,), shape=lambda call: [target_of(call, 1)], result_type=FLOAT32),
]
