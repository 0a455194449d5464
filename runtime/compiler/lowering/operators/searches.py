"""The steps of NonZero, Compress, NonMaxSuppression and Unique. netconv/ir/ops/searches.py says what each gives."""

import math

import numpy as np

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.ops.searches import COORDINATES, DISTINCT, LEADING, POSITIONS, SELECTED, SUPPRESS
from netconv.ir.types import BOOL, FLOAT32, INT32, INT64
from netconv.kernels.core.formula import Expression, Output, argument, literal, term
from netconv.kernels.core.problems import Compact, Scan, Scatter, Suppress, TopK
from netconv.kernels.core.view import ShapeError, View, dense_strides
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.indexing import positions, take
from netconv.runtime.compiler.lowering.operators.reductions import reduced


def _dense(builder: Builder, tensor: BoundTensor | None) -> View:
    assert tensor is not None
    builder.define(tensor, view := View.empty(tensor.shape, tensor.dtype))
    return view


def _positions(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    found, count = (_dense(builder, tensor) for tensor in step.outputs)
    builder.emit(Compact(Output(count), builder.reshape(x, (x.size,)), found))


def _leading(builder: Builder, step: Step) -> None:
    builder.define(step.result, builder.view(step.inputs[0]).slice(0, 0, step.result.size))


def _coordinates(builder: Builder, step: Step) -> None:
    flat = builder.view(step.inputs[0])
    shape = tuple(step.integers(1))
    if len(shape) == 1:
        builder.define(step.result, flat.unsqueeze(0))
        return
    rows = builder.output(step.result).view
    for axis, (extent, stride) in enumerate(zip(shape, dense_strides(shape), strict=True)):
        builder.copy(
            term("(int){0} / {1} % {2}", flat, argument(stride), argument(extent), dtype=INT64), rows.at(0, axis)
        )


def _threshold(builder: Builder, step: Step, position: int) -> View | None:
    if (tensor := step.input(position)) and tensor.size != 1:
        raise ShapeError(f"the threshold {tensor.name!r} is not a single number")
    return builder.view(tensor).reshape(()) if tensor else None


def _suppress(builder: Builder, step: Step) -> None:
    boxes, scores = builder.view(step.inputs[0]), builder.view(step.inputs[1])
    order = View.empty(scores.shape, INT32)
    limit = _threshold(builder, step, 3) or View.constant(np.zeros((), FLOAT32))
    builder.emit(TopK(Output(order), scores, True, _threshold(builder, step, 4)))
    kept = Output(_dense(builder, step.result))
    builder.emit(Suppress(kept, boxes, order, limit, bool(step.attrs["center_point_box"])))


def _selected(builder: Builder, step: Step) -> None:
    flat, kept = builder.view(step.inputs[0]).unsqueeze(1), builder.view(step.inputs[1])
    at = term("(int){0}", flat, dtype=INT32)
    sizes = map(argument, kept.shape[1:])
    box = take(builder.reshape(kept, (kept.size,)), 0, at)
    code = "{0} == 0 ? {1} / {4} / {3} : {0} == 1 ? {1} / {4} % {3} : {2} - 1"
    builder.store(step.result, term(code, positions(3, 1, 2), at, box, *sizes, dtype=INT64), (0, 1))


def _sorted_rows(builder: Builder, rows: View) -> View:
    """Returns the rows' positions in ascending order, by a stable sort on each column from the last."""
    count, width = rows.shape
    order = builder.scratch(positions(count, 0, 1), (count,))
    columns = builder.scratch(rows, rows.shape, (1, 0))
    with builder.repeating(width) as loop:
        keys = builder.scratch(take(loop.each(columns.flip(1).move(1, 0)), 0, order), (count,))
        builder.emit(TopK(Output(moves := View.empty((count,), INT32)), keys, largest=False))
        builder.copy(builder.scratch(take(order, 0, moves), (count,)), order)
    return order


def _groups(builder: Builder, is_start: View) -> tuple[View, View, View]:
    """Returns where each group starts, how many there are, and each element's group, counted from 1."""
    starts, count = View.empty(is_start.shape, INT64), View.empty((), INT64)
    builder.emit(Compact(Output(count), is_start, starts))
    builder.emit(Scan(Output(numbers := View.empty(is_start.shape, INT32)), is_start, "sum", exclusive=False))
    return starts, count, numbers


def _unsorted(builder: Builder, values: View, order: View) -> View:
    result = View.empty(values.shape, values.dtype)
    builder.emit(Scatter(Output(result.slice(0, 0, 1).broadcast(values.shape)), values, order, 1, "{1}"))
    return result


def _distinct(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0]).move(step.attrs["axis"], 0)
    total, width = x.shape[0], math.prod(x.shape[1:])
    if not total:
        for tensor in step.outputs:
            builder.store(tensor, literal(0, INT64))
        return
    rows = builder.reshape(x, (total, width))
    own = positions(total, 0, 1)
    order = _sorted_rows(builder, rows)
    before = take(order, 0, term("max({0} - 1, 0)", own.unsqueeze(1), dtype=INT32))
    pair = take(rows, 0, order.unsqueeze(1)), take(rows, 0, before)
    differs = builder.scratch(term("{0} != {1} && ({0} == {0} || {1} == {1})", *pair, dtype=BOOL), rows.shape)
    is_new = reduced(builder, differs, [1], "max").at(1, 0)
    is_start = builder.scratch(term("{0} == 0 || {1}", own, is_new, dtype=INT32), (total,))
    starts, count, numbers = _groups(builder, is_start)

    def start(of: View, group: Expression, otherwise: int) -> Expression:
        """Looks up where a group starts. Past the count, the list is undefined, and the result is `otherwise`."""
        listed = take(of, 0, term("min({0}, {1} - 1)", group, term("(int){0}", count, dtype=INT32), dtype=INT32))
        return term("{0} < {1} ? (int){2} : {3}", group, count, listed, argument(otherwise), dtype=INT32)

    def size(group: Expression) -> Expression:
        end = start(starts, term("{0} + 1", group, dtype=INT32), total)
        return term("{0} - {1}", end, start(starts, group, total), dtype=INT64)

    group_of = _unsorted(builder, numbers, order)
    group = term("{0} - 1", group_of, dtype=INT32)
    results = take(order, 0, start(starts, own, 0)), group, size(own)
    if not step.attrs["sorted"]:
        firsts, _, ranks = _groups(builder, _unsorted(builder, is_start, order))
        first, rank = start(firsts, own, 0), take(ranks, 0, take(order, 0, start(starts, group, 0)))
        results = (
            first,
            term("{0} - 1", rank, dtype=INT32),
            size(term("{0} - 1", take(group_of, 0, first), dtype=INT32)),
        )
    for tensor, value in zip(step.outputs, (*results, count), strict=True):
        builder.store(tensor, value)


LOWERINGS: dict[str, Lowering] = {
    COORDINATES: _coordinates,
    DISTINCT: _distinct,
    LEADING: _leading,
    POSITIONS: _positions,
    SELECTED: _selected,
    SUPPRESS: _suppress,
}
