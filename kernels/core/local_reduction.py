"""Sizes for the kernels in which a team of work-items shares a row or a result. See local_reduction.cl."""

from netconv.kernels.core.target import Target, power_of_two_above

_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)
_STEP_INSTRUCTIONS = 16  # with its barrier


def reduction_sizes(count: int, target: Target) -> list[int]:
    """For `count` elements. A team's size is an argument, so all share one program."""
    return [items for items in _SIZES if items <= min(max(2, power_of_two_above(count)), target.largest_group)]


def reduction_group_size(items: int, reductions: int, target: Target) -> int:
    return max(items, target.group_size(items * reductions))


def reduction_instructions(items: int) -> int:
    """Of one COMBINE_ACROSS_ITEMS."""
    return _STEP_INSTRUCTIONS * (items.bit_length() + 1)
