"""Reductions, global pools, softmax and the normalizations that have no running statistics."""

from collections.abc import Callable, Sequence

from netconv.workflows.training.rules.layer import ForwardLayer, Rule
from netconv.workflows.training.tape import TapeValue


def _reduction(gradient: Callable[[TapeValue, TapeValue, TapeValue, Sequence[int]], TapeValue]) -> Rule:
    """The rule of a reduction. `gradient` takes dy and y with the reduced axes kept, then x and those axes."""

    def rule(layer: ForwardLayer) -> list[TapeValue]:
        x, dy, y = layer.x, layer.dy, layer.y
        if layer.op.startswith("Global"):
            axes = list(range(2, x.rank))
        else:
            given = layer.optional(1)
            axes = given.numbers if given else []
            if not axes and not layer.attrs["noop_with_empty_axes"]:
                axes = list(range(x.rank))
        if axes and not layer.attrs.get("keepdims", 1):
            dy, y = (value.then("Unsqueeze", axes) for value in (dy, y))
        return [gradient(dy, y, x, axes).then("Expand", x.shape())]

    return rule


def _extreme(dy: TapeValue, y: TapeValue, x: TapeValue, axes: Sequence[int]) -> TapeValue:
    winners = x.then("Equal", y).as_float()
    return winners * (dy / winners.sum(axes))


def _mean(x: TapeValue, axes: Sequence[int]) -> TapeValue:
    return x.then("ReduceMean", list(axes))


def _softmax(layer: ForwardLayer) -> list[TapeValue]:
    y, dy = layer.y, layer.dy
    return [(dy - (dy * y).sum([layer.attrs["axis"]])) * y]


def _log_softmax(layer: ForwardLayer) -> list[TapeValue]:
    return [layer.dy - layer.y.then("Exp") * layer.dy.sum([layer.attrs["axis"]])]


def _normalized(
    dy: TapeValue, x: TapeValue, axes: Sequence[int], epsilon: float, *, centers: bool = True
) -> list[TapeValue]:
    """The gradient of x, given that of its normalized value, and that value itself."""
    x = x - _mean(x, axes) if centers else x
    inverse = (_mean(x * x, axes) + epsilon).then("Sqrt").then("Reciprocal")
    unit = x * inverse
    rest = dy - unit * _mean(dy * unit, axes)
    return [(rest - _mean(dy, axes) if centers else rest) * inverse, unit]


def _layer_norm(layer: ForwardLayer) -> list[TapeValue | None]:
    x, scale, *_ = layer.inputs
    bias = layer.optional(2)
    dy = layer.dy
    axes = range(layer.attrs["axis"] % x.rank, x.rank)
    centers = layer.op == "LayerNormalization"
    dx, unit = _normalized(dy * scale, x, axes, layer.attrs["epsilon"], centers=centers)
    return [dx, (dy * unit).summed_to(scale), bias and dy.summed_to(bias)]


def _group_norm(layer: ForwardLayer) -> list[TapeValue]:
    x, scale, _ = layer.inputs
    dy = layer.dy
    groups = [0, layer.attrs.get("num_groups", 0), -1]
    others = [0, *range(2, x.rank)]
    grouped = (value.then("Reshape", groups) for value in (dy * scale.per_channel(x.rank), x))
    dx, unit = (
        value.shaped_like(x) for value in _normalized(next(grouped), next(grouped), [2], layer.attrs["epsilon"])
    )
    return [dx, (dy * unit).sum(others, keepdims=False), dy.sum(others, keepdims=False)]


def _frozen_batch_norm(layer: ForwardLayer) -> list[TapeValue]:
    x, scale, _, mean, variance = layer.inputs
    deviation = (variance + layer.attrs["epsilon"]).then("Sqrt")
    others = [0, *range(2, x.rank)]
    products = (layer.dy * (x - mean.per_channel(x.rank))).sum(others, keepdims=False)
    factor, sums, dscale = scale / deviation, layer.dy.sum(others, keepdims=False), products / deviation
    # The graph computes the mean and the variance itself if the layer keeps no running statistics.
    return [layer.dy * factor.per_channel(x.rank), dscale, sums, -(sums * factor), dscale * factor / deviation * -0.5]


def _running_sum(layer: ForwardLayer) -> list[TapeValue]:
    options = {"exclusive": layer.attrs["exclusive"], "reverse": 1 - layer.attrs["reverse"]}
    return [layer.dy.then("CumSum", layer.inputs[1], **options)]


RULES: dict[str, Rule] = {
    **dict.fromkeys(("GlobalAveragePool", "ReduceMean"), _reduction(lambda dy, y, x, _: dy * (dy.count() / x.count()))),
    **dict.fromkeys(("GlobalMaxPool", "ReduceMax", "ReduceMin"), _reduction(_extreme)),
    "ReduceL1": _reduction(lambda dy, y, x, _: x.then("Sign") * dy),
    "ReduceL2": _reduction(lambda dy, y, x, _: x * y.then("Equal", 0.0).then("Where", 0.0, dy / y)),
    "ReduceLogSum": _reduction(lambda dy, y, x, _: dy / y.then("Exp")),
    "ReduceLogSumExp": _reduction(lambda dy, y, x, _: (x - y).then("Exp") * dy),
    "ReduceSum": _reduction(lambda dy, y, x, _: dy),
    "ReduceSumSquare": _reduction(lambda dy, y, x, _: x * (dy * 2.0)),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), _group_norm),
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), _layer_norm),
    "BatchNormalization": _frozen_batch_norm,
    "CumSum": _running_sum,
    "LogSoftmax": _log_softmax,
    "Softmax": _softmax,
}
