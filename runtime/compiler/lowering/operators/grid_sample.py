"""GridSample, as one expression: a weighted sum of lookups around each grid point."""

import functools
import itertools
from collections.abc import Sequence

from netconv.analysis.bound import Step
from netconv.ir.types import BOOL, FLOAT32, INT32
from netconv.kernels.core.formula import Expression, argument, literal, lookup, term
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.layout import channels_last
from netconv.runtime.compiler.lowering.operators.elementwise import apply, cast
from netconv.runtime.compiler.lowering.operators.indexing import lookup_base, total_offset

# Keys' cubic with a = -0.75, at a distance below 1 and from 1 to 2.
_NEAR = "(REAL(1.25) * {0} - REAL(2.25)) * {0} * {0} + REAL(1.0)"
_FAR = "((REAL(3.75) - REAL(0.75) * {0}) * {0} - REAL(6.0)) * {0} + REAL(3.0)"

# For each mode: how to round the coordinate, and each tap's distance from there and its weight.
_TAPS = {
    "nearest": ("rint", {0: "REAL(1.0)"}),
    "linear": ("floor", {0: "REAL(1.0) - {0}", 1: "REAL(1.0) - {0}"}),
    "cubic": ("floor", {-1: _FAR, 0: _NEAR, 1: _NEAR, 2: _FAR}),
}


def _axis_taps(
    x: View, axis: int, coordinate: Expression, mode: str, padding: str, aligned: bool
) -> list[tuple[Expression, Expression, Expression]]:
    """Returns the offset and weight of each tap along an axis, and whether the tap lies inside the image."""
    extent, stride = argument(x.shape[axis]), argument(x.strides[axis])
    # Bounded, so that any value, NaN too, makes a valid integer.
    coordinate = term("fmin(fmax({0}, -REAL(1e9)), REAL(1e9))", coordinate)
    rounding, weights = _TAPS[mode]
    origin = term(f"{rounding}({{0}})", coordinate)
    taps: list[tuple[Expression, Expression, Expression]] = []
    for distance, weight in weights.items():
        index = term(f"(int){{0}} + {distance}", origin, dtype=INT32)
        is_inside = term("{0} >= 0 && {0} < {1}", index, extent, dtype=BOOL)
        if padding == "reflection":
            period = term("max(2 * {0} - 2, 1)" if aligned else "2 * {0}", extent, dtype=INT32)
            index = term("({0} % {1} + {1}) % {1}", index, period, dtype=INT32)
            index = term(
                f"{{0}} < {{1}} ? {{0}} : {{2}} - {{0}} - {int(not aligned)}", index, extent, period, dtype=INT32
            )
        offset = term("clamp({0}, 0, {1} - 1) * {2}", index, extent, stride, dtype=INT32)
        taps.append((offset, term(weight, term(f"fabs({{0}} - {{1}} - {distance})", coordinate, origin)), is_inside))
    return taps


def sampled(
    x: View, axes: Sequence[int], coordinates: Sequence[Expression], mode: str, padding: str, *, aligned: bool = False
) -> Expression:
    """Interpolates x at the coordinates, along the given axes."""
    per_axis = [_axis_taps(x, *pair, mode, padding, aligned) for pair in zip(axes, coordinates, strict=True)]
    total: Expression = literal(0)
    for corner in itertools.product(*per_axis):
        offsets, weights, insides = zip(*corner, strict=True)
        value = cast(lookup(lookup_base(x, axes), total_offset(offsets)), FLOAT32)
        if padding == "zeros":
            is_inside = functools.reduce(lambda a, b: apply("And", a, b), insides)
            value = apply("Where", is_inside, value, literal(0), dtype=FLOAT32)
        total = term("{0} + {1} * {2}", total, value, functools.reduce(lambda a, b: apply("Mul", a, b), weights))
    return total


def _grid_sample(builder: Builder, step: Step) -> None:
    x, grid = map(builder.view, step.inputs)
    if step.attrs["mode"] not in _TAPS or step.attrs["padding_mode"] not in ("zeros", "border", "reflection"):
        raise step.operation.error("its mode or padding_mode is not one that ONNX defines.")
    if not x.size:
        raise ShapeError("an empty image cannot be sampled")
    if (grid.shape[0], grid.shape[-1]) != (x.shape[0], x.rank - 2):
        raise ShapeError(f"the grid {list(grid.shape)} does not fit the image {list(x.shape)}")
    spatial = range(2, x.rank)
    aligned = bool(step.attrs["align_corners"])
    code = (
        "({0} + REAL(1.0)) * REAL(0.5) * ({1} - 1)" if aligned else "(({0} + REAL(1.0)) * {1} - REAL(1.0)) * REAL(0.5)"
    )
    # The grid lists x before y: the last axis first.
    coordinates = [term(code, grid.at(-1, x.rank - 1 - axis).unsqueeze(1), argument(x.shape[axis])) for axis in spatial]
    value = sampled(x, spatial, coordinates, step.attrs["mode"], step.attrs["padding_mode"], aligned=aligned)
    builder.store(step.result, value, channels_last(x.rank) if x.strides[1] == 1 else None)


LOWERINGS: dict[str, Lowering] = {"GridSample": _grid_sample}
