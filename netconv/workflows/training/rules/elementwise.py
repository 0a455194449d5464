"""Activations, and arithmetic that broadcasts."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

from netconv.ir.ops.elementwise import ACTIVATION_GRADIENT
from netconv.workflows.training.rules.layer import ForwardLayer, Rule
from netconv.workflows.training.tape import TapeValue

# The kernels' table has a row for each. Reading the output lets the layer stay fused with its producer.
_FROM_OUTPUT = ("Celu", "Clip", "HardSigmoid", "Relu", "Sigmoid", "Tanh")
_FROM_INPUT = ("Abs", "Elu", "Erf", "Gelu", "HardSwish", "LeakyRelu", "Mish", "Selu", "Softplus", "Softsign", "Swish")


def _activation(layer: ForwardLayer) -> list[TapeValue]:
    attrs = dict(layer.attrs)
    bounds = []
    of = f"Gelu/{attrs.pop('approximate')}" if layer.op == "Gelu" else layer.op
    if layer.op == "Clip":
        bounds = [layer.optional(1) or -math.inf, layer.optional(2) or math.inf]
    keeps_sign = layer.op == "LeakyRelu" and attrs["alpha"] >= 0
    seen = layer.y if layer.op in _FROM_OUTPUT or keeps_sign else layer.x
    return [layer.dy.then(ACTIVATION_GRADIENT, seen, *bounds, of=of, **attrs)]


def _unary(gradient: Callable[[TapeValue, TapeValue, TapeValue], TapeValue]) -> Rule:
    return lambda layer: [gradient(layer.dy, layer.x, layer.y)]


def _broadcasting(gradients: Callable[..., Sequence[TapeValue | None]]) -> Rule:
    """The rule of an operator that broadcasts. `gradients` takes dy, y and the inputs, and may give y's shape."""

    def rule(layer: ForwardLayer) -> list[TapeValue | None]:
        pairs = zip(gradients(layer.dy, layer.y, *layer.inputs), layer.inputs, strict=True)
        return [gradient and gradient.summed_to(x) for gradient, x in pairs]

    return rule


def _extreme(dy: TapeValue, y: TapeValue, *inputs: TapeValue) -> list[TapeValue]:
    """The gradients of Max and Min. Equal inputs share the gradient, as in PyTorch."""
    winners = [x.then("Equal", y).as_float() for x in inputs]
    share = dy / functools.reduce(operator.add, winners)
    return [share * winner for winner in winners]


def _power(dy: TapeValue, y: TapeValue, x: TapeValue, exponent: TapeValue) -> list[TapeValue]:
    exponent = exponent.as_float()
    logarithm = x.then("Equal", 0.0).then("Where", 0.0, x.then("Log"))
    slope = exponent.then("Equal", 0.0).then("Where", 0.0, exponent * x.then("Pow", exponent - 1.0))  # not 0 * infinity
    return [dy * slope, dy * y * logarithm]


def _leaky(dy: TapeValue, y: TapeValue, x: TapeValue, slope: TapeValue) -> list[TapeValue]:
    is_positive = x.then("Greater", 0.0)
    return [is_positive.then("Where", dy, dy * slope), is_positive.then("Where", 0.0, dy * x)]


RULES: dict[str, Rule] = {
    **dict.fromkeys((*_FROM_OUTPUT, *_FROM_INPUT, "ThresholdedRelu"), _activation),
    "Cos": _unary(lambda dy, x, y: -(x.then("Sin") * dy)),
    "Exp": _unary(lambda dy, x, y: dy * y),
    "Log": _unary(lambda dy, x, y: dy / x),
    "Neg": _unary(lambda dy, x, y: -dy),
    "Reciprocal": _unary(lambda dy, x, y: -(dy * y * y)),
    "Sin": _unary(lambda dy, x, y: x.then("Cos") * dy),
    "Sqrt": _unary(lambda dy, x, y: dy * 0.5 / y),
    **dict.fromkeys(("Add", "Sum"), _broadcasting(lambda dy, y, *inputs: [dy] * len(inputs))),
    **dict.fromkeys(("Max", "Min"), _broadcasting(_extreme)),
    "Div": _broadcasting(lambda dy, y, a, b: [dy / b, -(dy * y / b)]),
    "Mean": _broadcasting(lambda dy, y, *inputs: [dy / float(len(inputs))] * len(inputs)),
    "Mul": _broadcasting(lambda dy, y, a, b: [dy * b, dy * a]),
    "PRelu": _broadcasting(_leaky),
    "Pow": _broadcasting(_power),
    "Sub": _broadcasting(lambda dy, y, a, b: [dy, -dy]),
    "Where": _broadcasting(lambda dy, y, c, a, b: [None, c.then("Where", dy, 0.0), c.then("Where", 0.0, dy)]),
}
