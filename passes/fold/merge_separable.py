"""Multiplies a depthwise Conv and the pointwise Conv right after it into one dense Conv.

    W[o, c, taps] = P[o, c] * D[c, taps]        b = P b_D + b_P

That is more arithmetic, but faster on devices that run depthwise layers badly.
"""

import numpy as np
import onnx_graphsurgeon as gs

from netconv.model.graph import Model, producer
from netconv.model.types import FLOAT32
from netconv.passes.base import Match, Pass, Refusal, Rewrite, Stage
from netconv.passes.convolutions import is_depthwise, is_pointwise


def _match(model: Model, node: gs.Node) -> Match:
    depthwise = producer(node.inputs[0]) if is_pointwise(node) else None
    if depthwise is None or not is_depthwise(depthwise):
        return None
    layers = [node, depthwise]
    parameters = [tensor for layer in layers for tensor in layer.inputs[1:] if tensor.name]
    if not all(isinstance(tensor, gs.Constant) and tensor.dtype == FLOAT32 for tensor in parameters):
        return Refusal(layers, "the weights and biases are not all float32 constants")

    def apply() -> None:
        mixing = node.inputs[1].values.astype(np.float64)
        outer, inner = (sum(t.values for t in layer.inputs[2:] if t.name) for layer in layers)
        bias = (mixing.reshape(mixing.shape[:2]) * inner).sum(axis=1) + outer
        weights = mixing * depthwise.inputs[1].values[:, 0]
        model.set_constant_input(node, 1, f"{node.name}.weight", weights.astype(FLOAT32))
        model.set_constant_input(node, 2, f"{node.name}.bias", bias.astype(FLOAT32))
        node.inputs[0], node.attrs = depthwise.inputs[0], depthwise.attrs | {"group": 1}
        model.absorb(node, [depthwise])

    return Rewrite(layers, apply, depthwise.outputs)


MERGE_SEPARABLE = Pass(
    "merge-separable",
    "Multiplies a depthwise and a pointwise Conv into one dense Conv.",
    Stage.FOLD,
    _match,
    default=False,
)
