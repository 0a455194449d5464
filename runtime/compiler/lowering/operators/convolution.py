"""Convolutions in one to three dimensions, all as three-dimensional channels-last problems."""

import itertools
import math

from netconv.analysis.bound import Step
from netconv.base.errors import UnsupportedError
from netconv.ir.windows import Window
from netconv.kernels.core.formula import RESULT, Output, literal
from netconv.kernels.core.problems import SPATIAL_RANK, Conv, Elementwise, IntegerConv, as_volume
from netconv.kernels.core.target import ceil_div
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.fallback import has_quantized_operand, operand_obstacle
from netconv.runtime.compiler.lowering.integer_sums import IntegerOperands, integer_obstacle, with_one_rescaling
from netconv.runtime.compiler.lowering.layout import channels_last
from netconv.runtime.compiler.lowering.operators.elementwise import apply

_MOST_PHASES = 4096


def volume_output(builder: Builder, step: Step) -> Output:
    rank = len(step.result.shape)
    if rank > SPATIAL_RANK + 2:
        raise step.operation.error(f"at most {SPATIAL_RANK} spatial dimensions are supported.", UnsupportedError)
    return builder.output(step.result, channels_last(rank)).map(as_volume)


def biased_output(builder: Builder, step: Step, position: int = 2) -> Output:
    output = volume_output(builder, step)
    if step.input(position) is None:
        return output
    bias = builder.view(step.input(position))
    if bias.shape != output.shape[-1:]:
        raise ShapeError(f"the bias {list(bias.shape)} does not fit {output.shape[-1]} channels")
    return output.of(apply("Add", RESULT, bias))


def check_weights(step: Step, x: View, w: View, channels: int) -> None:
    """Checks that the weights, which are for `channels` input channels, fit the input and the attributes."""
    groups = step.attrs["group"]
    size = tuple(step.attrs.get("kernel_shape", w.shape[2:]))
    if groups < 1 or x.shape[1] != channels or w.shape[0] % groups or size != w.shape[2:]:
        raise ShapeError(f"the weights {list(w.shape)} do not fit the input {list(x.shape)} and its options")


def _window(step: Step, x: View, w: View) -> Window:
    check_weights(step, x, w, w.shape[1] * step.attrs["group"])
    return Window.from_attributes(step.attrs, w.shape[2:], x.shape[2:]).with_rank(SPATIAL_RANK)


def convolve(builder: Builder, step: Step, output: Output, x: View, w: View) -> None:
    """Emits a convolution. x and w are in ONNX's order of axes, and the output is a volume."""
    builder.emit(Conv(output, as_volume(x), as_volume(w), _window(step, x, w), step.attrs["group"]))


def convolve_integers(builder: Builder, step: Step, output: Output, given: IntegerOperands) -> None:
    window = _window(step, given.x, given.w)
    volumes = (as_volume(given.x), as_volume(given.w))
    builder.emit(
        IntegerConv(with_one_rescaling(output), *volumes, window, step.attrs["group"], given.zero, given.largest_sum())
    )


def _conv(builder: Builder, step: Step) -> None:
    output = biased_output(builder, step)
    x, w = (builder.quantized(tensor) for tensor in step.inputs[:2])
    if x and w:
        obstacle = integer_obstacle(x, w, 0, may_wrap=False)
        if obstacle is None:
            integers = IntegerOperands.of(x, w)
            convolve_integers(builder, step, output.of(integers.scaled()), integers)
            return
    else:
        obstacle = operand_obstacle(builder, step, 0) or operand_obstacle(builder, step, 1)
    if obstacle and has_quantized_operand(step):
        builder.fall_back(obstacle)
    convolve(builder, step, output, builder.view(step.inputs[0]), builder.view(step.inputs[1]))


def _conv_transpose(builder: Builder, step: Step) -> None:
    if has_quantized_operand(step):
        builder.fall_back("ConvTranspose has no integer kernel")
    x, w = builder.view(step.inputs[0]), builder.view(step.inputs[1])
    check_weights(step, x, w, w.shape[0])
    output = biased_output(builder, step)
    window = Window.of_transposed(step.attrs, w.shape[2:], x.shape[2:], step.result.shape[2:]).with_rank(SPATIAL_RANK)
    convolve_transposed(builder, step, output, x, w, window, step.attrs["group"])


def convolve_transposed(
    builder: Builder, step: Step, output: Output, x: View, w: View, window: Window, groups: int
) -> None:
    """Emits a transposed convolution, as one plain convolution for each phase of the stride.

    Outputs that are a stride apart use the same taps, so no zeros need to be inserted.
    """
    inputs = w.shape[0] // groups
    w = as_volume(builder.reshape(w.split(0, groups, inputs).move(2, 1), (step.result.shape[1], inputs, *w.shape[2:])))
    x = as_volume(x)
    if x.strides[-1] != 1:
        x = builder.scratch(x, x.shape, range(x.rank))  # once, not for each phase
    counts = list(map(min, window.strides, output.shape[1:]))
    if math.prod(counts) > _MOST_PHASES:
        raise step.operation.error(f"its strides multiply to more than {_MOST_PHASES:,}.", UnsupportedError)
    for phases in itertools.product(*map(range, counts)):
        views = output.views
        filters = w
        dilations, pads = [], []
        for axis, phase in enumerate(phases):
            stride, dilation = window.strides[axis], window.dilations[axis]
            shift = phase + window.pads_before[axis]
            count = ceil_div(output.shape[axis + 1] - phase, stride)
            views = [view.slice(axis + 1, phase, count, stride) for view in views]
            taps = [tap for tap in range(window.size[axis]) if (shift - tap * dilation) % stride == 0]
            gap = stride // math.gcd(stride, dilation)
            last = max(taps, default=0)
            filters = filters.slice(axis + 1, last, len(taps), -gap)
            dilations.append(gap * dilation // stride)
            pads.append((last * dilation - shift) // stride)
        part = output.with_views(views)
        if filters.size:
            plain = Window(filters.shape[1:-1], (1,) * SPATIAL_RANK, tuple(dilations), tuple(pads), (0,) * SPATIAL_RANK)
            builder.emit(Conv(part, x, filters, plain, groups))
        else:
            builder.emit(Elementwise(part.of(literal(0))))


LOWERINGS: dict[str, Lowering] = {"Conv": _conv, "ConvTranspose": _conv_transpose}
