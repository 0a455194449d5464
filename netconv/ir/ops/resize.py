"""Resize."""

import math
from collections.abc import Sequence
from typing import Any

from netconv.ir.ops.record import Batch, Call, NotKnownError, Operator
from netconv.ir.ops.shapes import axis_of
from netconv.ir.ops.views import target_of
from netconv.ir.sizes import floats
from netconv.ir.sizes.size import size_hint
from netconv.ir.types import FLOAT32, Dimension


def _scaled(extent: Any, scale: Any) -> int:
    """Multiplies in float32, as engines do: 10 * 0.7 is then 7, where the onnx package gets 6."""
    product = floats.multiply(floats.to_float(extent, FLOAT32), floats.to_float(scale, FLOAT32))
    return floats.to_integer(floats.to_float(product, FLOAT32))


def _shape(call: Call) -> list[Sequence[Dimension]]:
    dims = list(call.dims())
    axes = [axis_of(axis, len(dims)) for axis in call.attrs.get("axes") or range(len(dims))]
    has_sizes, has_scales = (call.has(position) and call.dims(position) != (0,) for position in (3, 2))
    if has_sizes and call.attrs["keep_aspect_ratio_policy"] != "stretch":
        raise NotKnownError
    given = target_of(call, 3 if has_sizes else 2)
    if len(given) != len(axes) or (has_sizes and has_scales and call.dims(2) == (len(axes),)):
        raise ValueError("It needs either a size or a scale for each of its axes")
    for axis, target in zip(axes, given, strict=True):
        if isinstance(target, int | float) and (target < 0 or not math.isfinite(size_hint(target))):
            raise ValueError(f"{target} is no size or scale")
        if has_sizes:
            dims[axis] = target
        elif target != 1:
            is_known = isinstance(dims[axis], int) and target is not None
            dims[axis] = _scaled(dims[axis], target) if is_known else None
    return [dims]


OPERATORS = [Operator("Resize", structural=(1, 2, 3), shape=_shape, batch=Batch.RESIZE)]
