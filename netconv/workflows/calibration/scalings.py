"""Chooses one scaling for each tensor that layers read as integers."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from netconv.ir.graph import producer
from netconv.ir.node import Tensor
from netconv.ir.types import Array
from netconv.passes.numerics.ranges import Extremes, Scaling, choose_scaling
from netconv.passes.quantize.quantize import integer_refusal
from netconv.passes.quantize.quantizers import bounds_of
from netconv.passes.quantize.weights import Weights
from netconv.workflows.calibration.statistics import InputStatistics

# A tensor's name, and how many axes follow that of its channels.
_Key = tuple[str, int]


@dataclass
class _Activation:
    tensor: Tensor
    extremes: Extremes
    pixels: Array
    energy: Array  # the sum of the squares of the weights that read each channel
    may_stretch: bool = True


def choose_scalings(found: Sequence[Weights], statistics: Mapping[str, InputStatistics]) -> dict[str, Scaling]:
    """Returns the scaling of each layer's input, by the layer's name."""
    activations: dict[_Key, _Activation] = {}
    readers: dict[_Key, list[str]] = defaultdict(list)
    for weights in (weights for weights in found if not integer_refusal(weights)):
        for layer in (layer for layer in weights.layers if layer.name in statistics):
            key = layer.inputs[0].name, len(weights.constant.shape[2:])
            extremes = statistics[layer.name].extremes
            energy = np.square(weights.as_matrix(weights.constant.values), dtype=np.float64).sum(1)
            energy = energy.reshape(extremes.low.shape[1], -1).sum(1)
            activation = activations.setdefault(
                key, _Activation(layer.inputs[0], extremes, statistics[layer.name].pixels, np.zeros_like(energy))
            )
            activation.energy += energy
            # OpenVINO 2026 misapplies factors to a signal of length 1, such as a pooled one.
            is_one_point = key[1] == 1 and (layer.inputs[0].shape or ())[-1:] == (1,)
            activation.may_stretch &= len(weights.layers) == 1 and not is_one_point
            readers[key].append(layer.name)
    scalings: dict[_Key, Scaling] = {}
    for key in reversed(activations):  # a Concat comes before its inputs, which take a part of its scaling
        if key not in scalings:
            scalings |= _with_parts(key, activations, scalings)
    return {name: scalings[key] for key, names in readers.items() for name in names}


def _with_parts(
    key: _Key, activations: Mapping[_Key, _Activation], taken: Mapping[_Key, Scaling]
) -> dict[_Key, Scaling]:
    own = activations[key]
    parts = {
        part: channels
        for name, channels in _concatenated(own.tensor, key[1], 0).items()
        if (part := (name, key[1])) in activations and part not in taken and activations[part].may_stretch
    }
    energy = own.energy.copy()
    for part, channels in parts.items():
        energy[channels] += activations[part].energy
    _, bound = bounds_of(producer(own.tensor)) or (0, np.inf)
    scaling = choose_scaling(own.extremes, own.pixels, np.sqrt(energy), bound=bound, may_stretch=own.may_stretch)
    if scaling.factors is not None:
        scaling = replace(scaling, factors=scaling.factors.reshape(-1, *[1] * key[1]))
    return {key: scaling} | {part: scaling.channels(channels.start, channels.stop) for part, channels in parts.items()}


def _concatenated(tensor: Tensor, later_axes: int, start: int) -> dict[str, slice]:
    """Finds the channels that each input of a Concat has in it, through nested ones too."""
    concat, rank = producer(tensor), len(tensor.shape or ())
    if concat is None or concat.op != "Concat" or not rank or concat.attrs["axis"] % rank != rank - 1 - later_axes:
        return {}
    parts: dict[str, slice] = {}
    for part in concat.inputs:
        size = part.shape[-1 - later_axes] if part.shape else None
        if not isinstance(size, int):
            break
        parts |= {part.name: slice(start, start + size)} | _concatenated(part, later_axes, start)
        start += size
    return parts
