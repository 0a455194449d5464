"""Chooses the range of each channel of an activation, by the error that it would cause on unseen inputs.

QuantizeLinear gets one scale and one zero point, as integer kernels need. A factor for each channel stretches the
narrow ones before it, and the reader's weights undo that.
"""

import itertools
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from netconv.ir.operation import fingerprint
from netconv.ir.types import FLOAT32, Array

LEVELS = 255
_FOLDS = 8
_MARGINS = (0.6, 0.7, 0.85, 1, 1.12, 1.25, 1.4, 1.6, 2)
# A channel is widened until its noise is this many times the typical channel's. Tighter ranges gain little, and are
# overrun by inputs that are unlike the calibration's.
_FLOORS = (1, 1.5, 2, 4)
# A value past the range seldom comes alone, and its error does not average out as that of rounding does.
_CLIPPING_WEIGHT = 10
_FACTORS_WEIGHT = 1.25  # they cost a multiplication, and so must bring the error down by this much
_STRAY = 8  # a fold whose values are this many times the usual ones holds a stray file


@dataclass
class Extremes:
    """Each channel's lowest and highest value, in each of a few folds of the data."""

    low: Array  # [folds, channels], which is 0 at most
    high: Array
    counts: Array  # of a channel's values in each fold
    items: int = 0

    @classmethod
    def empty(cls, channels: int) -> Self:
        return cls(np.zeros((_FOLDS, channels)), np.zeros((_FOLDS, channels)), np.zeros(_FOLDS))

    def add(self, values: Array) -> bool:
        """Counts further values, which are [items, channels, positions], if they are finite. Returns whether so."""
        lows, highs = values.min(2), values.max(2)
        if not np.isfinite(lows).all() or not np.isfinite(highs).all():
            return False
        for low, high in zip(lows, highs, strict=True):
            fold = self.items % _FOLDS
            np.minimum(self.low[fold], low, out=self.low[fold])
            np.maximum(self.high[fold], high, out=self.high[fold])
            self.counts[fold] += values.shape[2]
            self.items += 1
        return True

    @property
    def are_zero(self) -> bool:
        return not self.low.any() and not self.high.any()


@dataclass(frozen=True, eq=False)
class Scaling:
    """How an activation becomes unsigned bytes: round(x * factors / scale) + zero."""

    scale: float
    zero: int
    factors: Array | None = None  # for each channel, in a shape that broadcasts

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scaling) and fingerprint(vars(self)) == fingerprint(vars(other))

    def __str__(self) -> str:
        if self.factors is None:
            return f"the scale {self.scale:.4g} and the zero point {self.zero}"
        return f"the scale {self.scale:.4g}, the zero point {self.zero} and factors up to {self.factors.max():.3g}"

    def channels(self, start: int, end: int) -> Self:
        return type(self)(self.scale, self.zero, None if self.factors is None else self.factors[start:end])

    def mean_error(self, pixels: Array) -> Array:
        """Returns what rounding takes from each channel on average, as where many small values become 0.

        Clipping does not count, since it befalls few inputs, and a correction would shift all.
        """
        steps = self.scale / (1 if self.factors is None else self.factors.ravel())
        levels = np.clip(pixels / steps, -self.zero, LEVELS - self.zero)
        return np.asarray((levels - np.rint(levels)).mean(0) * steps)


class _Choice(NamedTuple):
    zero: int
    floor: float | None  # None gives all channels one range
    margin: float


def choose_scaling(extremes: Extremes, pixels: Array, gains: Array, *, bound: float, may_stretch: bool) -> Scaling:
    """Tries ranges on the folds that they were not taken from, and returns those with the least squared error.

    `pixels` is a sample of the values, as [count, channels]. `gains` is the norm of the weights that read each
    channel. No value can exceed `bound`.
    """
    search = _Search(extremes, pixels, gains, bound)
    low, high = search.low.min(0), search.high.max(0)
    common_zero = _best_zero(low.min(keepdims=True), high.max(keepdims=True), np.ones(1))
    choices = [_Choice(common_zero, None, margin) for margin in _MARGINS]
    if len(search.low) == 1:  # a single input says little about the next
        choices = [_Choice(common_zero, None, 1.25)]
    elif may_stretch:
        zero = _best_zero(low, high, search.gains)
        choices += itertools.starmap(_Choice, itertools.product([zero], _FLOORS, _MARGINS))
    best = min(choices, key=search.error)
    steps = search.steps(low, high, best)
    scale = max(FLOAT32.type(steps.max()), np.finfo(FLOAT32).tiny)
    return Scaling(float(scale), best.zero, None if best.floor is None else (steps.max() / steps).astype(FLOAT32))


class _Search:
    def __init__(self, extremes: Extremes, pixels: Array, gains: Array, bound: float) -> None:
        sizes = np.maximum(extremes.high, -extremes.low).max(1)
        used = (sizes > 0) & (sizes <= _STRAY * np.median(sizes[sizes > 0]))
        self.low, self.high = extremes.low[used], extremes.high[used]
        self.gains = np.maximum(gains / (gains.max() or 1), 1e-6)
        self._count = extremes.counts[used].sum()
        self._bound = bound
        # Only a sample's ends can be clipped, unless a range is far too tight.
        ordered = np.sort(np.clip(pixels, self.low.min(0), self.high.max(0)), 0)
        ends = -(-len(ordered) // 32)
        self._tails = ordered[:ends], ordered[-ends:]
        self._sampled = len(ordered)
        folds = range(len(self.low))
        self._other_low = np.stack([np.delete(self.low, fold, 0).min(0, initial=0) for fold in folds])
        self._other_high = np.stack([np.delete(self.high, fold, 0).max(0, initial=0) for fold in folds])

    def steps(self, low: Array, high: Array, choice: _Choice) -> Array:
        """Returns each channel's step, for channels with these extremes along the last axis."""
        needed = _needed_steps(low, high, choice.zero)
        widest = needed.max(-1, keepdims=True)
        if choice.floor is None:
            steps = np.broadcast_to(widest, needed.shape)
        else:
            typical = np.sqrt(np.square(needed * self.gains).mean(-1, keepdims=True))
            steps = np.maximum(needed, np.minimum(choice.floor * typical / self.gains, widest))
        return np.asarray(np.minimum(choice.margin * steps, self._bound / LEVELS if choice.zero == 0 else np.inf))

    def error(self, choice: _Choice) -> float:
        steps = self.steps(self._other_low, self._other_high, choice)
        clipping = _clipping(self.low, self.high, steps, choice.zero) / self._count
        if choice.margin < 1:  # then many values may be clipped, and not only a fold's largest
            clipping = np.maximum(clipping, _clipping(*self._tails, steps.max(0), choice.zero) / self._sampled)
        errors = np.square(steps).mean(0) / 12 + _CLIPPING_WEIGHT * clipping
        return float(errors @ self.gains**2) * (1 if choice.floor is None else _FACTORS_WEIGHT)


def _clipping(low: Array, high: Array, steps: Array, zero: int) -> Array:
    """Returns each channel's sum of the squares of what its range cuts from these values."""
    above, below = high - (LEVELS - zero) * steps, -low - zero * steps
    return np.asarray(np.square(np.maximum(above, 0)).sum(0) + np.square(np.maximum(below, 0)).sum(0))


def _needed_steps(low: Array, high: Array, zero: Array | int) -> Array:
    return np.asarray(np.maximum(high / (LEVELS - zero), -low / np.maximum(zero, 1)))


def _best_zero(low: Array, high: Array, gains: Array) -> int:
    if not low.any():
        return 0
    zeros = np.arange(1, LEVELS)
    return int(zeros[(np.square(_needed_steps(low, high, zeros[:, None])) @ gains**2).argmin()])
