"""Resize, an axis at a time, from tables of source positions and weights that the shapes decide."""

import functools
import math
from dataclasses import dataclass

import numpy as np

from netconv.kernels.core.formula import Expression, computed_type, literal, lookup, term
from netconv.kernels.core.view import View
from netconv.model.binding import Step
from netconv.model.types import BOOL, FLOAT32, INT32, Array
from netconv.runtime.lowering.builder import Builder, Lowering
from netconv.runtime.lowering.elementwise import apply, cast
from netconv.runtime.lowering.indexing import along, pinned, total_offset

_TAPS_IN_A_LAUNCH = 4
_HALF = np.float32(0.5)


@dataclass(frozen=True)
class _Axis:
    index: int
    source: int
    target: int
    scale: np.float32
    crop: tuple[np.float32, np.float32]

    def coordinates(self, mode: str) -> Array | None:
        """In float32, as other engines compute them: with `nearest`, a last bit can pick another pixel."""
        x, last = np.arange(self.target, dtype=np.float32), np.float32(self.source - 1)
        steps, (start, end) = np.float32(max(self.target - 1, 1)), self.crop
        centered = (x + _HALF) / self.scale - _HALF
        shift = _HALF * self.source * (1 - self.target / (self.scale * self.source))
        cropped = (
            start * last + x * (end - start) * last / steps if self.target > 1 else x + _HALF * (start + end) * last
        )
        coordinates: dict[str, Array] = {
            "align_corners": x * last / steps,
            "asymmetric": x / self.scale,
            "half_pixel": centered,
            "half_pixel_symmetric": (shift + (x.astype(np.float64) + 0.5) / self.scale - 0.5).astype(np.float32),
            "pytorch_half_pixel": centered if self.target > 1 else x,
            "tf_crop_and_resize": cropped,
            "tf_half_pixel_for_nn": (x + _HALF) / self.scale,
        }
        return coordinates.get(mode)


def _resized_axes(step: Step, x: View) -> list[_Axis]:
    axes = [axis % x.rank for axis in step.attrs.get("axes") or range(x.rank)]
    roi, scales, sizes = step.value(1), step.value(2), step.integers(3)
    if sizes:
        scales = np.array(sizes, FLOAT32) / np.array([x.shape[axis] for axis in axes], FLOAT32)
        if (policy := step.attrs["keep_aspect_ratio_policy"]) != "stretch":
            scales = np.full(len(axes), np.min(scales) if policy == "not_larger" else np.max(scales))
    assert scales is not None
    if step.result.shape == x.shape:  # PyTorch and ONNX Runtime then copy, whatever the scales
        scales = np.ones(len(axes))
    is_cropping = step.attrs["coordinate_transformation_mode"] == "tf_crop_and_resize" and roi is not None and roi.size
    crops = np.asarray(roi if is_cropping else [0] * len(axes) + [1] * len(axes), np.float32).reshape(2, -1).T
    found = [
        _Axis(axis, x.shape[axis], step.result.shape[axis], np.float32(scale), (start, end))
        for axis, scale, (start, end) in zip(axes, scales, crops, strict=True)
    ]
    return [axis for axis in found if [axis.source, axis.scale, *axis.crop] != [axis.target, 1, 0, 1]]


def _nearest(coordinates: Array, mode: str) -> Array:
    # A tie that float32 misses by a last bit is still a tie.
    is_tie = np.abs(coordinates - np.floor(coordinates) - 0.5) < 1e-6
    rounded = {"floor": np.floor(coordinates), "ceil": np.ceil(coordinates)}
    rounded["round_prefer_floor"] = np.where(is_tie, rounded["floor"], np.rint(coordinates))
    rounded["round_prefer_ceil"] = np.where(is_tie, rounded["ceil"], np.rint(coordinates))
    return np.asarray(rounded[mode])


def _filter_taps(step: Step, axis: _Axis, coordinates: Array) -> tuple[Array, Array]:
    """Source positions and their weights, as [tap, target]."""
    squeeze = min(float(axis.scale), 1) if step.attrs["antialias"] else 1
    reach = math.ceil((2 if step.attrs["mode"] == "cubic" else 1) / squeeze)
    taps = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d, a = np.abs(taps - coordinates) * squeeze, step.attrs["cubic_coeff_a"]
    if step.attrs["mode"] == "cubic":
        weights = np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a])
    else:
        weights = np.maximum(1 - d, 0)
    if step.attrs["exclude_outside"]:
        weights *= (taps >= 0) & (taps < axis.source)
    totals = weights.sum(axis=0)
    return taps, weights / np.where(totals == 0, 1, totals)


def _table(x: View, axis: _Axis, values: Array) -> View:
    return along(View.constant(values), axis.index, x.rank)


def _offsets(x: View, axis: _Axis, sources: Array) -> View:
    return _table(x, axis, np.clip(sources, 0, axis.source - 1).astype(INT32) * x.strides[axis.index])


def _filtered(builder: Builder, step: Step, x: View, axis: _Axis, coordinates: Array) -> Expression:
    shape = tuple(axis.target if index == axis.index else extent for index, extent in enumerate(x.shape))
    terms: list[Expression] = []
    for sources, weights in zip(*_filter_taps(step, axis, coordinates), strict=True):
        if len(terms) == _TAPS_IN_A_LAUNCH:
            terms = [builder.scratch(_sum(terms), shape, x.order)]
        value = lookup(pinned(x, [axis.index]), _offsets(x, axis, sources))
        terms.append(term("{0} * {1}", value, _table(x, axis, weights.astype(FLOAT32))))
    return _sum(terms)


def _sum(terms: list[Expression]) -> Expression:
    return functools.reduce(lambda a, b: apply("Add", a, b), terms)


def _resize(builder: Builder, step: Step) -> None:
    x, mode = builder.view(step.inputs[0]), step.attrs["coordinate_transformation_mode"]
    axes = {}
    for axis in _resized_axes(step, x):
        if (coordinates := axis.coordinates(mode)) is None or step.attrs["mode"] not in ("nearest", "linear", "cubic"):
            raise step.operation.error(f"ONNX defines no {step.attrs['mode']} resizing by {mode}.")
        axes[axis] = coordinates
    order = x.order
    value: Expression = x
    if step.attrs["mode"] == "nearest":
        offsets = [_offsets(x, axis, _nearest(at, step.attrs["nearest_mode"])) for axis, at in axes.items()]
        value = lookup(pinned(x, [axis.index for axis in axes]), total_offset(offsets))
    elif axes:
        shape = list(x.shape)
        # The last axis first, which is the more costly one to look up, while the image is still small.
        for axis, coordinates in sorted(axes.items(), key=lambda item: -item[0].index):
            x = value if isinstance(value, View) else builder.scratch(value, tuple(shape), order)
            value = _filtered(builder, step, x, axis, coordinates)
            shape[axis.index] = axis.target
        if step.result.dtype.kind != "f":
            limits = np.iinfo(step.result.dtype)
            value = term("clamp(rint({0}), {1}, {2})", value, literal(limits.min), literal(limits.max))
    for axis, coordinates in axes.items() if mode == "tf_crop_and_resize" else ():
        is_outside = _table(x, axis, ((coordinates < 0) | (coordinates > axis.source - 1)).astype(BOOL))
        outside = cast(literal(step.attrs["extrapolation_value"]), computed_type(value.dtype))
        value = apply("Where", is_outside, outside, value, dtype=value.dtype)
    builder.store(step.result, value, order)


LOWERINGS: dict[str, Lowering] = {"Resize": _resize}
