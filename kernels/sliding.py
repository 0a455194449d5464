"""The parameters that every sliding-window kernel takes."""

import numpy as np

from netconv.kernels.launch import Call
from netconv.kernels.problems import Conv, Pool
from netconv.kernels.view import View
from netconv.model.types import FLOAT32

SPATIAL_AXES = "DHW"


def describe_window(call: Call, problem: Conv | Pool) -> None:
    """The window is fixed. The image, and with it SAME padding, may vary; an absent depth axis is fixed away."""
    window = problem.window
    call.fix_each("TAPS_", SPATIAL_AXES, window.size)
    call.fix_each("STRIDE_", SPATIAL_AXES, window.strides)
    call.fix_each("DILATION_", SPATIAL_AXES, window.dilations)
    for axis, name in enumerate(SPATIAL_AXES):
        extents = (problem.x.shape[1 + axis], problem.output.shape[1 + axis], window.pads_before[axis])
        declare = call.fix_each if name == "D" and extents == (1, 1, 0) else call.give_each
        declare("", (f"IN_{name}", f"OUT_{name}", f"PAD_{name}"), extents)
    call.give(BATCH=problem.x.shape[0])


def packing_refusal(problem: Conv) -> str | None:
    """What keeps a convolution from all of the fast kernels."""
    if not problem.w.is_constant:
        return "its weights are computed, so they cannot be packed ahead"
    return None if problem.x.dtype == FLOAT32 and problem.output.suits_vectors else "it computes in float32 only"


def zeros(count: int) -> View:
    """What a tap in the padding points to."""
    return View.constant(np.zeros(count, FLOAT32), key=("zeros", count))


def is_planar(problem: Conv | Pool) -> bool:
    """The depth axis plays no part."""
    window = problem.window
    return (problem.x.shape[1], problem.output.shape[1], window.size[0], window.pads_before[0]) == (1, 1, 1, 0)
