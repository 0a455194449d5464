"""Gathers the extremes and the moments of each layer's input. Their memory does not depend on the number of items."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from netconv.base.progress import Advance
from netconv.data.samples import Samples
from netconv.ir.graph import Model
from netconv.ir.node import Node
from netconv.ir.operation import fingerprint
from netconv.ir.types import Array
from netconv.ir.windows import Window
from netconv.passes.numerics.moments import Moments
from netconv.passes.numerics.ranges import Extremes
from netconv.passes.quantize.weights import Weights
from netconv.workflows.calibration.reference import float_graph, runner_of

_ROWS = 16384  # that are drawn for each layer's moments, from all items together
_ROWS_FOR_A_PIXEL = 32  # far fewer pixels are kept
_PENDING_ROWS = 512  # that are multiplied at once


@dataclass(frozen=True)
class InputStatistics:
    extremes: Extremes
    moments: Moments
    pixels: Array  # a sample, as [count, channels]
    rows: int  # how often the weights were applied

    @property
    def values(self) -> int:
        return int(self.extremes.counts.sum() * self.pixels.shape[1])


def gather_statistics(
    model: Model, found: Sequence[Weights], samples: Samples, advance: Advance
) -> dict[str, InputStatistics]:
    """Returns the statistics by the layer's name. A layer that saw no finite input but zeros has none."""
    observers: dict[Hashable, _Observer] = {}
    of_layers = {}
    for weights in found:
        for layer in weights.products:
            attrs = layer.attrs if layer.op == "Conv" else layer.attrs.get("transA")
            key = layer.inputs[0].name, fingerprint(attrs), weights.constant.shape[2:]
            if key not in observers:
                observers[key] = _Observer(layer, weights)
            of_layers[layer.name] = observers[key]
    names = list(dict.fromkeys(observer.tensor for observer in observers.values()))
    run = runner_of(*float_graph(model), names) if names else lambda inputs: []
    random = np.random.RandomState(0)
    done = 0
    for batch, places in samples.batches():
        values = dict(zip(names, run(batch), strict=True))
        for observer in observers.values():
            observer.add(values[observer.tensor], math.ceil(_ROWS * len(places) / len(samples)), random)
        done += len(places)
        advance(done / len(samples))
    results = {observer: observer.result() for observer in observers.values()}
    return {name: result for name, observer in of_layers.items() if (result := results[observer])}


class _Observer:
    """Watches one tensor, as the layers with one kind of window read it."""

    def __init__(self, layer: Node, weights: Weights) -> None:
        self.tensor = layer.inputs[0].name
        self._attrs = layer.attrs
        self._taps = weights.constant.shape[2:]
        self._groups = weights.groups
        self._extremes = Extremes.empty(weights.groups * weights.terms // math.prod(self._taps))
        self._moments = Moments.empty(weights.groups, weights.terms)
        self._pending: list[Array] = []
        self._pixels: list[Array] = []
        self._rows = 0

    def add(self, values: Array, count: int, random: np.random.RandomState) -> None:
        if not values.size:
            return
        if self._taps:
            by_channel = values.reshape(*values.shape[:2], -1)
            patches = self._patches(values)
        else:
            patches = values.T if self._attrs.get("transA") else values.reshape(-1, values.shape[-1])
            by_channel = patches.T[None]
        if not self._extremes.add(by_channel):
            return
        items, _, positions = by_channel.shape
        item, position = divmod(_drawn(items * positions, math.ceil(count / _ROWS_FOR_A_PIXEL), random), positions)
        self._pixels.append(by_channel[item, :, position])
        places = patches.shape[: -1 - len(self._taps)]
        self._rows += math.prod(places)
        rows = patches[np.unravel_index(_drawn(math.prod(places), count, random), places)]
        self._pending.append(rows.reshape(len(rows), -1))
        if sum(map(len, self._pending)) >= _PENDING_ROWS:
            self._flush()

    def _patches(self, image: Array) -> Array:
        """Returns a view of the image as [item, position..., channel, tap...]."""
        window = Window.from_attributes(self._attrs, self._taps, image.shape[2:])
        if any((*window.pads_before, *window.pads_after)):
            image = np.pad(image, [(0, 0), (0, 0), *zip(window.pads_before, window.pads_after, strict=True)])
        axes = range(len(self._taps))
        patches = sliding_window_view(image, [window.span(axis, 1) for axis in axes], tuple(range(2, image.ndim)))
        steps = (slice(None, None, step) for step in (*window.strides, *window.dilations))
        return np.moveaxis(patches[:, :, *steps], 1, len(axes) + 1)

    def _flush(self) -> None:
        if self._pending:
            rows = np.concatenate(self._pending)
            with np.errstate(all="ignore"):
                self._moments.add(np.ascontiguousarray(rows.reshape(len(rows), self._groups, -1).swapaxes(0, 1)))
            self._pending = []

    def result(self) -> InputStatistics | None:
        self._flush()
        if self._extremes.are_zero or not np.isfinite(self._moments.energy).all():
            return None
        return InputStatistics(self._extremes, self._moments, np.concatenate(self._pixels), self._rows)


def _drawn(total: int, count: int, random: np.random.RandomState) -> Array:
    return np.arange(total) if total <= count else np.sort(random.randint(total, size=count))
