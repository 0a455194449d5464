"""Lets a convolution or product multiply 8-bit integers, by quantizing its input and its weights. It changes results.

    W x + b  ~  Dequantize(round(W / f)) Dequantize(Quantize(f x)) + b'

f has a factor for each input channel, and b' takes up the mean error of both roundings. Nothing but the input is
rounded, so a layer's activation and its residual stay exact, and stay in its group.
"""

import numpy as np

from netconv.ir.graph import producer
from netconv.ir.node import Node, Tensor
from netconv.ir.patch import Patch
from netconv.ir.types import Array
from netconv.passes.base import Match, Pass, PassContext, Refusal, Rewrite, Stage, WithContext
from netconv.passes.numerics.calibration import Calibration
from netconv.passes.numerics.rounding import Rounded, round_weights
from netconv.passes.quantize.quantize_weights import narrowed
from netconv.passes.quantize.quantizers import is_dequantized, rounded_activation
from netconv.passes.quantize.weights import MULTIPLYING, Weights, weights_of

# Other engines store a bias as a 32-bit integer, in steps of the input's scale times the weights'.
_LARGEST_BIAS = 2.0**30
_MOST_TERMS = 2**31 // (255 * 128)  # whose sum fits 32 bits
# A convolution of floats gains no speed from narrow weights, so fewer than this are not worth rounding.
_FEW_WEIGHTS = 1 << 13
_FLOAT_ONLY = ("ConvTranspose", "DeformConv", "Einsum", "GRU", "LSTM", "RNN")


def integer_refusal(weights: Weights) -> str | None:
    """Says why these layers cannot sum integers, whatever their inputs are."""
    if weights.is_table:
        return "they are a table"
    if any(layer.attrs.get("transA") for layer in weights.layers):
        return "its input is transposed"
    if weights.terms >= _MOST_TERMS:
        return "its sums could overflow 32 bits"
    return None


def _match(context: PassContext, node: Node) -> Match:
    if node.op in _FLOAT_ONLY:
        return Refusal([node], f"{node.op} has no integer kernel")
    weights, calibration = weights_of(context.model, node), context.calibration
    if weights is None and node.op in MULTIPLYING and not is_rounded(node.inputs[1]):
        return Refusal([node], "its second operand is no float32 constant")
    if not isinstance(weights, Weights):
        return weights
    if calibration is None:
        return Refusal([node], "calibration does not look inside branches and loops")
    names = {layer.name for layer in weights.layers}
    reason = integer_refusal(weights)
    if not reason and names & context.kept_in_float:
        reason = f"{KEEP_FLOAT.name} leaves its input in float"
    elif not reason and names - calibration.scalings.keys():
        reason = "in calibration its input was always zero, empty or infinite"
    if reason is None:
        return _in_integers(context, calibration, weights)
    if weights.constant.values.size < _FEW_WEIGHTS:
        return None if node.op == "Gather" else Refusal(weights.layers, reason)
    return narrowed(context, weights, 8, f"only its weights are rounded to int8, since {reason}")


def is_rounded(weights: Tensor) -> bool:
    """Tells whether an earlier reader of the same weights has had them rounded."""
    writer = producer(weights)
    return is_dequantized(writer.inputs[0] if writer and writer.op == "Transpose" else weights)


def _in_integers(context: PassContext, calibration: Calibration, weights: Weights) -> Match:
    scalings = {layer: calibration.scalings[layer.name] for layer in weights.layers}
    first = scalings[weights.layers[0]]  # layers that share their weights have no factors
    moments = calibration.moments_of(weights.layers)
    assert moments is not None
    factors = _by_term(weights, np.ones(1, np.float32) if first.factors is None else first.factors)
    values = weights.from_matrix(weights.as_matrix(weights.constant.values) / factors[:, None])

    def rounded() -> Rounded:
        least = np.abs(weights.bias if weights.bias is not None else 0) / first.scale / _LARGEST_BIAS
        return round_weights(values, weights.channel_axis, 8, moments.scaled(factors), least)

    result = calibration.remembered(weights.layers[0], "integers", rounded)
    offsets = _by_term(weights, np.mean([calibration.offsets[layer.name] for layer in weights.layers], 0))
    shift = weights.applied(values - result.values, moments.mean * factors)
    shift += weights.applied(result.values, offsets * factors)

    def round_input(patch: Patch, layer: Node, tensor: Tensor) -> Tensor:
        return rounded_activation(context.model, patch, tensor, scalings[layer], layer.inputs[0].name)

    reason = f"its input has {'; '.join(dict.fromkeys(map(str, scalings.values())))}"
    return weights.patch(reason, result, shift, round_input)


def _by_term(weights: Weights, values: Array) -> Array:
    """Repeats each input channel's value for its taps, as [groups, terms]."""
    return np.repeat(values.ravel(), weights.groups * weights.terms // values.size).reshape(weights.groups, -1)


def _keep_float(context: PassContext, node: Node) -> Match:
    reason = context.calibration and context.calibration.sensitive.get(node.name)
    return Rewrite([node], lambda: context.kept_in_float.add(node.name), reason=reason) if reason else None


KEEP_FLOAT = Pass(
    "keep-float",
    "Keeps `quantize` from the few layers whose inputs suffer most from it.",
    Stage.ROUND,
    WithContext(_keep_float),
    default=False,
    is_requested=lambda options: options.quantize is not None,
)
QUANTIZE = Pass(
    "quantize",
    "Rounds a layer's input and weights to 8 bits, by the calibration. It changes results.",
    Stage.ROUND,
    WithContext(_match),
    default=False,
    is_requested=lambda options: options.quantize is not None,
    is_lossy=True,
)
