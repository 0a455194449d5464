"""Operators that only make a new view of their input. They launch nothing where the layout allows."""

import numpy as np

from netconv.analysis.bound import Step
from netconv.base.errors import UnsupportedError
from netconv.ir.sizes.size import clamped
from netconv.kernels.core.formula import literal
from netconv.runtime.compiler.lowering.builder import Builder, Lowering


def _reshape(builder: Builder, step: Step) -> None:
    builder.define(step.result, builder.reshape(builder.view(step.inputs[0]), step.result.shape))


def _dropout(builder: Builder, step: Step) -> None:
    if np.any(step.value(2)) and (step.input(1) is None or np.any(step.value(1))):
        raise step.operation.error("training mode is not supported.", UnsupportedError)
    builder.define(step.result, builder.view(step.inputs[0]))
    if mask := step.output(1):
        builder.store(mask, literal(True, mask.dtype))


def _transpose(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    builder.define(step.result, x.permute(step.attrs.get("perm") or range(x.rank)[::-1]))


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
