"""netconv's own operators of the training step."""

import math

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.ops import gradients
from netconv.ir.types import Shape
from netconv.ir.windows import Window
from netconv.kernels.core.formula import Output, argument, plus, term
from netconv.kernels.core.problems import SPATIAL_RANK, ChannelSums, Pool, PoolGradient, WeightGradient, as_volume
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.convolution import convolve_transposed, volume_output
from netconv.runtime.compiler.lowering.operators.reductions import reduce_into


def _window(step: Step, size: Shape, x: Shape, dy: Shape) -> Window:
    """Returns the step's window, after checking its sizes: a file may have been edited, and the kernels trust them."""
    rank = len(x) - 2
    lengths = {"dilations": rank, "pads": 2 * rank, "strides": rank}
    if {len(size), len(dy) - 2} != {rank} or any(len(step.attrs[n]) != lengths[n] for n in lengths if n in step.attrs):
        raise ShapeError(f"its options and its inputs are not all for {rank} spatial axes")
    window = Window.from_attributes(step.attrs, size, x[2:])
    rounds_up = bool(step.attrs.get("ceil_mode"))
    if (x[0], *(window.positions(axis, n, rounds_up=rounds_up) for axis, n in enumerate(x[2:]))) != (dy[0], *dy[2:]):
        raise ShapeError(f"the gradient {list(dy)} does not fit the input {list(x)} and its options")
    return window.with_rank(SPATIAL_RANK)


def _groups(step: Step, x: Shape, w: Shape, dy: Shape) -> int:
    if (groups := int(step.attrs.get("group", 1))) < 1 or w[0] % groups or (w[0], w[1] * groups) != (dy[1], x[1]):
        raise ShapeError(f"the weights {list(w)} do not fit the input {list(x)} and the gradient {list(dy)}")
    return groups


def _data_gradient(builder: Builder, step: Step) -> None:
    dy, w = builder.view(step.inputs[0]), builder.view(step.inputs[1])
    shape = step.result.shape
    window = _window(step, w.shape[2:], shape, dy.shape)
    groups = _groups(step, shape, w.shape, dy.shape)
    convolve_transposed(builder, step, volume_output(builder, step), dy, w, window, groups)


def _weight_gradient(builder: Builder, step: Step) -> None:
    x, dy = builder.view(step.inputs[0]), builder.view(step.inputs[1])
    w = tuple(step.integers(2))
    window = _window(step, w[2:], x.shape, dy.shape)
    groups = _groups(step, x.shape, w, dy.shape)
    output = builder.output(step.result).map(lambda view: view.unsqueeze(0, SPATIAL_RANK + 2 - view.rank))
    builder.emit(WeightGradient(output, as_volume(x), as_volume(dy), window, groups))


def _pool_gradient(builder: Builder, step: Step) -> None:
    dy, x = map(builder.view, step.inputs)
    window = _window(step, tuple(step.attrs["kernel_shape"]), x.shape, dy.shape)
    dy, x = as_volume(dy), as_volume(x)
    if dy.shape[-1] != x.shape[-1]:
        raise ShapeError("the gradient has other channels than the input")
    if step.attrs["of"] == "MaxPool":
        builder.emit(Pool(Output(taps := View.empty(dy.shape)), x, window, "max_tap"))
        builder.emit(PoolGradient(volume_output(builder, step), dy, window, "max", taps))
    else:
        kind = "average_with_padding" if step.attrs.get("count_include_pad") else "average"
        builder.emit(PoolGradient(volume_output(builder, step), dy, window, kind))


def _as_rows(builder: Builder, x: View) -> View:
    return builder.reshape(x.move(1, -1), (math.prod(x.shape[2:]) * x.shape[0], x.shape[1]))


def _sums(builder: Builder, a: View, a_center: View, b: View, b_center: View) -> tuple[View, View]:
    if a.shape != b.shape or b_center.shape != a.shape[1:]:
        raise ShapeError("its inputs do not have the same channels and pixels")
    builder.emit(ChannelSums(Output(sums := View.empty((2, a.shape[1]))), a, a_center, b, b_center))
    return sums.at(0, 0), sums.at(0, 1)


def _moments(builder: Builder, step: Step) -> None:
    """Computes each channel's mean and variance.

    It sums the differences from the first pixel, since a mean far from zero would cancel the variance's digits.
    """
    if (x := _as_rows(builder, builder.view(step.inputs[0]))).shape[0] < 2:
        raise ShapeError("a batch needs at least 2 values in each channel to have statistics")
    first = builder.scratch(x.at(0, 0), x.shape[1:])
    shift, squares = (
        term("{0} / (real){1}", total, argument(x.shape[0])) for total in _sums(builder, x, first, x, first)
    )
    builder.store(step.outputs[0], plus(first, shift))
    builder.store(step.outputs[1], term("{0} < {1} * {1} ? REAL(0.0) : {0} - {1} * {1}", squares, shift))


def _channel_sums(builder: Builder, step: Step) -> None:
    dy = _as_rows(builder, builder.view(step.inputs[0]))
    zeros = View.constant(np.zeros((), np.float32)).broadcast(dy.shape[1:])
    x, mean = (
        (_as_rows(builder, builder.view(step.inputs[1])), builder.view(step.inputs[2]))
        if step.input(1)
        else (dy, zeros)
    )
    for tensor, sums in zip(step.outputs, _sums(builder, dy, zeros, x, mean), strict=False):
        builder.define(tensor, sums)


def _sum_to_shape(builder: Builder, step: Step) -> None:
    dy = builder.view(step.inputs[0])
    View.empty(step.result.shape).broadcast(dy.shape)  # raises if the shapes do not fit
    padded = (1,) * (dy.rank - len(step.result.shape)) + step.result.shape
    if axes := [axis for axis in range(dy.rank) if padded[axis] != dy.shape[axis]]:
        reduce_into(builder, builder.output(step.result), dy, axes, "sum")
    else:
        builder.define(step.result, dy.reshape(step.result.shape))


LOWERINGS: dict[str, Lowering] = {
    gradients.CHANNEL_MOMENTS: _moments,
    gradients.CHANNEL_SUMS: _channel_sums,
    gradients.DATA_GRADIENT: _data_gradient,
    gradients.POOL_GRADIENT: _pool_gradient,
    gradients.SUM_TO_SHAPE: _sum_to_shape,
    gradients.WEIGHT_GRADIENT: _weight_gradient,
}
