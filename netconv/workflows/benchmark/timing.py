"""Times repeated calls."""

import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from netconv.ir.types import Array
from netconv.workflows.benchmark.load import LoadMeter

log = logging.getLogger(__name__)

# Runs any engine: it takes the inputs by name, and returns the outputs by name.
Run = Callable[[Mapping[str, Array]], Mapping[str, Array]]

_MAX_SPREAD = 0.25  # of the median
_MAX_SLOWDOWN = 1.5  # of the median against the fastest run.
_LEAST_CPU_SHARE = 0.75
_JITTER_MS = 0.1  # waking a thread varies by this much on an idle machine too


@dataclass(frozen=True)
class Timing:
    median_ms: float
    min_ms: float
    max_ms: float
    spread_ms: float  # between the first and third quartile
    cpu_share: float = 1.0  # of the processor time that the runs wanted

    @classmethod
    def of(cls, milliseconds: Sequence[float], cpu_share: float = 1.0) -> Self:
        fastest, lower, median, upper, slowest = np.percentile(milliseconds, [0, 25, 50, 75, 100]).tolist()
        return cls(median, fastest, slowest, upper - lower, cpu_share)

    def figures(self) -> dict[str, float]:
        """Returns the fields of a benchmark's JSON."""
        return {name: value for name, value in vars(self).items() if name.endswith("_ms")}

    @property
    def is_starved(self) -> bool:
        return self.cpu_share < _LEAST_CPU_SHARE

    @property
    def is_noisy(self) -> bool:
        is_scattered = self.spread_ms > max(_MAX_SPREAD * self.median_ms, _JITTER_MS)
        return self.is_starved or is_scattered or self.median_ms > _MAX_SLOWDOWN * self.min_ms + _JITTER_MS


def time_calls(call: Callable[[], object], warmup: int, iters: int) -> Timing:
    for _ in range(warmup):
        call()
    load = LoadMeter()
    return Timing.of([milliseconds_of(call) for _ in range(iters)], load.cpu_share())


def warn_of_noise(subject: str, noisy: Sequence[str], timings: Iterable[Timing]) -> None:
    """`noisy` names the times that cannot be trusted, which may be none."""
    advice = "Measure again when the machine is idle, or with a larger --warmup and --iters."
    if shares := [timing.cpu_share for timing in timings if timing.is_starved]:
        advice = (
            f"Other processes or a CPU quota left the runs {min(shares):.0%} of the processor time that they wanted. "
            "Measure again when the machine is idle."
        )
    if noisy:
        log.warning(f"For {subject}, {' and '.join(noisy)} are too noisy to trust. {advice}")


def warn_of_load(subject: str, timings: Mapping[str, Timing]) -> None:
    """Warns only of a steady load, for runs whose sizes vary and whose spread therefore says nothing."""
    starved = [f"{engine}'s times" for engine, timing in timings.items() if timing.is_starved]
    warn_of_noise(subject, starved, timings.values())


def milliseconds_of(call: Callable[[], object]) -> float:
    started = time.perf_counter()
    call()
    return (time.perf_counter() - started) * 1e3
