"""Finds the layers that harm the model so much in integers that their speed is not worth it."""

import math
from collections.abc import Mapping

from netconv.base.progress import Advance
from netconv.data.samples import Samples
from netconv.ir.copying import copy_model
from netconv.ir.graph import Model
from netconv.passes.manager import PassChoice, run_passes
from netconv.passes.numerics.calibration import Calibration
from netconv.passes.quantize.quantize import QUANTIZE
from netconv.workflows.calibration.harm import HarmMeter

_FEWEST_ITEMS, _MOST_ITEMS = 2, 16
_MOST_WORK = 3e12  # multiplications, if every layer needs two trials
# A layer stays in float if it does more than the least harm, and more than this price for its share of the work.
_LEAST_HARM = 0.05**2
_PRICE = 0.2


def sensitive_layers(
    model: Model, calibration: Calibration, work: Mapping[str, float], samples: Samples, advance: Advance
) -> dict[str, str]:
    """Returns why each should stay in float. It halves the list of layers for as long as a part does harm."""
    lossy = copy_model(model)
    run_passes(lossy, PassChoice({QUANTIZE.name}), [QUANTIZE], lambda *_: calibration)
    layers = [node.name for node in model.graph.nodes if node.name in calibration.scalings]
    if not layers:
        return {}
    total_work = sum(work[name] for name in layers)
    affordable = int(_MOST_WORK / (2 * len(layers) * total_work / len(samples)))
    meter = HarmMeter(model, lossy, layers, samples[: min(max(affordable, _FEWEST_ITEMS), _MOST_ITEMS)])
    limits = {name: max(_LEAST_HARM, _PRICE * work[name] / total_work) for name in layers}

    reasons = {}
    pending = [layers]
    while pending:
        names = pending.pop()
        harm = meter.harm_of(names)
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
