"""Sizes and costs for kernels in which several work-items share one reduction. See local_reduction.cl."""

from netconv.kernels.core.target import Target, power_of_two_above

_SIZES = (2, 4, 8, 16, 32, 64, 128, 256)
_STEP_INSTRUCTIONS = 16  # with its barrier


def reduction_sizes(count: int, target: Target) -> list[int]:
    """Lists how many work-items may share a reduction of `count` elements.

    The number is an argument of the kernel, so all of them use one program.
    """
    return [items for items in _SIZES if items <= min(max(2, power_of_two_above(count)), target.largest_group)]


def reduction_group_size(items: int, reductions: int, target: Target) -> int:
    """The size of a work-group that holds one or more reductions of `items` work-items each."""
    return max(items, target.group_size(items * reductions))


def reduction_instructions(items: int) -> int:
    """Estimates the instructions that each work-item runs in one COMBINE_ACROSS_ITEMS."""
    return _STEP_INSTRUCTIONS * (items.bit_length() + 1)
