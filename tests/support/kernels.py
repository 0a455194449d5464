"""Runs a kernel variant on views that have guard values all around them."""

import math

import numpy as np

from netconv.kernels.view import View
from netconv.runtime.layer_work import LayerWork
from netconv.runtime.plan import Plan
from netconv.runtime.schedule import Schedule, Task
from netconv.runtime.selection import candidates
from tests.support.graphs import assert_close

GUARD = np.float32(-12345)
MARGIN = 64


class Bench:
    """Inputs lie among NaNs, which poison a read out of bounds. Outputs lie among guards."""

    def __init__(self):
        self.random = np.random.default_rng(0)
        self.buffers = {}

    def _embed(self, shape, fill, order):
        order = list(range(len(shape)) if order is None else order)
        padded = tuple(extent + (3 if axis == order[-1] else 0) for axis, extent in enumerate(shape))
        whole = View.empty((math.prod(padded) + 2 * MARGIN,))
        self.buffers[whole.storage] = (whole, np.full(whole.shape, fill, np.float32))
        inner = whole.slice(0, MARGIN, math.prod(padded)).reshape(tuple(padded[axis] for axis in order))
        return inner.slice(-1, 1, shape[order[-1]]).permute(np.argsort(order).tolist())

    def input(self, values, order=None):
        view = self._embed(values.shape, np.nan, order)
        _window(self.buffers[view.storage][1], view)[...] = values
        return view

    def output(self, shape, order=None):
        return self._embed(shape, GUARD, order)

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(np.float32)

    def check(self, device, problem, expected, target=None, tolerance=1e-5):
        """Checks the best tile of every variant that takes the problem. Returns their names."""
        target = target or device.target()
        best = {}
        for candidate in candidates(problem, target):
            best.setdefault(candidate.variant.name, candidate)
        for candidate in best.values():
            self.check_launches(device, candidate.launches(problem, target), problem.output.view, expected, tolerance)
        return set(best)

    def check_launches(self, device, launches, output, expected, tolerance=1e-5):
        views = {str(index): whole for index, (whole, _) in enumerate(self.buffers.values())}
        arrays = {str(index): array for index, (_, array) in enumerate(self.buffers.values())}
        task = Task(LayerWork("test", "test", "EXECUTED"), None, None, launches)
        schedule = Schedule(views, {"y": self.buffers[output.storage][0]}, [], [task])
        result = Plan(schedule, device, {}, iter).run(arrays)["y"]
        assert_close(_window(result, output), np.asarray(expected, np.float32), tolerance)
        _window(result, output)[...] = GUARD
        assert (result == GUARD).all(), "the kernel wrote outside its output"


def _window(flat, view):
    return np.lib.stride_tricks.as_strided(flat[view.offset :], view.shape, [4 * stride for stride in view.strides])
