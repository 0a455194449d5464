"""The constants of the CPU family's cost estimates, in cycles of one core.

`python -m benchmarks.cost_model` measures many layers with many kernels, and fits them.
"""

from dataclasses import dataclass

_CACHED_ELEMENTS = 64 * 1024  # of one tensor, in the cache of one core


@dataclass(frozen=True)
class CpuCosts:
    # A step of a register tile, besides its multiply-adds.
    row_load: float = 0.125
    weight_load: float = 0.25
    step: float = 0.1
    # A whole register tile.
    tile: float = 10
    row: float = 1
    sum_store: float = 1
    # Finding a tap's pixel in `conv_direct`, and copying an input in `conv_stem`.
    tap_row: float = 3
    stem_input: float = 0.1
    # The depthwise tile.
    filter_load: float = 0.2
    filter_line: float = 4
    filter_store: float = 1
    filter_turn: float = 0.5  # moving one sum on, in a group of several channels
    gating: float = 1  # a vector in `conv_gated`
    transform: float = 4  # a vector that Winograd's transforms read
    # A weight comes from memory in each run. That time and the time of computing overlap, but for this share.
    weight: float = 0.89
    unhidden: float = 0.5
    # Storing an element and loading it again in the next launch, if the tensor fits the cores' own caches and if not.
    near_element: float = 0.2
    far_element: float = 0.4
    launch: float = 10_000  # on each core

    def of_tensor(self, elements: int, cores: int) -> float:
        """Estimates storing a tensor and loading it again."""
        near = min(elements, cores * _CACHED_ELEMENTS)
        return near * self.near_element + (elements - near) * self.far_element
