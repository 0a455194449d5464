"""The memory planner: a pure function from sizes and lifetimes to addresses."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

# Among thousands of live tensors of different sizes, the search for a gap ends after this many steps.
_MOST_STEPS = 256


@dataclass(frozen=True)
class LiveRange:
    """`size` bytes, from launch `first` to launch `last`, both included."""

    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Address:
    arena: int
    offset: int


class _Ranges:
    """A set of addresses. Ranges that touch become one, so that a search steps over them all at once."""

    def __init__(self) -> None:
        self.bounds: list[int] = []  # start, end, start, end, ...

    def add(self, start: int, end: int) -> None:
        low, high = bisect_left(self.bounds, start), bisect_right(self.bounds, end)
        # An even index lies between two ranges. At an odd one, the new range joins the one that is there.
        new_start = [] if low % 2 else [start]
        new_end = [] if high % 2 else [end]
        self.bounds[low:high] = new_start + new_end

    def obstacle_end(self, start: int, size: int) -> int | None:
        """The end of the first range that holds any of these addresses."""
        index = bisect_right(self.bounds, start)
        is_hit = index % 2 or (index < len(self.bounds) and self.bounds[index] < start + size)
        return self.bounds[index | 1] if is_hit else None


class _Occupancy:
    """The addresses in use, in a segment tree over the launches.

    Two lifetimes overlap if either starts within the other. So each is filed under the nodes that
    hold its first launch, and under the few that make up all its launches.
    """

    def __init__(self, launches: int) -> None:
        self._leaves = 1 << launches.bit_length()
        self._starting: dict[int, _Ranges] = defaultdict(_Ranges)
        self._covering: dict[int, _Ranges] = defaultdict(_Ranges)

    def take(self, live: LiveRange, start: int, end: int) -> None:
        for node in self._holding(live.first):
            self._starting[node].add(start, end)
        for node in self._making_up(live):
            self._covering[node].add(start, end)

    def during(self, live: LiveRange) -> list[_Ranges]:
        later = [self._starting[node] for node in self._making_up(live) if node in self._starting]
        return later + [self._covering[node] for node in self._holding(live.first) if node in self._covering]

    def _holding(self, launch: int) -> Iterator[int]:
        return ((self._leaves + launch) >> level for level in range(self._leaves.bit_length()))

    def _making_up(self, live: LiveRange) -> Iterator[int]:
        low, high = self._leaves + live.first, self._leaves + live.last + 1
        while low < high:
            if low % 2:
                yield low
            if high % 2:
                yield high - 1
            low, high = (low + 1) // 2, high // 2


def plan_memory(live_ranges: Sequence[LiveRange], arena_limit: int, alignment: int) -> tuple[list[Address], list[int]]:
    """An address for each live range, and the size of each arena. Largest first, each at the lowest free offset."""

    def aligned(size: int) -> int:
        return -(-size // alignment) * alignment

    stride = aligned(arena_limit)  # the arenas lie end to end in one address space
    occupancy = _Occupancy(max((live.last for live in live_ranges), default=0))
    addresses: dict[int, Address] = {}
    arena_sizes: dict[int, int] = {}
    for index, live in sorted(enumerate(live_ranges), key=lambda item: -item[1].size):
        size = min(live.size, arena_limit)  # a larger one takes a whole arena, which the device then refuses
        start = _lowest_gap(occupancy.during(live), size, stride, arena_limit)
        occupancy.take(live, start, start + aligned(size))
        arena, offset = divmod(start, stride)
        arena_sizes[arena] = max(arena_sizes.get(arena, 0), offset + live.size)
        addresses[index] = Address(arena, offset)
    return [addresses[index] for index in range(len(live_ranges))], list(arena_sizes.values())


def _lowest_gap(taken: Sequence[_Ranges], size: int, stride: int, arena_limit: int) -> int:
    def within_one_arena(start: int) -> int:
        return start if start % stride + size <= arena_limit else (start // stride + 1) * stride

    start, steps = 0, 0
    while steps < _MOST_STEPS:
        before = start
        for ranges in taken:
            if end := ranges.obstacle_end(start, size):
                start, steps = within_one_arena(end), steps + 1
        if start == before:
            return start
    return within_one_arena(max(ranges.bounds[-1] for ranges in taken))
