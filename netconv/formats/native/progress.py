"""What a checkpoint holds besides its model."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from netconv.ir.types import Array


@dataclass(frozen=True)
class TrainingProgress:
    steps: int  # the number of steps so far. With the seed, it decides the next step's random draws.
    seed: int
    options: Mapping[str, Any]  # of the training step
    sizes: Mapping[str, Any]  # the options that fix the sizes of the trained model
    compiled_for: Sequence[Mapping[str, Sequence[int]]]  # the input shapes that kernels were compiled for, in order
    moments: Mapping[str, Array]  # the optimizer's states, in the layouts of their weights
