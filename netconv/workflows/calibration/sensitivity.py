"""Finds the layers that harm the model so much in integers that their speed is not worth it."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from netconv.base.progress import Advance
from netconv.data.samples import Samples
from netconv.ir.copying import copy_model
from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.types import FLOAT32, Array
from netconv.passes.manager import PassChoice, run_passes
from netconv.passes.quantize.calibration import Calibration
from netconv.passes.quantize.quantize import QUANTIZE
from netconv.passes.quantize.weights import MULTIPLYING
from netconv.workflows.calibration.layer_switch import LayerSwitch

_ITEMS = 16
# Harm is the squared relative error of the last layers. A layer stays in float if it does more than the least harm,
# and more than this price for its share of the model's work.
_LEAST_HARM = 1e-3
_PRICE = 0.1


def sensitive_layers(
    model: Model, calibration: Calibration, work: Mapping[str, float], samples: Samples, advance: Advance
) -> dict[str, str]:
    """Returns why each should stay in float. It halves the list of layers for as long as a part does harm."""
    lossy = copy_model(model)
    run_passes(lossy, PassChoice({QUANTIZE.name}), [QUANTIZE], lambda *_: calibration)
    layers = [node.name for node in model.graph.nodes if node.name in calibration.scalings]
    if not layers:
        return {}
    last = _last_products(model)
    switch = LayerSwitch(model, lossy, layers, [layer.outputs[0].name for layer in last])
    batches = [batch for batch, _ in samples[:_ITEMS].batches(4)]
    expected = [switch.run(batch) for batch in batches]
    spreads = [_spread(layer, outputs) for layer, *outputs in zip(last, *expected, strict=True)]
    total_work = sum(work[name] for name in layers)
    limits = {name: max(_LEAST_HARM, _PRICE * work[name] / total_work) for name in layers}

    def harm_of(names: Sequence[str]) -> float:
        runs = (
            zip(outputs, switch.run(batch, names), strict=True)
            for batch, outputs in zip(batches, expected, strict=True)
        )
        errors = np.sum([[_squared_error(*pair) for pair in run] for run in runs], 0)
        return float(np.mean(errors / spreads))

    reasons = {}
    pending = [layers]
    while pending:
        names = pending.pop()
        harm = harm_of(names)
        if harm > min(limits[name] for name in names):
            if len(names) > 1:
                pending += [names[len(names) // 2 :], names[: len(names) // 2]]
            else:
                reasons[names[0]] = (
                    f"in integers it alone would change the results by {math.sqrt(harm):.1%}, "
                    f"and it does {work[names[0]] / total_work:.1%} of the work"
                )
        advance(1 - sum(map(len, pending)) / len(layers))
    return reasons


def _last_products(model: Model) -> list[Node]:
    """Lists the products that no other follows. The outputs may be classes or boxes, whose error says little."""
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
