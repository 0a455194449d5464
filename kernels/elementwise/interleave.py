"""Copies that take their elements from a few rows in turn, as a channel shuffle does."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from netconv.ir.sizes.size import found_equal, varies
from netconv.ir.types import FLOAT16, FLOAT32, NARROW_INTEGERS
from netconv.kernels.core.formula import Output, Term
from netconv.kernels.core.launch import Launch, LaunchBuilder
from netconv.kernels.core.target import Target, ceil_div, power_of_two_below
from netconv.kernels.core.view import View

MOST_INTERLEAVED = 8
INTERLEAVED_TYPES = (FLOAT16, FLOAT32, *NARROW_INTEGERS)
_FEWEST_LANES = 4


@dataclass(frozen=True, eq=False)
class Stacked(Term):
    """Views that are stacked along a new axis. The first argument counts along that axis, and picks one of the rest."""


def stacked(parts: Sequence[View], axis: int) -> Stacked:
    """Stacks views of one shape and type. All operands of the term have the shape of the whole."""
    count, inner = len(parts), parts[0].shape[axis:]
    shape = (*parts[0].shape[:axis], count, *inner)
    views = [View.counter((count,)).unsqueeze(1, len(inner)), *(part.unsqueeze(axis) for part in parts)]
    code = "".join(f"{{0}} == {k} ? {{{k + 1}}} : " for k in range(count - 1)) + f"{{{count}}}"
    return Stacked(code, tuple(view.broadcast(shape) for view in views), parts[0].dtype)


def interleaving(output: Output, target: Target) -> Launch | None:
    """Returns an interleaving launch, if the output is a copy whose short last axis goes through contiguous rows."""
    y = output.view
    if y.rank < 2 or any(map(varies, y.shape[-2:])) or y.dtype not in INTERLEAVED_TYPES or y.storage.is_narrowed:
        return None
    *outer, width, count = y.shape
    if count > MOST_INTERLEAVED or width < _FEWEST_LANES or not all(map(found_equal, y.strides[-2:], (count, 1))):
        return None
    sources = _sources(output)
    if not sources or not all(x.dtype == y.dtype and found_equal(x.strides[-1], 1) for x in sources):
        return None
    builder = LaunchBuilder("interleave", target, min(target.lanes, power_of_two_below(width)))
    rows, vectors, axes = math.prod(outer), width // builder.lanes, range(len(outer))
    vectors_each = target.share(vectors, builder.lanes * count, rows)
    spans = ceil_div(vectors, vectors_each)
    rows_each = target.share(rows, vectors_each * builder.lanes * count, spans)
    for k, x in enumerate(sources):
        builder.tensor(f"x{k}", x, axes, shifted=True)
    builder.tensor("y", y, axes, written=True, shifted=True)
    builder.pass_each("EXTENT_", axes, outer)
    builder.pass_in(WIDTH=width, SPAN=vectors_each * builder.lanes, ROWS=rows, ROWS_EACH=rows_each)
    return builder.launch(spans, ceil_div(rows, rows_each), outer=axes, count=count)


def _sources(output: Output) -> list[View]:
    """Returns the view that each index of the last axis is copied from, or nothing if the output is no such copy."""
    value, count = output.expression, output.shape[-1]
    if isinstance(value, View):
        return [value.at(-1, k) for k in range(count)]
    if not isinstance(value, Stacked):
        return []
    counter, *parts = (view for view in value.arguments if isinstance(view, View))
    if len(parts) != count or not found_equal(counter.strides[-1], 1):
        return []
    return [part.at(-1, 0) for part in parts]
