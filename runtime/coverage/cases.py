"""The combinations of sizes that a plan is tried on: a random sample of them, and then all."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from netconv.base.arrays import Array, Shape
from netconv.runtime.coverage.columns import Column
from netconv.runtime.plan.signature import Dimension

MOST_COMBINATIONS = 1 << 23  # that are all tried. Of more, only a larger sample is.
_SAMPLED, _SAMPLED_OF_MANY = 1 << 12, 1 << 16
_UNLIMITED = 1 << 40
_AT_ONCE = 1 << 17  # cases, whose columns then stay in the processor's cache


@dataclass
class Cases:
    """Some combinations of the dimensions' sizes, and a source of the values that only the data decides."""

    dimensions: Sequence[Dimension]
    free: dict[int, Column]  # the sizes of the dimensions that are no sums
    shape: Shape
    random: np.random.Generator
    is_sample: bool  # each case draws values of its own. The cases of a grid share theirs.
    # They try negative values too, and only get specializations while a segment has few.
    are_optional: bool = False

    @cached_property
    def sizes(self) -> list[Column]:
        """The size of each dimension."""
        sizes: list[Column] = []
        for number, each in enumerate(self.dimensions):
            sizes.append(each.total(sizes) if each.terms else self.free[number])
        return sizes

    def allowed(self) -> Array:
        """The cases whose sums are within their own ranges too."""
        allowed = np.ones(self.shape, bool)
        for each, size in zip(self.dimensions, self.sizes, strict=True):
            if each.terms:
                allowed &= (each.low <= size) & (size <= each.high) & ((size - each.low) % each.step == 0)
        return allowed

    def draw(self, low: Column, high: Column) -> Column:
        """Draws integers from `low` to `high`, among which both ends and the small ones are common."""
        share, kind = self.random.random((2, *self.shape) if self.is_sample else 2)
        span = np.maximum(high - low, 0)
        drawn = np.where(kind < 0.5, share * (span + 1), (span + 2.0) ** share - 1).astype(np.int64)
        drawn = low + np.where(kind > 0.95, span * (share > 0.5), drawn)
        return drawn if np.ndim(drawn) else int(drawn)

    def one_of(self, columns: Sequence[Column]) -> Column:
        """Takes one of the columns at random in each case."""
        if not self.is_sample:
            return columns[int(self.random.integers(len(columns)))]
        chosen = self.random.integers(len(columns), size=self.shape)
        return np.stack(np.broadcast_arrays(*columns, chosen))[chosen, np.arange(len(chosen))]

    def draw_data(self, low: Column, high: Column) -> Column:
        """Draws a value that depends on data. In some cases nearly all such are small, or all are at their largest.

        Otherwise a sum of many counts would always be near its mean.
        """
        share_above_low, most, is_full = self._habits
        is_above_low = self.random.random(np.shape(most)) < share_above_low
        drawn: Column = np.where(is_full, high, self.draw(low, np.minimum(high, low + most * is_above_low)))
        return drawn if np.ndim(drawn) else int(drawn)

    @cached_property
    def _habits(self) -> tuple[Array, Array, Array]:
        if not self.is_sample:
            return np.array(1.0), np.array(_UNLIMITED), np.array(False)
        kind, rarity, bits = self.random.random((3, *self.shape))
        most = np.where(kind < 0.5, 2 ** (12 * bits), _UNLIMITED).astype(np.int64)
        return np.where((kind > 0.25) & (kind < 0.6), 1e-3**rarity, 1), most, kind > 0.97

    def at(self, column: Column, case: int) -> Any:
        """The column's value in one case, which is an index into the flattened cases."""
        return np.broadcast_to(column, self.shape).flat[case].item() if isinstance(column, np.ndarray) else column

    def ranked(self, chosen: Array, weight: Column, quantile: float) -> int:
        """Returns the chosen case whose weight is at that quantile."""
        indices = np.flatnonzero(chosen)
        order = np.argsort(np.broadcast_to(weight, self.shape)[chosen], kind="stable")
        return int(indices[order[int(quantile * (len(order) - 1))]])


def combinations(dimensions: Sequence[Dimension]) -> int:
    return math.prod(len(each.sizes) for each in dimensions if not each.terms)


def sampled_cases(dimensions: Sequence[Dimension], random: np.random.Generator) -> Cases:
    count = _SAMPLED if combinations(dimensions) <= MOST_COMBINATIONS else _SAMPLED_OF_MANY
    cases = Cases(dimensions, {}, (count,), random, is_sample=True)
    # Models often need sizes that are equal, or that a power of two divides. Few plain draws would be such.
    kind, shared = random.random(count), cases.draw(0, max((each.high for each in dimensions), default=0))
    by_range = {sizes: cases.draw(sizes[0], sizes[-1]) for sizes in dict.fromkeys(each.sizes for each in dimensions)}
    multiple = np.where(kind < 0.3, 1 << random.integers(3, 8, count), 1)
    for number, each in enumerate(dimensions):
        own = cases.draw(each.low, each.high)
        wanted = np.select([kind > 0.9, kind > 0.7], [shared, by_range[each.sizes]], own) // multiple * multiple
        size = each.low + (np.clip(wanted, each.low, each.high) - each.low) // each.step * each.step
        cases.free[number] = size if each.low < each.high else each.low
    return cases


def all_cases(dimensions: Sequence[Dimension], random: np.random.Generator) -> Iterator[Cases]:
    """Yields every combination, as grids with an axis for each dimension that varies.

    If there are too many, it yields those in which equal ranges have equal sizes, unless these are too many as well.
    """
    if combinations(dimensions) > MOST_COMBINATIONS:
        ranges = [None if each.terms else each.sizes for each in dimensions]
        firsts = [ranges.index(sizes) if sizes else number for number, sizes in enumerate(ranges)]
        pairs = enumerate(zip(dimensions, firsts, strict=True))
        dimensions = [each._replace(terms=(first,)) if first < number else each for number, (each, first) in pairs]
    if combinations(dimensions) > MOST_COMBINATIONS:
        return
    varying = {number: each.sizes for number, each in enumerate(dimensions) if not each.terms and each.low < each.high}
    fixed = {number: each.low for number, each in enumerate(dimensions)}
    for part in _in_parts(list(varying.values())) if varying else ():
        grid = np.ix_(*(np.arange(sizes.start, sizes.stop, sizes.step) for sizes in part))
        yield Cases(dimensions, fixed | dict(zip(varying, grid, strict=True)), (*map(len, part),), random, False)


def _in_parts(ranges: list[range]) -> Iterator[list[range]]:
    """Halves the longest range until the grids are small. Most specializations then fail at once for a whole grid."""
    if math.prod(map(len, ranges)) <= _AT_ONCE:
        yield ranges
        return
    longest = max(range(len(ranges)), key=lambda axis: len(ranges[axis]))
    middle = len(ranges[longest]) // 2
    for half in (ranges[longest][middle:], ranges[longest][:middle]):
        yield from _in_parts([*ranges[:longest], half, *ranges[longest + 1 :]])
