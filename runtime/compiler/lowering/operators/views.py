"""Operators that only make a new view of their input. They launch nothing where the layout allows."""

import numpy as np

from netconv.analysis.bound import Step
from netconv.base.errors import UnsupportedError
from netconv.ir.sizes.size import clamped
from netconv.ir.types import Shape
from netconv.kernels.core.formula import literal
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.layout import channels_last
from netconv.runtime.compiler.lowering.rearranging import Elements


def _reshape(builder: Builder, step: Step) -> None:
    result = step.result
    rearrangements = builder.rearrangements
    elements = rearrangements.postponed.get(step.data_inputs()[0]) or Elements(builder.view(step.inputs[0]))
    view = elements.value
    if isinstance(view, View) and (view.is_constant or view.try_reshape(result.shape) is not None):
        builder.define(result, builder.reshape(view, result.shape))
    elif result in rearrangements.next_step:
        rearrangements.postponed[result] = elements
    else:
        as_image = result in rearrangements.read_as_images
        builder.define(result, _copied(builder, elements, result.shape, as_image=as_image))


def _copied(builder: Builder, elements: Elements, shape: Shape, *, as_image: bool = False) -> View:
    """Copies the elements to a new tensor. An image becomes channels-last, if one copy can do that."""
    order = None
    if as_image and (split := elements.split_for(shape)):
        elements, order = split[0], channels_last(len(shape))
    copy = View.empty(shape, elements.value.dtype, order)
    builder.copy(elements.value, copy.reshape(elements.shape))
    return copy


def _dropout(builder: Builder, step: Step) -> None:
    if np.any(step.value(2)) and (step.input(1) is None or np.any(step.value(1))):
        raise step.operation.error("training mode is not supported.", UnsupportedError)
    builder.define(step.result, builder.view(step.inputs[0]))
    if mask := step.output(1):
        builder.store(mask, literal(True, mask.dtype))


def _transpose(builder: Builder, step: Step) -> None:
    (x,) = step.data_inputs()
    axes = step.attrs.get("perm") or range(len(x.shape))[::-1]
    postponed = builder.rearrangements.postponed
    if x not in postponed:
        builder.define(step.result, builder.view(x).permute(axes))
    elif elements := postponed[x].transposed(x.shape, axes):
        postponed[step.result] = elements
    else:
        builder.define(step.result, _copied(builder, postponed[x], x.shape).permute(axes))


def _expand(builder: Builder, step: Step) -> None:
    builder.define(step.result, builder.view(step.inputs[0]).broadcast(step.result.shape))


def _slice(builder: Builder, step: Step) -> None:
    view = builder.view(step.inputs[0])
    starts = step.integers(1)
    axes, steps = step.integers(3) or range(len(starts)), step.integers(4) or [1] * len(starts)
    for axis, start, stride in zip(axes, starts, steps, strict=True):
        extent = view.shape[axis]
        last_start = max(extent - 1, 0) if stride < 0 else extent
        first = clamped(start + extent if start < 0 else start, 0, last_start)
        view = view.slice(axis, first, step.result.shape[axis], stride)
    builder.define(step.result, view)


def _split(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    axis = step.attrs["axis"]
    start = 0
    for part in step.outputs:
        if part is None:
            raise step.operation.error("every output needs a name.")
        builder.define(part, x.slice(axis, start, part.shape[axis]))
        start += part.shape[axis]


LOWERINGS: dict[str, Lowering] = {
    **dict.fromkeys(("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"), _reshape),
    "Dropout": _dropout,
    "Expand": _expand,
    "Slice": _slice,
    "Split": _split,
    "Transpose": _transpose,
}
