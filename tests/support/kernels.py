"""Runs a kernel variant on views that have guard values all around them."""

import math

import numpy as np

from netconv.kernels.core.formula import Output
from netconv.kernels.core.problems import Elementwise
from netconv.kernels.core.view import View
from netconv.kernels.elementwise.elementwise import ElementwiseKernel
from netconv.runtime.compiler.lowering.layers import LayerWork
from netconv.runtime.compiler.schedule import Schedule, Task
from netconv.runtime.compiler.selection import Choice, candidates
from netconv.runtime.inspection.replay import Replay
from netconv.runtime.targets import target_of
from tests.support import reach
from tests.support.graphs import assert_close

GUARD = -12344  # exact in half too
MARGIN = 64


class Bench:
    """Inputs lie among NaNs, which poison a read out of bounds. Outputs lie among guards."""

    def __init__(self, dtype=np.float32, aligned=False):
        self.dtype, self.aligned = np.dtype(dtype), aligned
        self.random = np.random.default_rng(0)
        self.buffers = {}

    def _embed(self, shape, fill, order):
        order = list(range(len(shape)) if order is None else order)
        gap = 8 - shape[order[-1]] % 4 if self.aligned else 3
        padded = tuple(extent + (gap if axis == order[-1] else 0) for axis, extent in enumerate(shape))
        whole = View.empty((math.prod(padded) + 2 * MARGIN,), self.dtype)
        self.buffers[whole.storage] = (whole, np.full(whole.shape, fill, self.dtype))
        inner = whole.slice(0, MARGIN, math.prod(padded)).reshape(tuple(padded[axis] for axis in order))
        return inner.slice(-1, 4 if self.aligned else 1, shape[order[-1]]).permute(np.argsort(order).tolist())

    def input(self, values, order=None):
        view = self._embed(values.shape, np.nan, order)
        _window(self.buffers[view.storage][1], view)[...] = values
        return view

    def output(self, shape, order=None):
        return self._embed(shape, GUARD, order)

    def normal(self, *shape):
        return self.random.standard_normal(shape).astype(self.dtype)

    def check(self, device, problem, expected, target=None, tolerance=1e-5):
        """Checks the best tile of every variant that takes the problem, split and whole. Returns their names."""
        target = target or target_of(device)
        best = {}
        for candidate in candidates(problem, target):
            best.setdefault((candidate.variant.name, len(candidate.launches(problem, target))), candidate)
        for candidate in best.values():
            launches = candidate.launches(problem, target)
            assert {launch.name for launch in launches} <= {*candidate.variant.templates, *ElementwiseKernel.templates}
            self.check_launches(device, launches, problem.output.view, expected, tolerance)
        reach.note(reach.VARIANT, *(name for name, _ in best))
        return {name for name, _ in best}

    def check_launches(self, device, launches, output, expected, tolerance=1e-5):
        views = {str(index): whole for index, (whole, _) in enumerate(self.buffers.values())}
        arrays = {str(index): array for index, (_, array) in enumerate(self.buffers.values())}
        result = run_launches(device, launches, views, arrays, self.buffers[output.storage][0])
        tolerance = max(tolerance, np.finfo(self.dtype).eps)
        assert_close(_window(result, output), np.asarray(expected, self.dtype), tolerance)
        _window(result, output)[...] = GUARD
        assert (result == GUARD).all(), "the kernel wrote outside its output"


def run_launches(device, launches, views, arrays, output):
    """Runs launches on the views' arrays, and returns the elements of `output`."""
    problem = Elementwise(Output(output))
    choice = Choice(candidates(problem, target_of(device))[0])  # it only names the launches
    task = Task(LayerWork("test", "test", "EXECUTED"), problem, choice, launches)
    return Replay.of_schedule(Schedule.of_tasks([task], views, {"y": output}), device, arrays).download()["y"]


def _window(flat, view):
    return np.lib.stride_tricks.as_strided(
        flat[view.offset :], view.shape, [flat.itemsize * stride for stride in view.strides]
    )
