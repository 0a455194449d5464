"""Pools with a window. The global ones are reductions."""

import math

import numpy as np

from netconv.analysis.bound import Step
from netconv.base.errors import UnsupportedError
from netconv.ir.types import Shape
from netconv.ir.windows import Window
from netconv.kernels.core.formula import RESULT, argument, term
from netconv.kernels.core.problems import SPATIAL_RANK, Pool, as_volume
from netconv.kernels.core.view import View, dense_strides
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.convolution import volume_output
from netconv.runtime.compiler.lowering.operators.indexing import positions
from netconv.runtime.compiler.lowering.operators.reductions import powers, root


def _pool(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    output = volume_output(builder, step)
    window = Window.from_attributes(step.attrs, step.attrs["kernel_shape"], x.shape[2:]).with_rank(SPATIAL_RANK)
    if step.op == "LpPool":
        p = step.attrs["p"]
        builder.emit(Pool(output.of(root(p)), as_volume(powers(builder, x, p)), window, "sum"))
    elif step.op == "AveragePool":
        counts_padding = step.attrs["count_include_pad"]
        image = as_volume(x).shape[1:-1]
        rounds_up = bool(step.attrs["ceil_mode"])
        if counts_padding and _divisor_is_disputed(window, image, output.shape[1:-1], rounds_up=rounds_up):
            problem = "ONNX's reference and ONNX Runtime disagree on the divisor of this window past the padding."
            raise step.operation.error(problem, UnsupportedError)
        builder.emit(Pool(output, as_volume(x), window, "average_with_padding" if counts_padding else "average"))
    else:
        builder.emit(Pool(output, as_volume(x), window, "max"))
        if step.output(1):
            _max_positions(builder, step, as_volume(x), window)


def _divisor_is_disputed(window: Window, image: Shape, output: Shape, *, rounds_up: bool) -> bool:
    return any(
        (dilation > 1 or not rounds_up)
        and window.span(axis, output[axis]) > window.pads_before[axis] + image[axis] + window.pads_after[axis]
        for axis, dilation in enumerate(window.dilations)
    )


def _max_positions(builder: Builder, step: Step, x: View, window: Window) -> None:
    batch, *image, channels = x.shape
    strides = dense_strides(tuple(image), (2, 1, 0) if step.attrs["storage_order"] else None)
    planes = positions(batch, 0, x.rank), argument(channels), positions(channels, -1, x.rank)
    flat = term("({1} * {2} + {3}) * {4} + {0}", RESULT, *planes, argument(math.prod(image)), dtype=np.dtype(np.int64))
    builder.emit(Pool(builder.output(step.output(1)).map(as_volume).of(flat), x, window, "max_position", strides))


LOWERINGS: dict[str, Lowering] = dict.fromkeys(("AveragePool", "LpPool", "MaxPool"), _pool)
