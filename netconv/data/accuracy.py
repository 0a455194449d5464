"""How much worse a model is than its reference, and how much of that may be the sample's noise."""

import math
from dataclasses import dataclass

import numpy as np

from netconv.ir.types import Array

_LEVEL = 0.05  # of the test, and what the interval leaves out
_Z = 1.959964  # the normal quantile for that level, on both sides
_SUM_ERROR = 1e-2  # probabilities in 16 bits sum to 1 only roughly
_LEAST_PROBABILITY = 1e-9  # one that was rounded to 0 must not make a divergence infinite
_ENOUGH_FOR_CHANCE = 100  # fewer items cannot show that a model only guesses


def is_guessing(right: int, items: int, classes: int) -> bool:
    """Whether a model that gets so many items right is no better than chance."""
    chance = 1 / classes
    lucky = items * chance + 3 * math.sqrt(items * chance * (1 - chance))
    return right == 0 or (items >= _ENOUGH_FOR_CHANCE and right <= lucky)


def are_probabilities(scores: Array) -> bool:
    """Whether each row is non-negative and sums to 1. A single column only has to lie between 0 and 1."""
    values = scores.astype(np.float64)
    if not (values >= 0).all():
        return False
    if values.shape[-1] == 1:
        return bool((values <= 1).all())
    return bool((np.abs(values.sum(-1) - 1) <= _SUM_ERROR).all())


def log_probabilities(scores: Array, *, from_probabilities: bool | None = None) -> Array:
    """Each class's log probability, along the last axis. A single column scores the second of two classes.

    By default the values show whether they are logits or probabilities. A few logits in a single column can look
    like probabilities, so a caller that knows should say.
    """
    if from_probabilities is None:
        from_probabilities = are_probabilities(scores)
    values = scores.astype(np.float64)
    if values.shape[-1] == 1:
        values = np.concatenate([1 - values if from_probabilities else np.zeros_like(values), values], -1)
    with np.errstate(invalid="ignore"):
        logits = np.log(np.maximum(values, _LEAST_PROBABILITY)) if from_probabilities else values
        shifted = logits - logits.max(-1, keepdims=True)
        result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def divergences(reference_scores: Array, scores: Array, *, from_probabilities: bool | None = None) -> Array:
    """The KL divergence of each row from the reference's, in nats. It is infinite where either row has NaN.

    The reference shows whether both are probabilities, since rounded ones need not sum to 1.
    """
    if from_probabilities is None:
        from_probabilities = are_probabilities(reference_scores)
    expected = log_probabilities(reference_scores, from_probabilities=from_probabilities)
    found = log_probabilities(scores, from_probabilities=from_probabilities)
    with np.errstate(invalid="ignore"):
        sums = np.where(np.isneginf(expected), 0, np.exp(expected) * (expected - found)).sum(-1)
    return np.where(np.isnan(sums), np.inf, np.maximum(sums, 0))


@dataclass(frozen=True)
class Drop:
    """How much a score per item falls from the reference to the model, both measured on the same items.

    It keeps sums only. Add the drops of batches with `+`, starting from `Drop()`.
    """

    items: int = 0
    worse: int = 0  # the items on which the model scores lower
    better: int = 0
    total: float = 0.0
    squares: float = 0.0
    largest: float = 0.0  # in size

    @classmethod
    def of(cls, differences: Array) -> "Drop":
        """Takes each item's score for the reference minus that for the model. For hits, that is 1, 0 or -1."""
        values = np.asarray(differences, np.float64).ravel()
        return cls(
            items=len(values),
            worse=int(np.count_nonzero(values > 0)),
            better=int(np.count_nonzero(values < 0)),
            total=float(values.sum()),
            squares=float(np.square(values).sum()),
            largest=float(np.abs(values).max(initial=0)),
        )

    def __add__(self, other: "Drop") -> "Drop":
        return Drop(
            items=self.items + other.items,
            worse=self.worse + other.worse,
            better=self.better + other.better,
            total=self.total + other.total,
            squares=self.squares + other.squares,
            largest=max(self.largest, other.largest),
        )

    @property
    def mean(self) -> float:
        """The drop in the score's own unit, so a point of accuracy is 0.01. It is negative if the model is better."""
        return self.total / self.items if self.items else 0.0

    @property
    def interval(self) -> tuple[float, float]:
        """The mean's 95% confidence interval.

        One item that is worse and one that is better are added, by the largest difference seen or else by 1. So few
        differences do not pass for certainty. For hits, this is the interval of Bonett and Price (2012).
        """
        step = self.largest or 1.0
        items = self.items + 2
        center = self.total / items
        variance = (self.squares + 2 * step**2) / items - center**2
        margin = _Z * math.sqrt(variance / items)
        return max(center - margin, -step), min(center + margin, step)

    @property
    def is_noise(self) -> bool:
        """Whether two equally good models would differ this much, in either direction, on 5% of samples or more.

        If all differences have one size, as those of hits do, this is McNemar's exact test.
        """
        differing = self.worse + self.better
        if math.isclose(self.squares, differing * self.largest**2):
            return 2 * _chance_of_at_most(min(self.worse, self.better), differing) >= _LEVEL
        low, high = self.interval
        return low <= 0 <= high


def _chance_of_at_most(heads: int, tosses: int) -> float:
    """The binomial tail of a fair coin."""
    common = math.lgamma(tosses + 1) - tosses * math.log(2)
    return sum(math.exp(common - math.lgamma(k + 1) - math.lgamma(tosses - k + 1)) for k in range(heads + 1))
