"""Finds where an ONNX source departs from its PyTorch model.

Names do not survive an export, so tensors are matched by value: a layer of the source is correct if PyTorch
computed its output too, or anything that follows from it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.pytorch import TorchModel, torch_intermediates
from netconv.workflows.validation.layers import Diagnosis
from netconv.workflows.validation.references import SourceGraph

_SAMPLE = 64
_MATCH = 1e-4  # above the rounding of a deep network, and below what a tolerance lets pass


def diagnose_export(model: Model, source: SourceGraph, torch: TorchModel, inputs: Mapping[str, Array]) -> Diagnosis:
    opening = "The export is at fault: the ONNX source itself disagrees with PyTorch"
    try:
        layer = _first_unmatched_layer(source, torch, inputs)
    except NetconvError:
        return Diagnosis("export", None, f"{opening}. To find the layer, give inputs of a batch that both take.")
    if layer is None:
        return Diagnosis("export", None, f"{opening}, though each of its layers has a match. Are the outputs in order?")
    modules = model.source_layers[layer].modules if layer in model.source_layers else ()
    where = f"layer {layer!r}" + (f" (module {modules[0]!r})" if modules else "")
    return Diagnosis("export", layer, f"{opening}, from {where} on. Do both have the same weights, in eval mode?")


def _first_unmatched_layer(source: SourceGraph, torch: TorchModel, inputs: Mapping[str, Array]) -> str | None:
    by_size = defaultdict(list)
    for values in torch_intermediates(torch, inputs):
        by_size[values.size].append(values.ravel())
    computed = set(inputs)
    for name, layer in source.producers.items():
        if computed.intersection(source.inputs[layer]):
            computed.add(name)
    computed &= source.outermost
    tensors = source.values(inputs, [name for name in source.producers if name in computed])
    # Integers are sizes and indices, which match whatever the weights are. So does a constant.
    tensors = {
        name: array for name, array in tensors.items() if array.dtype.kind == "f" and array.size and np.ptp(array)
    }
    matched: set[str] = set()
    for name, values in reversed(tensors.items()):
        if source.producers[name] not in matched and _has_match(values.ravel(), by_size[values.size]):
            matched |= source.layers_behind(name)
    return next((source.producers[name] for name in tensors if source.producers[name] not in matched), None)


def _has_match(values: Array, others: Sequence[Array]) -> bool:
    allowed = _MATCH * np.abs(values[np.isfinite(values)]).max(initial=0)
    return any(
        all(
            np.allclose(values[part], other[part], 0, allowed, equal_nan=True) for part in (slice(_SAMPLE), slice(None))
        )
        for other in others
    )
