"""The memory planner: a pure function from sizes and lifetimes to addresses."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

# Lifetimes are indexed by spans of this many launches, so that a long model costs no quadratic time.
_SPAN = 64


@dataclass(frozen=True)
class Need:
    """`size` bytes, from launch `first` to launch `last`, both included."""

    size: int
    first: int
    last: int


@dataclass(frozen=True)
class Address:
    arena: int
    offset: int


def plan_memory(needs: Sequence[Need], arena_limit: int, alignment: int) -> tuple[list[Address], list[int]]:
    """An address for each need, and the size of each arena. Largest first, each at the lowest free offset."""
    addresses: dict[int, Address] = {}
    arena_sizes: list[int] = []
    placed_by_span: dict[int, list[int]] = defaultdict(list)
    for index in sorted(range(len(needs)), key=lambda index: -needs[index].size):
        need = needs[index]
        spans = range(need.first // _SPAN, need.last // _SPAN + 1)
        taken = sorted(
            (addresses[other].arena, addresses[other].offset, needs[other].size)
            for other in {other for span in spans for other in placed_by_span[span]}
            if needs[other].first <= need.last and need.first <= needs[other].last
        )
        arena, offset = 0, 0
        for other_arena, start, size in taken:
            if other_arena < arena:
                continue
            if other_arena > arena or offset + need.size <= start:
                break
            offset = max(offset, -(-(start + size) // alignment) * alignment)
            if offset + need.size > arena_limit:
                arena, offset = arena + 1, 0
        if arena == len(arena_sizes):
            arena_sizes.append(0)
        arena_sizes[arena] = max(arena_sizes[arena], offset + need.size)
        addresses[index] = Address(arena, offset)
        for span in spans:
            placed_by_span[span].append(index)
    return [addresses[index] for index in range(len(needs))], arena_sizes
