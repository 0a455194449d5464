"""The relative error that each output may have."""

import math

from netconv.analysis.dependence import independent_tensors
from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.half import origins_of
from netconv.ir.operation import Operation, nested
from netconv.ir.types import NARROW_FLOATS
from netconv.passes.quantize.half_weights import halved_layers

DEFAULT_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}


def output_tolerances(model: Model, precision: str, given: float | None = None) -> dict[str, float]:
    """Each output's tolerance. One that the file computes through 16-bit floats defaults to that of fp16."""
    if given is not None and not math.isfinite(given):
        raise NetconvError(f"--tolerance must be a finite number, not {given}.")
    narrow = _computed_in_half(model)
    return {
        tensor.name: DEFAULT_TOLERANCES["fp16" if tensor.name in narrow else precision] if given is None else given
        for tensor in model.graph.outputs
    }


def _computed_in_half(model: Model) -> set[str]:
    """The tensors that are computed through 16-bit floats.

    Weights and inputs that the source stores in 16 bits do not count, since both sides read the same values.
    """
    narrow = {tensor.name for tensor in model.tensors() if tensor.dtype in NARROW_FLOATS}
    halved = set(halved_layers(model))
    widened = {layer.name for layer in model.source_layers.values() if layer.is_float16}
    if not (narrow or halved or widened):
        return set()
    independent = independent_tensors(model)
    computed: set[str] = set()
    for layer in map(Operation.of, model.graph.nodes):
        origins = {origin.name for inner in nested([layer]) for origin in origins_of(model, inner)}
        if origins & halved or not computed.isdisjoint(layer.inputs):
            computed.update(layer.outputs)
        computed |= {
            name for name in layer.outputs if name not in independent and (origins & widened or name in narrow)
        }
    return computed
