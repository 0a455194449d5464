"""Times repeated calls."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class Timing:
    median_ms: float
    min_ms: float
    max_ms: float
    spread_ms: float  # between the first and third quartile


def time_calls(call: Callable[[], object], warmup: int, iters: int) -> Timing:
    for _ in range(warmup):
        call()
    seconds = []
    for _ in range(iters):
        started = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - started)
    fastest, lower, median, upper, slowest = np.percentile(np.array(seconds) * 1e3, [0, 25, 50, 75, 100]).tolist()
    return Timing(median, fastest, slowest, upper - lower)
