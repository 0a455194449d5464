"""Operators that sample an image at computed places, or put its patches back together."""

import math
from collections.abc import Sequence

from netconv.ir.ops.record import Batch, Call, Operator
from netconv.ir.ops.shapes import slid
from netconv.ir.types import Dimension


def _aligned_shape(call: Call) -> list[Sequence[Dimension]]:
    (_, channels, _, _), (regions, corners) = call.dims(), call.dims(1)
    if (isinstance(corners, int) and corners != 4) or min(call.attrs["output_height"], call.attrs["output_width"]) < 1:
        raise ValueError("It needs four numbers for each region, and a positive output size")
    return [(regions, channels, call.attrs["output_height"], call.attrs["output_width"])]


def _pooled_shape(call: Call) -> list[Sequence[Dimension]]:
    (_, channels, _, _), (regions, numbers), (height, width) = call.dims(), call.dims(1), call.attrs["pooled_shape"]
    if (isinstance(numbers, int) and numbers != 5) or min(height, width) < 1:
        raise ValueError("It needs five numbers for each region, and a positive output size")
    return [(regions, channels, height, width)]


def _deformed_shape(call: Call) -> list[Sequence[Dimension]]:
    return [(call.dims()[0], call.dims(1)[0], *slid(call, call.shape(1)[2:]))]


def _image_shape(call: Call) -> list[Sequence[Dimension]]:
    (batch, rows, _), taps = call.shape(), math.prod(call.integers(2))
    if taps < 1 or rows % taps or min(call.integers(1), default=-1) < 0:
        raise ValueError(f"{rows} rows do not make blocks of {call.integers(2)} in an image of {call.integers(1)}")
    return [(batch, rows // taps, *call.integers(1))]


OPERATORS = [
    Operator("Col2Im", structural=(1, 2), shape=_image_shape, batch=Batch.FIRST_AXIS),
    Operator(
        "DeformConv",
        shape=_deformed_shape,
        flops=lambda call: 2 * math.prod(call.result_shape) * math.prod(call.shape(1)[1:]),
    ),
    Operator("MaxRoiPool", shape=_pooled_shape),
    Operator("RoiAlign", shape=_aligned_shape),
]
