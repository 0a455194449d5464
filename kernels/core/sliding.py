"""The arguments, launch sizes and refusals that sliding-window kernels share."""

import math
from typing import Any

import numpy as np

from netconv.ir.sizes.size import varies
from netconv.ir.types import DType
from netconv.kernels.core.formula import Output
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.problems import Conv, IntegerConv, IntegerMatMul, MatMul, Pool, Problem
from netconv.kernels.core.target import Target, ceil_div
from netconv.kernels.core.view import View

SPATIAL_AXES = "DHW"


def describe_window(builder: LaunchBuilder, problem: Conv | Pool) -> None:
    """Defines the window, and passes the image's extents and padding, which may vary.

    A depth axis that plays no part is defined too, so that the compiler drops its loops.
    """
    window = problem.window
    builder.define_each("TAPS_", SPATIAL_AXES, window.size)
    builder.define_each("STRIDE_", SPATIAL_AXES, window.strides)
    builder.define_each("DILATION_", SPATIAL_AXES, window.dilations)
    for axis, name in enumerate(SPATIAL_AXES):
        extents = (problem.x.shape[1 + axis], problem.output.shape[1 + axis], window.pads_before[axis])
        declare = builder.define_each if name == "D" and extents == (1, 1, 0) else builder.pass_each
        declare("", (f"IN_{name}", f"OUT_{name}", f"PAD_{name}"), extents)
    builder.pass_in(BATCH=problem.x.shape[0])


def launch_by_lines(
    builder: LaunchBuilder, target: Target, problem: Problem, pixels: int = 1, **context: Any
) -> Launch:
    """On a CPU a work-item takes whole lines of the output, and on a GPU one vector of channels of `pixels` pixels."""
    *outer, width, channels = problem.output.shape
    span = channels if target.family == "cpu" else builder.lanes
    pixels_each = width if target.family == "cpu" else pixels
    lines = math.prod(outer)
    lines_each = target.share(lines, width * channels)
    builder.width(channels, is_static=True)
    builder.pass_in(SPAN=span, PIXELS_EACH=pixels_each, LINES_EACH=lines_each)
    return builder.launch(
        ceil_div(channels, span), ceil_div(width, pixels_each), ceil_div(lines, lines_each), **context
    )


def packing_refusal(problem: Conv) -> str | None:
    """Returns why no kernel with packed weights can take the convolution, or None."""
    if not problem.w.is_constant and any(map(varies, problem.w.shape)):
        return "the size of its weights varies, so they cannot be packed"
    return vector_refusal(problem)


def vector_refusal(problem: Conv | MatMul) -> str | None:
    if isinstance(problem, IntegerConv | IntegerMatMul):
        suits = problem.output.suits_vectors or problem.output.keeps_integers
        return None if suits else "what is fused with it has no vector form"
    return float_refusal(problem.x if isinstance(problem, Conv) else problem.a, problem.output)


def float_refusal(x: View, output: Output) -> str | None:
    return None if x.dtype.kind == "f" and output.suits_vectors else "it computes in floating point only"


def half_arithmetic_refusal(x: View, target: Target) -> str | None:
    """Sums in half lose digits, so half precision must have been chosen: by the user, or by a float16 source."""
    if not target.multiplies_half:
        return "the device has no half arithmetic that is known to keep small numbers"
    return None if x.storage.is_narrowed else "it takes inputs that --precision fp16 stores as half"


def zeros(count: int, dtype: DType) -> View:
    """A constant row of zeros, which a tap in the padding points to."""
    return View.constant(np.zeros(count, dtype), key=("zeros", count, dtype))


def is_pointwise(problem: Conv) -> bool:
    """Whether each output pixel depends on its own input pixel alone."""
    window = problem.window
    keeps_pixels = problem.x.shape[:-1] == problem.output.shape[:-1] and not any(window.pads_before)
    return {*window.size, *window.strides} == {1} and keeps_pixels


def is_planar(problem: Conv | Pool) -> bool:
    """Whether the problem is two-dimensional, so that its depth axis plays no part."""
    window = problem.window
    return (problem.x.shape[1], problem.output.shape[1], window.size[0], window.pads_before[0]) == (1, 1, 1, 0)
