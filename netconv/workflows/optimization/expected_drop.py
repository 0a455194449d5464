"""Estimates how much accuracy a model loses on other data, with far less noise than counting right answers has.

An item changes its class where the error of the scores exceeds the margin between its best ones. Trying each item's
margins with the errors of other items, whose margins are alike, gives a smooth share of such changes. Each costs as
much as the first class is likelier to be right than the one that overtakes it, which the labels show.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from netconv.ir.types import Array

RIVALS = 5  # the classes of each item that are looked at
_NEIGHBOURS = 32
_TEMPERATURES = np.geomspace(1e-3, 10, 41)
# The budget is to hold on another sample of at least this size too, with this many standard errors to spare.
_SAMPLE = 2000
_STANDARD_ERRORS = 1.5


@dataclass(frozen=True)
class Rivals:
    """The reference's best classes of each item, the best first."""

    reference: Array  # their log probabilities, as [items, rivals]
    found: Array  # the model's, of the same classes
    is_true: Array  # whether each is the item's class

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*(np.concatenate(arrays) for arrays in zip(*(vars(part).values() for part in parts), strict=True)))


def cautious_drop(rivals: Rivals, sample: int) -> float:
    """Returns the expected drop, as a share, with room for the luck of another sample of this size."""
    margins = (rivals.reference[:, :1] - rivals.reference)[:, 1:]
    errors = np.nan_to_num((rivals.found[:, 1:] - rivals.found[:, :1]) + margins, nan=np.inf)
    costs = _cost_of_a_change(margins, rivals.is_true)
    order = np.argsort(margins[:, 0], kind="stable")
    count = min(_NEIGHBOURS, len(order))
    first = np.clip(np.arange(len(order)) - count // 2, 0, len(order) - count)
    leads = errors[order[first[:, None] + np.arange(count)]] - margins[order, None]  # [item, neighbour, rival]
    is_changed = leads.max(2) > 0
    drop = (is_changed * np.take_along_axis(costs[order], leads.argmax(2), 1)).mean()
    return float(drop) + _STANDARD_ERRORS * math.sqrt(is_changed.mean() / max(sample, _SAMPLE))


def _cost_of_a_change(margins: Array, is_true: Array) -> Array:
    """Fits the chance that the first class is right, and not the second, as a sigmoid of their margin."""
    is_either = is_true[:, 0] | is_true[:, 1]
    signed = np.where(is_true[:, 0], margins[:, 0], -margins[:, 0])[is_either]
    temperature = min(_TEMPERATURES, key=lambda each: np.logaddexp(0, -signed / each).sum())
    is_close = margins[:, 0] <= np.quantile(margins[:, 0], 0.25)
    # Where neither is right, a change costs nothing. A few items cannot show that this is usual.
    share = (is_either[is_close].sum() + 10) / (is_close.sum() + 10)
    return np.asarray(share * np.tanh(margins / (2 * temperature)))
