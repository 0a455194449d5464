"""The Gather and Scatter operators. An index out of range touches no memory, and fails the run."""

import functools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from netconv.analysis.bound import Step
from netconv.base.errors import UnsupportedError
from netconv.ir.sizes.size import is_equal, is_found_empty, is_less, varies
from netconv.ir.types import INT32, INT64, Shape
from netconv.kernels.core.expressions import EXPRESSIONS
from netconv.kernels.core.formula import Checked, Expression, Output, argument, literal, lookup, term
from netconv.kernels.core.problems import Scatter
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.narrow_tables import dequantized_rows, table_obstacle
from netconv.runtime.compiler.lowering.operators.elementwise import apply

_FROM_START = "{0} < 0 ? {0} + {1} : {0}"
_COMBINE = {
    "none": "{1}",
    "add": EXPRESSIONS["Add"].code,
    "mean": EXPRESSIONS["Add"].code,
    "mul": EXPRESSIONS["Mul"].code,
    "max": EXPRESSIONS["Max"].code,
    "min": EXPRESSIONS["Min"].code,
}


def along(view: View, axis: int, rank: int) -> View:
    """Lines a vector up with one of `rank` axes, so that it broadcasts along the others."""
    return view.unsqueeze(1, rank - 1 - axis % rank)


def positions(extent: int, axis: int, rank: int) -> View:
    """Returns a view of each element's own index along an axis."""
    return along(View.counter((extent,)), axis, rank)


def lookup_base(x: View, axes: Sequence[int]) -> View:
    """Returns where a lookup along the axes starts: x at their index 0. They keep an extent of 1."""
    return functools.reduce(lambda view, axis: view.slice(axis, 0, 1), axes, x)


def offset_along(x: View, axis: int, index: Expression) -> Expression:
    return term("{0} * {1}", index, argument(x.strides[axis]), dtype=INT32)


def total_offset(offsets: Sequence[Expression]) -> Expression:
    return functools.reduce(lambda a, b: apply("Add", a, b), offsets, literal(0, INT32))


def take(x: View, axis: int, index: Expression) -> Expression:
    """Reads x at an index along one axis. The index must be in range."""
    return lookup(lookup_base(x, [axis]), offset_along(x, axis, index))


def _has_nothing_to_index(extent: int, indices: int) -> bool:
    return is_less(0, indices) * is_equal(extent, 0) == 1


def checked_indices(indices: View, extent: int, otherwise: int = 0) -> Expression:
    """Returns the indices counted from the start. One that is out of range fails the run, and gives `otherwise`."""
    problem = f"an index is out of range for an axis of {'varying size' if varies(extent) else extent}"
    if _has_nothing_to_index(extent, indices.size):
        raise ShapeError(problem)
    if not indices.is_constant:
        code = f"{{0}} < -{{1}} || {{0}} >= {{1}} ? (FAIL, {otherwise}) : {_FROM_START}"
        return Checked(code, (indices, argument(extent)), INT32, f"{problem}. Check the model's inputs.")
    distinct = indices.distinct()
    values = distinct.values()
    least, most = int(values.min(initial=0)), int(values.max(initial=0))
    if values.size and (least < -extent or most >= extent):
        raise ShapeError(problem)
    if least < 0 and varies(extent):
        return term(_FROM_START, indices, argument(extent), dtype=INT32)
    shift = extent if least < 0 else 0
    from_start = distinct.derive(
        ("from start", shift), distinct.shape, lambda v: v.astype(INT32) + np.where(v < 0, shift, 0), INT32
    )
    return from_start


def _gather(builder: Builder, step: Step) -> None:
    indices = builder.view(step.inputs[1])
    if table := builder.quantized(step.inputs[0]):
        obstacle = table_obstacle(table, step.attrs["axis"] % table.values.rank)
        if obstacle is None:
            rows = checked_indices(indices.unsqueeze(indices.rank), table.values.shape[0])
            builder.store(step.result, dequantized_rows(table, rows, builder.target), range(indices.rank + 1))
            return
        builder.fall_back(obstacle)
    x = builder.view(step.inputs[0])
    axis = step.attrs["axis"] % x.rank
    if (given := step.inputs[1]) and given.is_constant and given.size == 1:
        (only,) = step.integers(1)
        extent = x.shape[axis]
        if -extent <= only < extent:
            builder.define(step.result, x.at(axis, only + extent if only < 0 else only).unsqueeze(axis, indices.rank))
            return
    index = checked_indices(indices.unsqueeze(indices.rank, x.rank - axis - 1), x.shape[axis])
    base = x.at(axis, 0).unsqueeze(axis, indices.rank)
    builder.store(step.result, lookup(base, offset_along(x, axis, index)), x.order if indices.rank == 1 else None)


def _cropped(x: View, axis: int, shape: Shape) -> View:
    """Crops x to the indices' shape, which may be smaller along the axes that they do not index."""
    if len(shape) != x.rank:
        raise ShapeError("the data and the indices differ in rank")
    for other, extent in enumerate(shape):
        if other != axis:
            if extent > x.shape[other]:
                raise ShapeError(f"the indices {list(shape)} are larger than the data {list(x.shape)}")
            x = x.slice(other, 0, extent)
    return x


def _gather_elements(builder: Builder, step: Step) -> None:
    x, indices = builder.view(step.inputs[0]), builder.view(step.inputs[1])
    axis = step.attrs["axis"] % x.rank
    index = checked_indices(indices, x.shape[axis])
    builder.store(step.result, take(_cropped(x, axis, indices.shape), axis, index))


def _tuple_indices(x: View, indices: View, first_axis: int, otherwise: int = 0) -> list[Expression]:
    """Returns an index for each axis that the tuples index, lined up in front of the axes that they leave."""
    count = indices.shape[-1]
    if first_axis + count > x.rank:
        raise ShapeError(f"index tuples of {count} do not fit the data {list(x.shape)}")
    lined_up = indices.unsqueeze(indices.rank - 1, x.rank - first_axis - count)
    return [checked_indices(lined_up.at(-1, k), x.shape[first_axis + k], otherwise) for k in range(count)]


def _tuple_base(x: View, indices: View, first_axis: int) -> View:
    base = functools.reduce(lambda view, _: view.at(first_axis, 0), range(indices.shape[-1]), x)
    return base.unsqueeze(first_axis, indices.rank - 1 - first_axis)


def _gather_nd(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    indices = builder.view(step.inputs[1])
    first = step.attrs["batch_dims"]
    parts = _tuple_indices(x, indices, first)
    offset = total_offset([offset_along(x, first + k, index) for k, index in enumerate(parts)])
    builder.store(step.result, lookup(_tuple_base(x, indices, first), offset))


def _scatter_offsets(builder: Builder, y: View, indices: dict[int, Expression], shape: Shape) -> View:
    """Computes each update's offset. Strides are never negative here, so -1 can mark an index out of range."""
    offset = total_offset([offset_along(y, axis, index) for axis, index in indices.items()])
    for index in indices.values():
        offset = term("{0} < 0 ? -1 : {1}", index, offset, dtype=INT32)
    return builder.scratch(offset, shape, range(len(shape)))


def _scatter_into(
    builder: Builder, step: Step, y: View, indices: dict[int, Expression], updates: View, combine: str
) -> None:
    if step.op == "ScatterND":
        tuples = builder.view(step.inputs[1])
        colliding = list(range(tuples.rank - 1))
        base = _tuple_base(y, tuples, 0)
        shape = tuples.shape[:-1] + base.shape[len(colliding) :]
        offsets = _scatter_offsets(builder, y, indices, tuples.shape[:-1] + (1,) * (len(shape) - len(colliding)))
    else:
        (axis,) = indices
        given = builder.view(step.inputs[1])
        colliding = [axis]
        base = lookup_base(_cropped(y, axis, given.shape), [axis])
        shape = given.shape
        offsets = _scatter_offsets(builder, y, indices, given.distinct().shape)
    order = [axis for axis in base.broadcast(shape).order if axis not in colliding] + colliding
    base, updates, offsets = (view.broadcast(shape).permute(order) for view in (base, updates, offsets))
    builder.emit(Scatter(Output(base), updates, offsets, len(colliding), combine))


def _scatter(builder: Builder, step: Step) -> None:
    x, given, updates = map(builder.view, step.inputs)
    if step.op != "ScatterND" and not -x.rank <= step.attrs["axis"] < x.rank:
        raise ShapeError(f"it has no axis {step.attrs['axis']}")
    reduction = step.attrs["reduction"]
    if reduction not in _COMBINE:
        raise step.operation.error(f"ONNX defines no reduction {reduction!r}.")
    y = builder.output(step.result, x.order).view
    builder.copy(x, y)
    if is_found_empty(given.size) and step.op != "ScatterND":
        return
    if step.op == "ScatterND":
        indices = dict(enumerate(_tuple_indices(x, given, 0, -1)))
    else:
        axis = step.attrs["axis"] % x.rank
        indices = {axis: checked_indices(given.distinct(), x.shape[axis], -1)}
    combine = "{0} || {1}" if y.dtype.kind == "b" and reduction == "add" else _COMBINE[reduction]
    _scatter_into(builder, step, y, indices, updates, combine)
    if reduction == "mean":
        counts = builder.scratch(literal(1, INT32), y.shape)
        _scatter_into(builder, step, counts, indices, View.constant(np.ones((), INT32)), _COMBINE["add"])
        total = builder.scratch(y, y.shape)
        rounding_down = "" if y.dtype.kind in "fu" else " - ({0} % {1} < 0)"
        builder.copy(term("{0} / {1}" + rounding_down, total, counts, dtype=y.dtype), y)


def _max_unpool(builder: Builder, step: Step) -> None:
    x, given = (builder.view(tensor) for tensor in step.inputs[:2])
    strides = step.attrs.get("strides", [1] * (x.rank - 2))
    pads = step.attrs.get("pads", [0] * 2 * (x.rank - 2))
    spans = enumerate(zip(x.shape[2:], strides, step.attrs["kernel_shape"], strict=True))
    shape = x.shape[:2] + tuple((n - 1) * stride + size - sum(pads[a :: x.rank - 2]) for a, (n, stride, size) in spans)
    if step.result.shape != shape:
        raise step.operation.error("engines disagree on what an output_shape of another size means.", UnsupportedError)
    y = View.empty(shape, x.dtype)
    builder.copy(literal(0, x.dtype), y)
    offsets = builder.scratch(checked_indices(given, y.size, -1), given.shape, range(given.rank))
    start = replace(y, shape=x.shape, strides=(0,) * x.rank)
    builder.emit(Scatter(Output(start), x, offsets, x.rank, _COMBINE["none"]))
    builder.store(step.result, y)


def _tensor_scatter(builder: Builder, step: Step) -> None:
    past, updates = builder.view(step.inputs[0]), builder.view(step.inputs[1])
    axis = step.attrs["axis"] % past.rank
    if not axis or past.at(axis, 0).shape != updates.at(axis, 0).shape or updates.shape[axis] > past.shape[axis]:
        raise ShapeError(f"the update {list(updates.shape)} does not fit the cache {list(past.shape)}")
    builder.copy(past, y := builder.output(step.result, past.order).view)
    starts = along(builder.view(step.input(2)), 0, 2) if step.input(2) else literal(0, INT32)
    wrap = "({0} + {1}) % {2}" if step.attrs["mode"] == "circular" else "{0} + {1}"
    place = term(wrap, starts, positions(updates.shape[axis], 1, 2), argument(y.shape[axis]), dtype=INT64)
    index = builder.scratch(place, (updates.shape[0], updates.shape[axis]))
    offsets = _scatter_offsets(builder, y, {axis: checked_indices(index, y.shape[axis], -1)}, index.shape)
    base, updates = lookup_base(y, [axis]).broadcast(updates.shape).move(axis, -1), updates.move(axis, -1)
    builder.emit(
        Scatter(Output(base), updates, offsets.unsqueeze(1, y.rank - 2).broadcast(base.shape), 1, _COMBINE["none"])
    )


def _reverse_sequence(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    axis = step.attrs["time_axis"]
    lengths = checked_indices(along(builder.view(step.inputs[1]), step.attrs["batch_axis"], x.rank), x.shape[axis] + 1)
    index = term("{0} < {1} ? {1} - 1 - {0} : {0}", positions(x.shape[axis], axis, x.rank), lengths, dtype=INT32)
    builder.store(step.result, take(x, axis, index))


LOWERINGS: dict[str, Lowering] = {
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "MaxUnpool": _max_unpool,
    "ReverseSequence": _reverse_sequence,
    "ScatterElements": _scatter,
    "ScatterND": _scatter,
    "TensorScatter": _tensor_scatter,
}
