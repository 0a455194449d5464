"""Times repeated calls."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from netconv.ir.types import Array

# Runs any engine: it takes the inputs by name, and returns the outputs by name.
Run = Callable[[Mapping[str, Array]], Mapping[str, Array]]

_MAX_SPREAD = 0.25  # of the median
_MAX_SLOWDOWN = 1.5  # of the median against the fastest run. More than this shows a steady background load.
_JITTER_MS = 0.1  # waking a thread varies by this much on an idle machine too


@dataclass(frozen=True)
class Timing:
    median_ms: float
    min_ms: float
    max_ms: float
    spread_ms: float  # between the first and third quartile

    @classmethod
    def of(cls, milliseconds: Sequence[float]) -> Self:
        fastest, lower, median, upper, slowest = np.percentile(milliseconds, [0, 25, 50, 75, 100]).tolist()
        return cls(median, fastest, slowest, upper - lower)

    @property
    def is_noisy(self) -> bool:
        is_scattered = self.spread_ms > max(_MAX_SPREAD * self.median_ms, _JITTER_MS)
        return is_scattered or self.median_ms > _MAX_SLOWDOWN * self.min_ms + _JITTER_MS


def time_calls(call: Callable[[], object], warmup: int, iters: int) -> Timing:
    return Timing.of([milliseconds_of(call) for _ in range(warmup + iters)][warmup:])


def milliseconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1e3
