"""Convolutions. Their kernels compute constant inputs too."""

import math
from collections.abc import Sequence

from netconv.ir.ops.record import Batch, Call, Kind, NotKnownError, Operator
from netconv.ir.ops.shapes import slid, window_over
from netconv.ir.types import Dimension, Shape, static_shape


def _window_size(call: Call, weights: int) -> Shape:
    if (size := static_shape(call.attrs.get("kernel_shape") or call.dims(weights)[2:])) is None:
        raise NotKnownError
    if len(call.dims()) < 3 or len(call.dims(weights)) != len(call.dims()):
        raise ValueError("The input and the weights need one rank, of 3 or more")
    return size


def _transposed_shape(call: Call) -> list[Sequence[Dimension]]:
    """Infers ConvTranspose.

    With SAME padding the output is the input times the stride, without onnx's output_padding.
    """
    size = _window_size(call, 1)
    batch, _, *image = call.dims()
    channels = call.dims(1)[1]
    window = window_over(call, size, image)
    extras = call.attrs.get("output_padding") or [0] * len(size)

    def extent(axis: int, given: int) -> int:
        whole: int = window.span(axis, given) + extras[axis]
        if call.attrs["auto_pad"].startswith("SAME"):
            return min(whole, given * window.strides[axis])
        if (cut := whole - window.pads_before[axis] - window.pads_after[axis]) < 1:
            raise ValueError("Its padding leaves no output")
        return cut

    extents = call.attrs.get("output_shape", [])[-len(size) :] or [
        extent(axis, dim) if isinstance(dim, int) else None for axis, dim in enumerate(image)
    ]
    return [[batch, channels * call.attrs["group"] if isinstance(channels, int) else None, *extents]]


def convolution(name: str, weights: int = 1, kind: Kind = Kind.OTHER) -> Operator:
    def shape(call: Call) -> list[Sequence[Dimension]]:
        image = slid(call, _window_size(call, weights))
        return [[call.dims()[0], call.dims(weights)[0], *image]]

    def flops(call: Call) -> int:
        return 2 * math.prod(call.result_shape) * math.prod(call.shape(weights)[1:])

    return Operator(name, kind, shape=shape, flops=flops, second_factor=weights, batch=Batch.FIRST_AXIS)


def _transposed_flops(call: Call) -> int:
    return 2 * math.prod(call.shape()) * math.prod(call.shape(1)[1:])


OPERATORS = [
    convolution("Conv", kind=Kind.LINEAR),
    Operator("ConvTranspose", Kind.LINEAR, shape=_transposed_shape, flops=_transposed_flops, batch=Batch.FIRST_AXIS),
]
