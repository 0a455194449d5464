"""The constants of the CPU family's cost estimates, in cycles of one core.

`python -m benchmarks.cost_model` measures many layers with many kernels, and fits them.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class CpuCosts:
    # A step of a register tile, besides its multiply-adds.
    row_load: float = 0.08
    weight_load: float = 0.31
    step: float = 0.09
    # A whole register tile.
    tile: float = 2
    row: float = 3.5
    sum_store: float = 0.94
    crowded_store: float = 2.3  # where the sums leave the epilogue few registers
    # The first tile waits for its weights, and the longer the wider they are, since a step prefetches one line.
    first_load: float = 0.92
    # Finding a tap's pixel in `conv_direct`, and copying an input in `conv_stem`.
    tap_row: float = 9.2
    stem_input: float = 0.1
    # The depthwise tile.
    filter_load: float = 0.45
    long_filter_load: float = 0.41  # each beyond the 16 streams that a core follows well
    filter_line: float = 2.9
    filter_store: float = 3.6
    filter_turn: float = 0.46  # moving one sum on, in a group of several channels
    gating: float = 1  # a vector in `conv_gated`
    transform: float = 7.6  # a vector that Winograd's transforms read
    # A weight comes from memory in each run. That time and the time of computing overlap, but for this share.
    weight: float = 0.61
    unhidden: float = 0.45
    # What a fused kernel saves: storing an element and loading it again, and a launch on each core.
    element: float = 0.38
    launch: float = 14_000
