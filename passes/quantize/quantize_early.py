"""Quantize(f pick(x)) = Quantize(pick(Dequantize(Quantize(f x)))), for a MaxPool or a Concat.

So the layer before quantizes as it writes, and `keep-quantized` then leaves only integers in between.
"""

import itertools

from netconv.ir.graph import Model, producer
from netconv.ir.node import Node
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32
from netconv.passes.base import Match, Pass, Stage
from netconv.passes.numerics.ranges import Scaling
from netconv.passes.quantize.quantizers import Quantizer, is_dequantized, rounded_activation


def _match(model: Model, node: Node) -> Match:
    quantizer = Quantizer.ending_at(model, node)
    picker = producer(quantizer.source) if quantizer else None
    if quantizer is None or picker is None or model.readers(quantizer.source) > 1 or len(picker.outputs) > 1:
        return None
    scalings = input_scalings(picker, quantizer.scaling)
    if not scalings or any(map(is_dequantized, picker.inputs)):
        return None
    if picker.op == "MaxPool" and (model.readers(picker.inputs[0]) > 1 or not producer(picker.inputs[0])):
        return None  # the floats are stored anyway
    patch = Patch([picker, *quantizer.layers])
    inputs = [rounded_activation(model, patch, t, own, t.name) for t, own in zip(picker.inputs, scalings, strict=True)]
    return quantizer.finish(patch, patch.add(picker.op, inputs, picker.attrs, name=picker.name))


def input_scalings(picker: Node, scaling: Scaling) -> list[Scaling]:
    """Returns the scaling of each input that gives the result this one. It is empty if there is none."""
    if picker.op == "MaxPool":
        return [scaling] if scaling.factors is None or scaling.factors.ndim > 1 else []
    shapes = [tensor.shape or () for tensor in picker.inputs]
    if picker.op != "Concat" or not all(shapes) or picker.inputs[0].dtype != FLOAT32:
        return []
    axis = picker.attrs["axis"] % len(shapes[0])
    if scaling.factors is None or axis != len(shapes[0]) - scaling.factors.ndim:
        return [scaling] * len(shapes)
    sizes = [size for shape in shapes if isinstance(size := shape[axis], int) and size]
    ends = list(itertools.accumulate(sizes))
    return list(map(scaling.channels, [0, *ends], ends)) if len(sizes) == len(shapes) else []


QUANTIZE_EARLY = Pass(
    "quantize-early",
    "Quantizes before a MaxPool or a Concat, and not after it.",
    Stage.MOVE,
    _match,
    default=False,
    is_requested=lambda options: options.quantize is not None,
)
