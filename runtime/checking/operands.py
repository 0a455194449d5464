"""Random operands for one problem, which the host can read at any position."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from netconv.ir.types import INT8, UINT8, Array, DType
from netconv.kernels.core.problems import Problem, Reduce
from netconv.kernels.core.view import Storage, View

Index = tuple[Array, ...]  # an array of positions for each axis. They broadcast together.

_PERIOD = 262_139  # a prime, so that a large tensor's repeats do not follow its rows
_MEAN = 0.25  # keeps a long sum from cancelling
# The scale of the problem's own operands, and whether those of its epilogue have zeros, as a mask does.
_DRAWS = ((1, False), (1, True), (64, False), (1 / 64, False))


class Operands:
    """Constants keep their values. `data` has every other storage of the problem, with the output's."""

    def __init__(self, data: dict[Storage, Array]) -> None:
        self.data = data

    def values(self, view: View) -> Array:
        return view_of(self.data[view.storage], view) if view.storage in self.data else view.values()

    def at(self, view: View, index: Index) -> Array:
        if view.storage.is_counter:
            steps = (positions * int(stride) for positions, stride in zip(index, view.strides, strict=True))
            return np.asarray(int(view.offset) + sum(steps), view.dtype)
        return np.asarray(self.values(view)[index])


def view_of(contents: Array, view: View) -> Array:
    """Returns the view's elements in an array that holds its whole storage."""
    return replace(view, storage=View.constant(contents).storage).values()


def random_operands(problem: Problem) -> Iterator[Operands]:
    """Yields usual operands first, and then others, for an epilogue that hides the results of those."""
    stored = problem.stored_views()
    storages = [view.storage for view in problem.views() if view in stored]
    storages = [storage for storage in dict.fromkeys(storages) if storage.contents is None and not storage.is_counter]
    factors = {view.storage for view in vars(problem).values() if isinstance(view, View)}
    random = np.random.default_rng(0)
    for scale, has_zeros in _DRAWS:
        mean, deviation = _MEAN * scale, scale
        if isinstance(problem, Reduce) and problem.kind == "product":  # which must neither overflow nor vanish
            mean, deviation = 1, 0.25 / math.sqrt(problem.x.size // problem.output.view.size)
        data = {}
        for storage in storages:
            count = min(int(storage.size), _PERIOD)
            if storage in factors:
                values = _random_values(random, storage.dtype, count, mean, deviation)
            else:
                values = _random_values(random, storage.dtype, count, _MEAN, 1)
                if has_zeros and count > 1:
                    values[random.random(count) < 0.5] = 0
            data[storage] = np.resize(values, int(storage.size))
        yield Operands(data)


def _random_values(random: np.random.Generator, dtype: DType, count: int, mean: float, deviation: float) -> Array:
    if dtype.kind == "f":
        return np.asarray(random.standard_normal(count, np.float32) * deviation + mean, dtype)
    # A wider integer may hold a quantized value of either sign, so it gets only those that both have.
    end = 2 if dtype.kind == "b" else 256 if dtype in (INT8, UINT8) else 128
    return random.integers(0, end, count).astype(dtype)
