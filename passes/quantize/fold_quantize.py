"""Takes the work away that stands between a layer and its QuantizeLinear.

A Relu or Clip goes where quantizing saturates at the same bounds. Then the channels' factors go into the scales and the
bias of a quantized convolution or Gemm just before.
"""

import numpy as np

from netconv.ir.graph import Model, constant_value, optional_input, producer, values_of
from netconv.ir.node import Constant, Node
from netconv.ir.ops.quantization import DEQUANTIZE
from netconv.ir.patch import Patch
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.numerics.ranges import LEVELS
from netconv.passes.quantize.quantizers import Quantizer, bounds_of


def _match(model: Model, node: Node) -> Match:
    quantizer = Quantizer.ending_at(model, node)
    before = producer(quantizer.source) if quantizer else None
    if quantizer is None or before is None or model.readers(quantizer.source) > 1:
        return None
    if before.op in ("Clip", "Relu"):
        return _without_clipping(quantizer, before)
    return _into_scales(model, quantizer, before) if before.op in ("Conv", "Gemm") else None


def _without_clipping(quantizer: Quantizer, clip: Node) -> Match:
    scaling, bounds = quantizer.scaling, bounds_of(clip)
    if bounds is None:
        return None
    factors = 1 if scaling.factors is None else scaling.factors
    low, high = (np.asarray(bound * factors / scaling.scale + scaling.zero) for bound in bounds)
    if (low > 0.25).any() or (high < LEVELS - 0.25).any():
        return None
    patch = Patch([clip, *quantizer.layers], "quantizing saturates at the same bounds")
    value = clip.inputs[0]
    for stretch in quantizer.layers[:-1]:
        value = patch.add("Mul", [value, stretch.inputs[1]], name=stretch.name)
    return quantizer.finish(patch, value)


def _into_scales(model: Model, quantizer: Quantizer, layer: Node) -> Match:
    factors, widen = quantizer.scaling.factors, producer(layer.inputs[1])
    if factors is None or widen is None or widen.op != DEQUANTIZE or model.readers(layer.inputs[1]) > 1:
        return None
    codes, scales, bias = widen.inputs[0], widen.inputs[1], optional_input(layer, 2)
    channel_axis = 0 if layer.op == "Conv" or layer.attrs.get("transB") else 1
    is_by_channel = scales.shape == (factors.size,) and widen.attrs.get("axis") == channel_axis
    if not is_by_channel or not isinstance(scales, Constant) or factors.ndim != len(codes.shape or ()) - 1:
        return None
    if bias and constant_value(bias) is None:
        return None
    patch = Patch([widen, layer, *quantizer.layers], "its scales take the factors of its channels")
    stretched = patch.constant(scales.name, scales.values * factors.ravel(), instead_of=scales)
    weights = patch.add(DEQUANTIZE, [codes, stretched, *widen.inputs[2:]], widen.attrs, name=widen.name)
    inputs = [layer.inputs[0], weights]
    if bias:
        inputs.append(patch.constant(bias.name, values_of(bias) * factors.ravel(), instead_of=bias))
    return quantizer.finish(patch, patch.add(layer.op, inputs, layer.attrs, name=layer.name))


FOLD_QUANTIZE = Pass(
    "fold-quantize",
    "Drops a Relu or Clip before a QuantizeLinear, and folds the factors of channels into the weights' scales.",
    Stage.MOVE,
    _match,
    default=False,
    is_requested=lambda options: options.quantize is not None,
)
