"""Resize, an axis at a time, from tables of source positions and weights that the shapes decide."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.sizes.size import specialized
from netconv.ir.types import FLOAT32
from netconv.kernels.core.formula import Expression, computed_type, literal, lookup, term
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.elementwise import apply, cast
from netconv.runtime.compiler.lowering.operators.indexing import lookup_base, total_offset
from netconv.runtime.compiler.lowering.operators.resize_tables import COORDINATE_MODES, Axis, tables_of

_TAPS_IN_A_LAUNCH = 4


def _resized_axes(step: Step, x: View) -> list[Axis]:
    if not x.size:
        raise ShapeError("an empty tensor cannot be resized to one that has elements")
    axes = [axis % x.rank for axis in step.attrs.get("axes") or range(x.rank)]
    roi = step.value(1)
    sizes = step.integers(3)
    policy = step.attrs["keep_aspect_ratio_policy"]
    scales: Sequence[np.float32 | None] = [None] * len(axes)
    if sizes and policy != "stretch":
        ratios = np.array(sizes, FLOAT32) / np.array([x.shape[axis] for axis in axes], FLOAT32)
        scales = [ratios.min() if policy == "not_larger" else ratios.max()] * len(axes)
    elif not sizes:
        scales = list(np.asarray(step.value(2), FLOAT32))
    if step.result.shape == x.shape:  # PyTorch and ONNX Runtime then copy, whatever the scales
        scales = [None] * len(axes)
    is_cropping = step.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize" and roi is not None and roi.size
    if is_cropping and np.asarray(roi).size != 2 * len(axes):
        raise ShapeError("its roi needs a start and an end for each axis")
    crops = np.asarray(roi if is_cropping else [0] * len(axes) + [1] * len(axes), np.float32).reshape(2, -1).T
    found = [
        Axis(axis, x.shape[axis], step.result.shape[axis], scale, (start, end))
        for axis, scale, (start, end) in zip(axes, scales, crops, strict=True)
    ]
    return [axis for axis in found if not axis.is_idle]


def _filtered(builder: Builder, step: Step, x: View, axis: Axis) -> Expression:
    shape = tuple(axis.target if index == axis.index else extent for index, extent in enumerate(x.shape))
    if step.attrs["antialias"] and axis.given_scale is None:  # the sizes then decide the number of taps
        axis = replace(axis, source=specialized(axis.source), target=specialized(axis.target))
    terms: list[Expression] = []
    for tap in tables_of(builder, step.attrs, x, axis).taps():
        if len(terms) == _TAPS_IN_A_LAUNCH:
            terms = [builder.scratch(_sum(terms), shape, x.order)]
        terms.append(term("{0} * {1}", lookup(lookup_base(x, [axis.index]), tap.offset), tap.weight))
    return _sum(terms)


def _sum(terms: list[Expression]) -> Expression:
    return functools.reduce(lambda a, b: apply("Add", a, b), terms)


def _resize(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    mode = step.attrs["coordinate_transformation_mode"]
    axes = _resized_axes(step, x)
    order = x.order
    if axes and (mode not in COORDINATE_MODES or step.attrs["mode"] not in ("nearest", "linear", "cubic")):
        raise step.operation.error(f"ONNX defines no {step.attrs['mode']} resizing by {mode}.")
    value: Expression = x
    if step.attrs["mode"] == "nearest":
        offsets = [tables_of(builder, step.attrs, x, axis).nearest_offsets() for axis in axes]
        value = lookup(lookup_base(x, [axis.index for axis in axes]), total_offset(offsets))
    elif axes:
        shape = list(x.shape)
        # The last axis first, which is the more costly one to look up, while the image is still small.
        for axis in sorted(axes, key=lambda axis: -axis.index):
            x = value if isinstance(value, View) else builder.scratch(value, tuple(shape), order)
            value = _filtered(builder, step, x, axis)
            shape[axis.index] = axis.target
        if step.result.dtype.kind != "f":
            limits = np.iinfo(step.result.dtype)
            value = term("clamp(rint({0}), {1}, {2})", value, literal(limits.min), literal(limits.max))
    for axis in axes if mode == "tf_crop_and_resize" else ():
        outside = cast(literal(step.attrs["extrapolation_value"]), computed_type(value.dtype))
        value = apply("Where", tables_of(builder, step.attrs, x, axis).is_outside(), outside, value, dtype=value.dtype)
    builder.store(step.result, value, order)


LOWERINGS: dict[str, Lowering] = {"Resize": _resize}
