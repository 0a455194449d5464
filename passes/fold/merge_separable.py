"""Multiplies a depthwise Conv and the pointwise Conv right after it into one dense Conv.

    W[o, c, taps] = P[o, c] * D[c, taps]        b = P b_D + b_P

That is more arithmetic, but faster on devices that run depthwise layers badly.
"""

import numpy as np

from netconv.ir.graph import Model, optional_input, producer, values_of
from netconv.ir.node import Constant, Node
from netconv.ir.patch import Patch
from netconv.ir.types import FLOAT32
from netconv.passes.base import Match, Pass, Refusal, Stage
from netconv.passes.convolutions import is_depthwise, is_pointwise


def _match(model: Model, node: Node) -> Match:
    depthwise = producer(node.inputs[0]) if is_pointwise(node) else None
    if depthwise is None or not is_depthwise(depthwise):
        return None
    layers = [node, depthwise]
    parameters = [tensor for layer in layers for tensor in layer.inputs[1:] if tensor.name]
    if not all(isinstance(tensor, Constant) and tensor.dtype == FLOAT32 for tensor in parameters):
        return Refusal(layers, "the weights and biases are not all float32 constants")
    mixing = values_of(node.inputs[1]).astype(np.float64)
    outer, inner = (sum(values_of(tensor) for tensor in layer.inputs[2:] if tensor.name) for layer in layers)
    bias = (mixing.reshape(mixing.shape[:2]) * inner).sum(axis=1) + outer
    weights = mixing * values_of(depthwise.inputs[1])[:, 0]
    patch = Patch(layers)
    inputs = [
        depthwise.inputs[0],
        patch.constant(f"{node.name}.weight", weights.astype(FLOAT32), instead_of=node.inputs[1]),
        patch.constant(f"{node.name}.bias", bias.astype(FLOAT32), instead_of=optional_input(node, 2)),
    ]
    return patch.replace(node.outputs[0], patch.add("Conv", inputs, depthwise.attrs | {"group": 1}))


MERGE_SEPARABLE = Pass(
    "merge-separable",
    "Multiplies a depthwise and a pointwise Conv into one dense Conv.",
    Stage.FOLD,
    _match,
    default=False,
)
