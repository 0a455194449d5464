"""Softmax and the normalizations."""

import math
from collections.abc import Sequence
from dataclasses import replace

from netconv.analysis.bound import Step
from netconv.kernels.core.formula import RESULT, Expression, Output, computed_type, literal, plus, term, times
from netconv.kernels.core.problems import Elementwise, Normalize, Reduce
from netconv.kernels.core.view import ShapeError, View
from netconv.runtime.compiler.lowering.builder import Builder, Lowering
from netconv.runtime.compiler.lowering.operators.indexing import along
from netconv.runtime.compiler.lowering.operators.reductions import mean_of, powers, reduced, root


def _softmax(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    axis = step.attrs["axis"]
    output = builder.output(step.result, x.order).map(lambda view: view.move(axis, -1))
    builder.emit(Normalize(output, x.move(axis, -1), "softmax" if step.op == "Softmax" else "log_softmax"))


def _moments(builder: Builder, x: View, axis_sets: Sequence[Sequence[int]], epsilon: float) -> tuple[View, Expression]:
    """Returns the mean and the inverse standard deviation, reducing one set of axes after the other."""

    def mean(view: View) -> View:
        for axes in axis_sets:
            view = reduced(builder, view, axes, "sum", mean_of(view, axes))
        return view

    center = mean(x)
    variance = mean(builder.scratch(term("({0} - {1}) * ({0} - {1})", x, center), x.shape))
    return center, builder.scratch(term("REAL(1.0) / sqrt({0} + {1})", variance, literal(epsilon)), variance.shape)


def _layer_norm(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    epsilon = step.attrs["epsilon"]
    axis = step.attrs["axis"] % x.rank
    value = times(RESULT, builder.view(step.inputs[1]))
    if step.input(2):
        value = plus(value, builder.view(step.input(2)))
    output = builder.output(step.result).of(value)
    shape = (*x.shape[:axis], math.prod(x.shape[axis:]))
    is_direct = all(view.try_reshape(shape) for view in output.views)
    normalized = output if is_direct else Output(View.empty(x.shape, computed_type(x.dtype)))
    rows = normalized.map(lambda view: view.reshape(shape))
    builder.emit(
        Normalize(rows, builder.reshape(x, shape), "rms" if step.op == "RMSNormalization" else "layer", epsilon)
    )
    if not is_direct:
        builder.emit(Elementwise(output.of(normalized.view)))
    if any(step.outputs[1:]):
        for tensor, moment in zip(step.outputs[1:], _moments(builder, x, [range(axis, x.rank)], epsilon), strict=False):
            if tensor:
                builder.store(tensor, moment)


def _group_norm(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    channels = x.shape[1]
    groups = step.attrs.get("num_groups", channels)
    if groups < 1 or channels % groups:
        raise ShapeError(f"{channels} channels do not make {groups} groups")
    grouped = x.split(1, groups, channels // groups)
    # Over the image first, where vectors can run along all the channels.
    axis_sets: list[Sequence[int]] = [range(3, grouped.rank)]
    if groups < channels:
        axis_sets.append([2])
    shape = (x.shape[0], groups, channels // groups, *(1,) * (x.rank - 2))
    mean, inverse = (
        builder.scratch(moment, shape, range(len(shape))).reshape((x.shape[0], channels, *shape[3:]))
        for moment in _moments(builder, grouped, axis_sets, step.attrs["epsilon"])
    )
    scale, bias = (along(builder.view(tensor), 1, x.rank) for tensor in step.inputs[1:])
    builder.store(step.result, term("({0} - {1}) * ({2} * {3}) + {4}", x, mean, inverse, scale, bias))


def _lp_norm(builder: Builder, step: Step) -> None:
    x = builder.view(step.inputs[0])
    p = step.attrs["p"]
    norm = reduced(builder, powers(builder, x, p), [step.attrs["axis"] % x.rank], "sum", root(p))
    builder.store(step.result, term("{1} == REAL(0.0) ? REAL(0.0) : {0} / {1}", x, norm))


def _lrn(builder: Builder, step: Step) -> None:
    """Sums a view whose last axis slides along the zero-padded channels."""
    x = builder.view(step.inputs[0])
    size = step.attrs["size"]
    channels = x.shape[1]
    before = (size - 1) // 2
    padded = builder.scratch(literal(0), (x.shape[0], channels + size - 1, *x.shape[2:]), x.order)
    builder.copy(term("{0} * {0}", x), padded.slice(1, before, channels))
    windows = padded.slice(1, 0, channels)
    windows = replace(windows, shape=(*x.shape, size), strides=(*windows.strides, windows.strides[1]))
    constants = (literal(step.attrs[name] / divisor) for name, divisor in (("bias", 1), ("alpha", size), ("beta", -1)))
    output = builder.output(step.result, x.order).of(term("{1} * pow({2} + {3} * {0}, {4})", RESULT, x, *constants))
    builder.emit(Reduce(output, windows, "sum"))


LOWERINGS: dict[str, Lowering] = {
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _group_norm,
    "LRN": _lrn,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "LpNormalization": _lp_norm,
    "RMSNormalization": _layer_norm,
    "Softmax": _softmax,
}
