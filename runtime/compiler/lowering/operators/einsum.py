"""Einsum, as sums and batched matrix products of pairs of operands, from left to right."""

import math
from collections.abc import Collection, Sequence
from dataclasses import replace

from netconv.analysis.bound import Step
from netconv.ir.ops.einsum import axis_labels
from netconv.kernels.core.formula import Output
from netconv.kernels.core.view import View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.products import multiply
from netconv.runtime.compiler.lowering.operators.reductions import reduced

Labelled = tuple[View, list[str]]


def _distinct(view: View, labels: Sequence[str]) -> Labelled:
    """Takes the diagonal for a repeated label, and drops the axes of extent 1, which broadcast."""
    extents = {label: extent for label, extent in zip(labels, view.shape, strict=True) if extent != 1}
    strides = [sum(s for own, s in zip(labels, view.strides, strict=True) if own == label) for label in extents]
    return replace(view, shape=tuple(extents.values()), strides=tuple(strides)), list(extents)


def _summed(builder: Builder, operand: Labelled, needed: Collection[str]) -> Labelled:
    view, labels = operand
    axes = [axis for axis, label in enumerate(labels) if label not in needed]
    return _distinct(reduced(builder, view, axes, "sum"), labels) if axes else operand


def _contract(builder: Builder, left: Labelled, right: Labelled, needed: Collection[str]) -> Labelled:
    (a, a_labels), (b, b_labels) = (
        _summed(builder, left, {*needed, *right[1]}),
        _summed(builder, right, {*needed, *left[1]}),
    )
    extents = dict(zip(a_labels + b_labels, a.shape + b.shape, strict=True))
    batch = [label for label in a_labels if label in b_labels and label in needed]
    inner = [label for label in a_labels if label in b_labels and label not in needed]
    rows, columns = [n for n in a_labels if n not in b_labels], [n for n in b_labels if n not in a_labels]

    def shape(first: list[str], second: list[str]) -> tuple[int, ...]:
        return (
            *map(extents.__getitem__, batch),
            *(math.prod(map(extents.__getitem__, part)) for part in (first, second)),
        )

    def matrices(view: View, labels: list[str], first: list[str], second: list[str]) -> View:
        return builder.widen(
            builder.reshape(view.permute([labels.index(n) for n in batch + first + second]), shape(first, second))
        )

    a, b = matrices(a, a_labels, rows, inner), matrices(b, b_labels, inner, columns)
    product = View.empty(shape(rows, columns), a.dtype)
    multiply(builder, Output(product), a, b)
    labels = batch + rows + columns
    return product.reshape(tuple(map(extents.__getitem__, labels))), labels


def _einsum(builder: Builder, step: Step) -> None:
    views = list(map(builder.view, step.inputs))
    given, wanted = axis_labels(step.attrs["equation"], [view.rank for view in views])
    operands = list(map(_distinct, views, given))
    result = operands.pop(0)
    while operands:
        other = operands.pop(0)
        result = _contract(builder, result, other, {*wanted, *(label for _, labels in operands for label in labels)})
    view, labels = _summed(builder, result, wanted)
    view = view.permute([labels.index(label) for label in wanted if label in labels]).reshape(step.result.shape)
    builder.store(step.result, view)


LOWERINGS: dict[str, Lowering] = {"Einsum": _einsum}
