"""Times two ways of doing the same work in alternating rounds, so that a changing load slows both alike."""

import itertools
import time
from collections.abc import Iterator

import numpy as np

from netconv.ir.types import Array
from netconv.runtime.inspection import profiling
from netconv.runtime.inspection.replay import Replay

_FEWEST_ROUNDS, _MOST_ROUNDS = 7, 41


def rounds(seconds: float) -> Iterator[int]:
    """Counts rounds: a few in any case, and more while these seconds last."""
    started = time.monotonic()
    return itertools.takewhile(
        lambda count: count < _FEWEST_ROUNDS or time.monotonic() - started < seconds, range(_MOST_ROUNDS)
    )


def launch_times(one: Replay, other: Replay, seconds: float) -> tuple[Array, Array]:
    """Returns each side's milliseconds, as [rounds, launches]."""

    def once(replay: Replay) -> list[float]:
        return [launch.device_ms + launch.host_ms for launch in profiling.time_launches(replay)]

    of_one, of_other = zip(*((once(one), once(other)) for _ in rounds(seconds)), strict=True)
    return np.array(of_one), np.array(of_other)
