"""Takes the fingerprints with which `netconv-run --check` finds the first wrong layer on another driver."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from netconv.base.arrays import BFLOAT16, Array, DType, Shape
from netconv.base.errors import NetconvError
from netconv.ir.sizes.size import size_hint
from netconv.runtime.compiler.schedule import Schedule
from netconv.runtime.device.opencl import cl, raw, translate_cl_errors
from netconv.runtime.execution.execution import Execution, Scope
from netconv.runtime.execution.launcher import Launcher, enqueue_and_wait
from netconv.runtime.execution.range_flags import ignore_warning
from netconv.runtime.execution.standalone import StandalonePlan
from netconv.runtime.plan.compiled import Fingerprint
from netconv.runtime.plan.fingerprints import sums_of, tamed
from netconv.runtime.plan.specialization import BufferKind, Specialization

ScheduleOf = Callable[[Specialization], Schedule]

_JITTER = 1e-5  # of the inputs, which stands for another driver's rounding
_MARGIN = 8  # over what the jitter moves a layer by
_USELESS = 0.3  # a relative tolerance that would pass most faults
# The least relative tolerance, from the first layer on that rounds to so many bytes. A tie may go the other way there.
_FLOORS = {1: 2e-2, 2: 5e-3}
_FLOOR = 1e-4


class _Taken(NamedTuple):
    fingerprint: Fingerprint  # without its tolerance
    norm: float
    dtype: DType


def take_fingerprints(
    plan: StandalonePlan, schedule_of: ScheduleOf, inputs: Mapping[str, Array], *, is_safe: bool
) -> tuple[Fingerprint, ...]:
    """Runs three times: as it is, and twice with rounding errors in the inputs and other rubbish in unused memory.

    What those move by far is left out, such as the order of equal scores, or a buffer that is filled only in part.
    """
    runs = []
    for trial, rubbish in enumerate((0x00, 0x55, 0x3A)):
        execution = _Fingerprinting(plan, schedule_of, rubbish, is_safe=is_safe)
        with translate_cl_errors("running the plan"):
            try:
                execution.run(plan.plan().main, plan.executor.scope_of(_jittered(inputs, trial)))
            except NetconvError:
                if not trial:
                    raise
        runs.append(execution.taken)
    fingerprints, floor = [], _FLOOR
    for key, (fingerprint, norm, dtype) in runs[0].items():
        if dtype.kind != "b":
            floor = max(floor, _FLOORS.get(dtype.itemsize, 0))
        others = [run[key].fingerprint for run in runs[1:] if key in run]
        if len(others) == len(runs) - 1 and all(other.shape == fingerprint.shape for other in others):
            moved = max(math.dist(other.sums, fingerprint.sums) for other in others)
            if (tolerance := max(floor * norm, _MARGIN * moved)) <= _USELESS * norm:
                fingerprints.append(fingerprint._replace(tolerance=tolerance))
    return tuple(fingerprints)


def _jittered(inputs: Mapping[str, Array], trial: int) -> dict[str, Array]:
    random = np.random.default_rng(trial)
    return {
        name: np.asarray(array * random.uniform(1 - _JITTER, 1 + _JITTER, array.shape), array.dtype)
        if trial and (array.dtype.kind == "f" or array.dtype == BFLOAT16)
        else array
        for name, array in inputs.items()
    }


class _Fingerprinting(Execution):
    def __init__(self, plan: StandalonePlan, schedule_of: ScheduleOf, rubbish: int, *, is_safe: bool) -> None:
        super().__init__(plan.safe if is_safe else plan.usual, plan.executor.copier, plan.executor.random_keys(1))
        self._segments, self._schedule_of, self._rubbish = plan.plan().segments, schedule_of, np.uint8(rubbish)
        self.taken: dict[tuple[int, int, int], _Taken] = {}  # by segment, specialization and launch
        self._seen: set[Specialization] = set()

    def run_segment(self, segment: int, scope: Scope, iterations: Shape) -> Scope:
        run = self._runner.prepare(segment, scope, partial(self._random_key, iterations))
        launcher, specialization = run.launcher, run.launcher.specialization
        if specialization in self._seen:
            run.run(ignore_warning)
            return run.outputs
        self._seen.add(specialization)
        number = self._segments[segment].specializations.index(specialization)
        schedule = self._schedule_of(specialization)
        if schedule.trace:  # its sizes show these values from now on
            schedule.trace.values = launcher.sizes[: len(schedule.trace.values)]
        ends = itertools.accumulate(len(task.launches) for task in schedule.tasks)
        last_launches = {end - 1: task for end, task in zip(ends, schedule.tasks, strict=True) if task.launches}
        queue = cl.CommandQueue(launcher.device.context)
        unwritten = {each.buffer for each in specialization.outputs if each.has_own_buffer}
        unwritten |= {index for index, each in enumerate(specialization.buffers) if each.kind == BufferKind.TEMPORARY}

        def soil(launch: int) -> None:
            for buffer in {each.buffer for each in specialization.launches[launch].arguments} & unwritten:
                unwritten.remove(buffer)
                assert buffer is not None
                planned, (memory, start) = specialization.buffers[buffer], launcher.memory.places[buffer]
                if size := launcher.sizes[planned.size] * planned.dtype.itemsize:
                    cl.enqueue_copy(queue, memory, np.full(size, self._rubbish), dst_offset=start)

        def launch_all(_: list[cl.Event]) -> None:
            for launch, _event in launcher.enqueue_launches(queue, before=soil):
                if task := last_launches.pop(launch, None):
                    view = task.problem.output.view
                    given = task.launches[-1].arguments, specialization.launches[launch].arguments
                    pairs = zip(*given, strict=True)
                    buffer = next((b for own, (_, b) in pairs if getattr(own, "storage", None) is view.storage), None)
                    if buffer is not None:
                        shape, strides = (tuple(int(size_hint(n)) for n in each) for each in (view.shape, view.strides))
                        place = segment, number, launch, buffer, int(size_hint(view.offset)), shape, strides
                        self._take(launcher, queue, Fingerprint(*place, 0.0, ()))

        launcher.copy(run.writes, ())
        enqueue_and_wait(queue, launch_all)
        return run.outputs

    def _take(self, launcher: Launcher, queue: cl.CommandQueue, place: Fingerprint) -> None:
        if not math.prod(place.shape):
            return
        dtype = launcher.specialization.buffers[place.buffer].dtype
        first, last = _reach(place.shape, place.strides)
        memory, start = launcher.memory.places[place.buffer]
        span = np.empty(last - first + 1, dtype)
        cl.enqueue_copy(queue, raw(span), memory, src_offset=start + (place.offset + first) * dtype.itemsize)
        strides = [stride * dtype.itemsize for stride in place.strides]
        elements = tamed(np.ndarray(place.shape, dtype, span.view(np.uint8), -first * dtype.itemsize, strides))
        fingerprint = place._replace(sums=tuple(sums_of(elements).tolist()))
        self.taken[place[:3]] = _Taken(fingerprint, float(np.sqrt(np.square(elements).sum())), dtype)


def _reach(shape: Sequence[int], strides: Sequence[int]) -> tuple[int, int]:
    """The first and the last element that a view touches, counted from its offset."""
    ends = [(extent - 1) * stride for extent, stride in zip(shape, strides, strict=True)]
    return sum(min(end, 0) for end in ends), sum(max(end, 0) for end in ends)
