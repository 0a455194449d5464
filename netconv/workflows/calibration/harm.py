"""Measures the harm that some layers do in a lossy form, while all others stay exact."""

from collections.abc import Collection, Sequence

import numpy as np

from netconv.data.samples import Samples
from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.types import FLOAT32, Array
from netconv.passes.quantize.weights import MULTIPLYING
from netconv.workflows.calibration.layer_switch import LayerSwitch


class HarmMeter:
    """Harm is the squared relative error of the model's last products, so that of several layers about adds up.

    The outputs themselves may be classes or chosen boxes, whose error says little.
    """

    def __init__(self, model: Model, lossy: Model, layers: Sequence[str], samples: Samples) -> None:
        last = _last_products(model)
        self._switch = LayerSwitch(model, lossy, layers, [layer.outputs[0].name for layer in last])
        self._batches = [batch for batch, _ in samples.batches()]
        self._expected = [self._switch.run(batch) for batch in self._batches]
        self._spreads = [_spread(layer, outputs) for layer, *outputs in zip(last, *self._expected, strict=True)]

    def harm_of(self, layers: Collection[str]) -> float:
        errors = np.zeros(len(self._spreads))
        for batch, expected in zip(self._batches, self._expected, strict=True):
            errors += list(map(_squared_error, expected, self._switch.run(batch, layers)))
        return float(np.nan_to_num(np.mean(errors / self._spreads), nan=np.inf))


def _last_products(model: Model) -> list[Node]:
    """Lists the products that no other follows."""
    last = []
    feeding: set[Node] = set()
    for node in reversed(model.graph.nodes):
        is_product = node.op in MULTIPLYING and node.outputs[0].dtype == FLOAT32
        if is_product and node not in feeding:
            last.append(node)
        if is_product or node in feeding:
            feeding.update(writer for tensor in node.inputs for writer in tensor.inputs)
    return last


def _spread(layer: Node, outputs: Sequence[Array]) -> float:
    """Returns the sum of squares around each channel's mean, which a large bias does not swell."""
    rows = [np.moveaxis(each, 1, -1) if layer.op == "Conv" else np.atleast_1d(each) for each in outputs]
    if len({each.shape[-1] for each in rows}) > 1:
        rows = [each.reshape(-1, 1) for each in rows]
    filled = [each.reshape(-1, each.shape[-1]) for each in rows if each.size]
    if not filled:
        return np.inf
    values = np.concatenate(filled)
    energy = np.square(values).sum(dtype=np.float64)
    return float(max(np.square(values - values.mean(0)).sum(dtype=np.float64), energy / 100)) or np.inf


def _squared_error(expected: Array, found: Array) -> float:
    """A size that depends on data may change, and then nothing can be compared."""
    return float(np.square(expected - found).sum(dtype=np.float64)) if expected.shape == found.shape else 0.0
