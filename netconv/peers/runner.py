"""The one interface that every engine stands behind."""

import os
from collections.abc import Callable, Mapping

import numpy as np

from netconv.model.types import Array

# Inputs by name, in the model's order, to outputs in the model's order.
Runner = Callable[[Mapping[str, Array]], list[Array]]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def in_batches(run: Runner, fixed_batch: int | None) -> Runner:
    """Lets a reference that was exported at one batch size check any other, a piece at a time."""

    def run_pieces(inputs: Mapping[str, Array]) -> list[Array]:
        first = next(iter(inputs.values()), np.empty(()))
        if not fixed_batch or not first.shape or len(first) in (fixed_batch, 0):
            return run(inputs)
        batch = len(first)
        pieces = []
        for start in range(0, batch, fixed_batch):
            rows = np.arange(start, start + fixed_batch) % batch
            pieces.append(run({name: x[rows] if x.shape[:1] == (batch,) else x for name, x in inputs.items()}))
        return [_joined(list(parts), fixed_batch, batch) for parts in zip(*pieces, strict=True)]

    return run_pieces


def _joined(parts: list[Array], fixed_batch: int, batch: int) -> Array:
    if not parts[0].shape:
        return parts[0]
    return np.concatenate(parts)[: len(parts[0]) * batch // fixed_batch]
