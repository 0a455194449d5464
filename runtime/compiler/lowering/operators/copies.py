"""Operators that arrange copies of their inputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from netconv.analysis.bound import Step
from netconv.ir.sizes.size import maximum, minimum, size_hint, varies
from netconv.ir.types import INT32
from netconv.kernels.core.formula import Expression, argument, literal, lookup, term
from netconv.kernels.core.view import ShapeError, View
from netconv.kernels.elementwise.interleave import INTERLEAVED_TYPES, MOST_INTERLEAVED, stacked
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.indexing import (
    along,
    lookup_base,
    offset_along,
    positions,
    total_offset,
)
from netconv.runtime.compiler.lowering.rearranging import Elements

# For each mode of Pad: which of {1} elements stands at the position {0}. Only the border pays for a division.
_REPEATED = {
    "edge": "clamp({0}, 0, {1} - 1)",
    "reflect": "(uint){0} < {1} ? {0} : {1} - 1 - (int)abs((int)abs({0}) % max(2 * {1} - 2, 1) - ({1} - 1))",
    "wrap": "(uint){0} < {1} ? {0} : ({0} % {1} + {1}) % {1}",
}


def _concat(builder: Builder, step: Step) -> None:
    """Copies whatever is not already in its place, so no in-place mark can make the result wrong."""
    parts = [builder.view(tensor) for tensor in step.inputs]
    axis = step.attrs["axis"] % parts[0].rank
    if _is_interleaved_later(builder, step, parts, axis):
        builder.rearrangements.postponed[step.result] = Elements(stacked(parts, axis))
        return
    whole = builder.output(step.result, max(parts, key=lambda part: size_hint(part.size)).order).view
    start = 0
    for part in parts:
        place = whole.slice(axis, start, part.shape[axis])
        if not part.same_elements(place):
            builder.copy(part, place)
        start += part.shape[axis]


def _is_interleaved_later(builder: Builder, step: Step, parts: Sequence[View], axis: int) -> bool:
    """Tells whether the Concat would copy, only for a shuffle to copy again. That can read the parts where they lie."""
    first = parts[0]
    if len(parts) > MOST_INTERLEAVED or all(part.storage is first.storage for part in parts):
        return False
    if not builder.rearrangements.shuffles(step, (*first.shape[:axis], len(parts), *first.shape[axis:])):
        return False
    return first.dtype in INTERLEAVED_TYPES and all((p.shape, p.dtype) == (first.shape, first.dtype) for p in parts)


def _pad(builder: Builder, step: Step) -> None:
    if step.attrs["mode"] == "constant":
        _fill_border(builder, step)
    else:
        _repeat_border(builder, step)


def _repeat_border(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    amounts = step.integers(1)
    mode = step.attrs["mode"]
    if mode not in _REPEATED:
        raise step.operation.error(f"ONNX defines no mode {mode!r}.")
    offsets = {}
    for position, axis in enumerate(step.integers(3) or range(x.rank)):
        before, after = amounts[position :: len(amounts) // 2]
        if before or after:
            if max(-before, 0) >= x.shape[axis] + min(after, 0):
                raise ShapeError(f"an empty axis cannot be padded in the mode {mode}")
            offsets[axis] = _border_offsets(builder, x, axis, mode, before, after)
    builder.store(step.result, lookup(lookup_base(x, list(offsets)), total_offset(list(offsets.values()))), x.order)


def _border_offsets(builder: Builder, x: View, axis: int, mode: Any, before: int, after: int) -> Expression:
    """The offset in x that each output position reads. A negative amount crops, before the rest is padded."""
    extent, stride = x.shape[axis], x.strides[axis]
    first, end = maximum(-before, 0), extent + minimum(after, 0)
    if not any(map(varies, (extent, stride, before, after))):
        sources = np.pad(np.arange(first, end), (max(before, 0), max(after, 0)), mode)
        return along(View.constant((sources * stride).astype(INT32)), axis, x.rank)
    position = positions(before + extent + after, axis, x.rank)
    kept = term("{0} - {1}", position, argument(maximum(before, 0)), dtype=INT32)
    source = term(_REPEATED[mode], kept, argument(end - first), dtype=INT32)
    offsets = offset_along(x, axis, term("{0} + {1}", source, argument(first), dtype=INT32))
    # Along the innermost axis, each element would compute its offset again. A table is faster there.
    return builder.scratch(offsets, position.shape) if axis % x.rank == x.order[-1] else offsets


def _fill_border(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    padded = builder.output(step.result, x.order).view
    amounts = step.integers(1)
    fill = builder.operand(step.input(2)) if step.input(2) else literal(0, x.dtype)
    if isinstance(fill, View):
        fill = fill.reshape(())
    for position, axis in enumerate(step.integers(3) or range(x.rank)):
        before = amounts[position]
        extent = padded.shape[axis]
        start = min(max(before, 0), extent)
        end = max(start, min(before + x.shape[axis], extent))
        builder.copy(fill, padded.slice(axis, 0, start))
        builder.copy(fill, padded.slice(axis, end, extent - end))
        padded, x = padded.slice(axis, start, end - start), x.slice(axis, start - before, end - start)
    builder.copy(x, padded)


def _tile(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    y = builder.output(step.result, x.order).view
    for axis, repeats in reversed(list(enumerate(step.integers(1)))):
        x, y = x.unsqueeze(axis), y.split(axis, repeats, x.shape[axis])
    builder.copy(x, y)


def _move_blocks(builder: Builder, step: Step) -> None:
    """DepthToSpace and SpaceToDepth are one copy, in either direction."""
    x = builder.view(step.inputs[0])
    block = step.attrs["blocksize"]
    y = builder.output(step.result, x.order).view
    deep, wide = (x, y) if step.op == "DepthToSpace" else (y, x)
    _, channels, height, width = wide.shape
    if deep.size != wide.size:
        raise ShapeError(f"{list(x.shape)} does not divide into blocks of {block}")
    wide = wide.split(3, width // block, block).split(2, height // block, block)
    if step.attrs.get("mode", "DCR") == "DCR":
        deep = deep.split(1, block, block, channels).permute((0, 3, 4, 1, 5, 2))
    else:
        deep = deep.split(1, channels, block, block).permute((0, 1, 4, 2, 5, 3))
    if step.op == "DepthToSpace":
        builder.copy(deep, wide)
    else:
        builder.copy(wide, deep)


LOWERINGS: dict[str, Lowering] = {
    "Concat": _concat,
    "DepthToSpace": _move_blocks,
    "Pad": _pad,
    "SpaceToDepth": _move_blocks,
    "Tile": _tile,
}
