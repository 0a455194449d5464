"""Resize, an axis at a time, from tables of source positions and weights that the shapes decide."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.types import BOOL, FLOAT32, INT32, Array, DType
from netconv.kernels.core.formula import Expression, computed_type, literal, lookup, term
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.elementwise import apply, cast
from netconv.runtime.compiler.lowering.operators.indexing import along, pinned, total_offset

_TAPS_IN_A_LAUNCH = 4
_MODES = (
    "align_corners",
    "asymmetric",
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "tf_crop_and_resize",
    "tf_half_pixel_for_nn",
)
_HALF = np.float32(0.5)


@dataclass(frozen=True, eq=False)
class _Axis:
    index: int
    source: int
    target: int
    given_scale: np.float32 | None  # otherwise it follows from the sizes
    crop: tuple[np.float32, np.float32]

    @property
    def scale(self) -> np.float32:
        return np.float32(self.target) / np.float32(self.source) if self.given_scale is None else self.given_scale

    @property
    def is_idle(self) -> bool:
        return self.given_scale in (None, 1) and [*map(float, self.crop)] == [0, 1] and self.source == self.target

    def table(self, x: View, dtype: DType, compute: Callable[[], Array], *follows: int) -> View:
        return along(View.table((self.target,), dtype, compute, (self.source, *follows)), self.index, x.rank)

    def coordinates(self, mode: str) -> Array:
        """In float32, as other engines compute them: with `nearest`, a last bit can pick another pixel."""
        source, target, scale = int(self.source), int(self.target), self.scale
        x, last = np.arange(target, dtype=np.float32), np.float32(source - 1)
        steps, (start, end) = np.float32(max(target - 1, 1)), self.crop
        centered = (x + _HALF) / scale - _HALF
        shift = _HALF * source * (1 - target / (scale * source))
        cropped = start * last + x * (end - start) * last / steps if target > 1 else x + _HALF * (start + end) * last
        coordinates: dict[str, Array] = {
            "align_corners": x * last / steps,
            "asymmetric": x / scale,
            "half_pixel": centered,
            "half_pixel_symmetric": (shift + (x.astype(np.float64) + 0.5) / scale - 0.5).astype(np.float32),
            "pytorch_half_pixel": centered if target > 1 else x,
            "tf_crop_and_resize": cropped,
            "tf_half_pixel_for_nn": (x + _HALF) / scale,
        }
        return coordinates[mode]


def _resized_axes(step: Step, x: View) -> list[_Axis]:
    if not x.size:
        raise ShapeError("an empty tensor cannot be resized to one that has elements")
    axes = [axis % x.rank for axis in step.attrs.get("axes") or range(x.rank)]
    roi, sizes, policy = step.value(1), step.integers(3), step.attrs["keep_aspect_ratio_policy"]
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
        _Axis(axis, x.shape[axis], step.result.shape[axis], scale, (start, end))
        for axis, scale, (start, end) in zip(axes, scales, crops, strict=True)
    ]
    return [axis for axis in found if not axis.is_idle]


def _nearest(coordinates: Array, mode: str) -> Array:
    # A tie that float32 misses by a last bit is still a tie.
    is_tie = np.abs(coordinates - np.floor(coordinates) - 0.5) < 1e-6
    rounded = {"floor": np.floor(coordinates), "ceil": np.ceil(coordinates)}
    rounded["round_prefer_floor"] = np.where(is_tie, rounded["floor"], np.rint(coordinates))
    rounded["round_prefer_ceil"] = np.where(is_tie, rounded["ceil"], np.rint(coordinates))
    return np.asarray(rounded[mode])


def _reach(step: Step, axis: _Axis) -> tuple[int, float]:
    """The taps on either side, and how far the filter is squeezed."""
    squeeze = min(float(axis.scale), 1) if step.attrs["antialias"] else 1
    return math.ceil((2 if step.attrs["mode"] == "cubic" else 1) / squeeze), squeeze


def _filter_taps(step: Step, axis: _Axis) -> tuple[Array, Array]:
    """Source positions and their weights, as [tap, target]."""
    coordinates, (reach, squeeze) = axis.coordinates(step.attrs["coordinate_transformation_mode"]), _reach(step, axis)
    taps = np.floor(coordinates).astype(np.int64) + np.arange(1 - reach, reach + 1)[:, None]
    d, a = np.abs(taps - coordinates) * squeeze, step.attrs["cubic_coeff_a"]
    if step.attrs["mode"] == "cubic":
        weights = np.select([d <= 1, d < 2], [((a + 2) * d - (a + 3)) * d * d + 1, ((d - 5) * d + 8) * d * a - 4 * a])
    else:
        weights = np.maximum(1 - d, 0)
    if step.attrs["exclude_outside"]:
        weights *= (taps >= 0) & (taps < int(axis.source))
    totals = weights.sum(axis=0)
    return taps, weights / np.where(totals == 0, 1, totals)


def _offsets(x: View, axis: _Axis, sources: Callable[[], Array]) -> View:
    stride = x.strides[axis.index]
    return axis.table(x, INT32, lambda: np.clip(sources(), 0, int(axis.source) - 1).astype(INT32) * int(stride), stride)


def _nearest_offsets(step: Step, x: View, axis: _Axis) -> View:
    mode, rounding = step.attrs["coordinate_transformation_mode"], step.attrs["nearest_mode"]
    return _offsets(x, axis, lambda: _nearest(axis.coordinates(mode), rounding))


def _is_outside(x: View, axis: _Axis) -> View:
    def compute() -> Array:
        coordinates = axis.coordinates("tf_crop_and_resize")
        return (coordinates < 0) | (coordinates > int(axis.source) - 1)

    return axis.table(x, BOOL, compute)


def _filtered(builder: Builder, step: Step, x: View, axis: _Axis) -> Expression:
    @functools.lru_cache(1)
    def taps_at(source: int, target: int) -> tuple[Array, Array]:
        return _filter_taps(step, axis)

    def tap(number: int) -> Expression:
        offsets = _offsets(x, axis, lambda: taps_at(int(axis.source), int(axis.target))[0][number])
        weights = axis.table(x, FLOAT32, lambda: taps_at(int(axis.source), int(axis.target))[1][number])
        return term("{0} * {1}", lookup(pinned(x, [axis.index]), offsets), weights)

    shape = tuple(axis.target if index == axis.index else extent for index, extent in enumerate(x.shape))
    terms: list[Expression] = []
    for number in range(2 * _reach(step, axis)[0]):
        if len(terms) == _TAPS_IN_A_LAUNCH:
            terms = [builder.scratch(_sum(terms), shape, x.order)]
        terms.append(tap(number))
    return _sum(terms)


def _sum(terms: list[Expression]) -> Expression:
    return functools.reduce(lambda a, b: apply("Add", a, b), terms)


def _resize(builder: Builder, step: Step) -> None:
    x, mode = builder.view(step.inputs[0]), step.attrs["coordinate_transformation_mode"]
    axes, order = _resized_axes(step, x), x.order
    if axes and (mode not in _MODES or step.attrs["mode"] not in ("nearest", "linear", "cubic")):
        raise step.operation.error(f"ONNX defines no {step.attrs['mode']} resizing by {mode}.")
    value: Expression = x
    if step.attrs["mode"] == "nearest":
        offsets = [_nearest_offsets(step, x, axis) for axis in axes]
        value = lookup(pinned(x, [axis.index for axis in axes]), total_offset(offsets))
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
        value = apply("Where", _is_outside(x, axis), outside, value, dtype=value.dtype)
    builder.store(step.result, value, order)


LOWERINGS: dict[str, Lowering] = {"Resize": _resize}
