"""RoiAlign, MaxRoiPool, DeformConv and Col2Im."""

import math
from dataclasses import replace

from netconv.analysis.bound import Step
from netconv.ir.types import INT32
from netconv.ir.windows import Window
from netconv.kernels.core.formula import Expression, Output, argument, literal, term
from netconv.kernels.core.problems import SPATIAL_RANK, Conv, RoiAlign, Scatter, as_volume
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.layout import channels_last
from netconv.runtime.compiler.lowering.operators.convolution import biased_output, check_weights
from netconv.runtime.compiler.lowering.operators.elementwise import cast
from netconv.runtime.compiler.lowering.operators.grid_sample import sampled
from netconv.runtime.compiler.lowering.operators.indexing import checked_indices, positions


def _roi_align(builder: Builder, step: Step) -> None:
    x, regions, images = map(builder.view, step.inputs)
    mode, transformation = step.attrs["mode"], step.attrs["coordinate_transformation_mode"]
    if mode not in ("avg", "max") or transformation not in ("half_pixel", "output_half_pixel"):
        raise step.operation.error("its mode or coordinate_transformation_mode is not one that ONNX defines.")
    scale, samples = step.attrs["spatial_scale"], max(step.attrs["sampling_ratio"], 0)
    operands = _region_operands(builder, step, x, regions, images)
    builder.emit(RoiAlign(*operands, scale, samples, transformation == "half_pixel", mode == "max"))


def _roi_pool(builder: Builder, step: Step) -> None:
    x, regions = map(builder.view, step.inputs)
    images = builder.scratch(cast(regions.at(1, 0), INT32), regions.shape[:1])
    operands = _region_operands(builder, step, x, regions.slice(1, 1, 4), images)
    builder.emit(RoiAlign(*operands, step.attrs["spatial_scale"], 0, is_centred=False, is_max=True, is_rounded=True))


def _region_operands(
    builder: Builder, step: Step, x: View, regions: View, images: View
) -> tuple[Output, View, View, View]:
    if images.shape != regions.shape[:1] or not x.size:
        raise ShapeError(f"it needs an image, and an index for each of its {regions.shape[0]} regions")
    images = builder.scratch(checked_indices(images, x.shape[0]), images.shape)
    x = x.move(1, -1)
    x = x if x.strides[-1] == 1 else builder.scratch(x, x.shape, range(4))
    return builder.output(step.result, channels_last(4)).map(lambda view: view.move(1, -1)), x, regions, images


def _deform_conv(builder: Builder, step: Step) -> None:
    """Samples each pixel's taps into its channels, and then applies a pointwise convolution."""
    x, w, shifts = (builder.view(tensor) for tensor in step.inputs[:3])
    groups, sets = step.attrs["group"], step.attrs["offset_group"]
    batch, channels, *image = x.shape
    check_weights(step, x, w, w.shape[1] * groups)
    window = Window.from_attributes(step.attrs, w.shape[2:], image)
    pixels = step.result.shape[2:]
    rank = len(image)
    if sets < 1 or channels % sets or not x.size:
        raise ShapeError(f"the image {list(x.shape)} does not make {sets} offset groups")

    def by_taps(view: View, each: int) -> View:
        """Views the offsets or the mask as [batch, pixels..., taps..., set, each]."""
        if view.shape != (batch, sets * math.prod(window.size) * each, *pixels):
            raise ShapeError(f"its offsets or mask of {list(view.shape)} do not fit its output and its weights")
        return view.move(1, -1).split(-1, sets, *window.size, each).move(1 + rank, -2)

    shape = (batch, *pixels, *window.size, sets, channels // sets)
    shifts = by_taps(shifts, rank)
    coordinates = []
    for axis in range(rank):
        pixel, tap = (positions(shape[own], own, len(shape)) for own in (1 + axis, 1 + rank + axis))
        steps = map(argument, (window.strides[axis], window.dilations[axis], window.pads_before[axis]))
        coordinates.append(term("{0} * {3} + {1} * {4} - {5} + {2}", pixel, tap, shifts.slice(-1, axis, 1), *steps))
    lined_up = x.move(1, -1).split(-1, sets, channels // sets).unsqueeze(1 + rank, rank)
    value = sampled(lined_up, range(1, 1 + rank), coordinates, "linear", "zeros")
    if step.input(4):
        value = term("{0} * {1}", value, by_taps(builder.view(step.input(4)), 1))
    columns = builder.scratch(value, shape, range(len(shape)))
    columns = columns.reshape((*shape[:-2], groups, channels // groups)).move(-2, 1 + rank)
    columns = builder.reshape(columns, (batch, *pixels, math.prod(window.size) * channels)).move(-1, 1)
    filters = builder.reshape(w.move(1, -1), (w.shape[0], math.prod(w.shape[1:]), *(1,) * rank))
    pointwise = Window.from_attributes({}, (1,) * SPATIAL_RANK, ())
    builder.emit(Conv(biased_output(builder, step, 3), as_volume(columns), as_volume(filters), pointwise, groups))


def _col_to_image(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    y = builder.output(step.result).view
    rank = len(step.integers(2))
    lengths = {"strides": rank, "dilations": rank, "pads": 2 * rank}
    if y.rank != 2 + rank or any(len(step.attrs.get(name) or [0] * n) != n for name, n in lengths.items()):
        raise ShapeError(f"its image or options are not for {rank} spatial axes")
    window = Window.from_attributes(step.attrs, step.integers(2), y.shape[2:])
    blocks = [window.positions(axis, extent) for axis, extent in enumerate(y.shape[2:])]
    if min(blocks) < 1 or math.prod(blocks) != x.shape[2]:
        raise ShapeError(f"the image has {blocks} blocks, and the input {x.shape[2]}")
    shape = (*window.size, *blocks)
    offset: Expression = literal(0, INT32)
    for axis in range(rank):
        block, tap = (positions(shape[own], own, 2 * rank) for own in (rank + axis, axis))
        steps = map(argument, (window.strides[axis], window.dilations[axis], window.pads_before[axis]))
        index = term("{0} * {2} + {1} * {3} - {4}", block, tap, *steps, dtype=INT32)
        sizes = argument(y.shape[2 + axis]), argument(y.strides[2 + axis])
        offset = term("{0} < 0 || {1} < 0 || {1} >= {2} ? -1 : {0} + {1} * {3}", offset, index, *sizes, dtype=INT32)
    builder.copy(literal(0, y.dtype), y)
    updates = x.split(2, *blocks).split(1, y.shape[1], *window.size)
    planes = replace(y, shape=updates.shape, strides=(*y.strides[:2], *(0,) * 2 * rank))
    offsets = builder.scratch(offset, shape).broadcast(updates.shape)
    builder.emit(
        Scatter(Output(planes), updates, offsets, 2 * rank, "{0} || {1}" if y.dtype.kind == "b" else "{0} + {1}")
    )


LOWERINGS: dict[str, Lowering] = {
    "Col2Im": _col_to_image,
    "DeformConv": _deform_conv,
    "MaxRoiPool": _roi_pool,
    "RoiAlign": _roi_align,
}
