"""Rounds the weights of convolutions, products and tables to 8 or 4 bits, behind a DequantizeLinear.

It changes results. With a calibration, the weights are rounded against the inputs that they multiply.
"""

from netconv.ir.node import Node
from netconv.ir.patch import Patch
from netconv.ir.types import SMALL_TENSOR
from netconv.passes.base import Match, Pass, PassContext, Stage, WithContext
from netconv.passes.numerics.rounding import BLOCK, Rounded, round_weights
from netconv.passes.quantize.weights import Weights, weights_of


def narrowed(context: PassContext, weights: Weights, bits: int, reason: str) -> Patch:
    values, calibration = weights.constant.values, context.calibration
    moments = calibration.moments_of(weights.layers) if calibration else None

    def rounded() -> Rounded:
        return round_weights(values, weights.channel_axis, bits, moments)

    result = calibration.remembered(weights.layers[0], f"int{bits}", rounded) if calibration else rounded()
    shift = weights.applied(values - result.values, moments.mean) if moments and weights.bias is not None else None
    return weights.patch(reason, result, shift)


def _match(context: PassContext, node: Node) -> Match:
    weights = weights_of(context.model, node, least_size=SMALL_TENSOR + 1)
    if not isinstance(weights, Weights):
        return weights
    if context.options.quantize_weights != "int4":
        return narrowed(context, weights, 8, "its weights are rounded to int8")
    if reason := _int4_refusal(context, weights):
        return narrowed(context, weights, 8, f"its weights are rounded to int8, since {reason}")
    return narrowed(context, weights, 4, "its weights are rounded to int4")


def _int4_refusal(context: PassContext, weights: Weights) -> str | None:
    names = {name for layer in weights.layers for name in context.model.source_names(layer)}
    if not names.isdisjoint(context.options.keep_int8):
        return "--keep-int8 selects it"
    if weights.constant.shape[1 - weights.channel_axis] < BLOCK:
        return "with so few inputs the scales would outweigh what four bits save"
    if weights.is_table and weights.products and not context.calibration:
        return "a table that a product shares suffers much from four bits without --calibration"
    return None


QUANTIZE_WEIGHTS = Pass(
    "quantize-weights",
    "Rounds weights to 8 or 4 bits. It changes results.",
    Stage.ROUND,
    WithContext(_match),
    default=False,
    is_requested=lambda options: options.quantize_weights is not None,
    is_lossy=True,
)
