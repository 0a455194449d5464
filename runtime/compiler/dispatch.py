"""Decides how a CPU starts a segment's launches: one by one or merged, and on all cores or in the caller's thread.

Starting a launch takes a driver as long as a small layer takes to compute, and so does handing work to another core.
"""

import itertools
import math
import os
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

from netconv.base.errors import NetconvError
from netconv.ir.sizes.size import is_less, size_hint, varies, without_guards
from netconv.kernels.core.formula import walk
from netconv.kernels.core.launch import Launch
from netconv.kernels.core.problems import Problem
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import Storage, View
from netconv.kernels.merged.merged import Block, Call, can_be_called, count_fitting, merged_launch, new_counters

if TYPE_CHECKING:
    from netconv.runtime.compiler.schedule import Schedule, Task

# A rough core, in microseconds. They are fitted to Intel's runtime on two cores of a Zen 5.
_FLOPS_PER_LANE, _TERMS_PER_LANE, _BYTES = 8_000, 3_000, 80_000  # in a microsecond. Terms are those of epilogues.
_CALL = 0.05
_LAUNCH = 3.5  # on the driver's threads
_WAKING = 8.0  # what a run takes longer on those threads than in the caller's
_WAIT_PER_WORKER = 0.25  # after each step of a merged launch

_LONGEST_BRIEF = 200  # Python's other threads wait meanwhile
_LONGEST_ALONE = 100  # for which the other workers of a launch may spin
_LEAST_SAVING = 0.005  # as estimated. Launches of long layers measure several times the cost that it assumes.
# Sizes that vary lead to several specializations. Those share most programs, but no merged one.
_LONGEST_VARYING, _MOST_VARYING_LAUNCHES = 1000, 100
_MOST_BLOCKS = 256  # in one launch, which bounds the size of its program
_MOST_GROWTH = 2  # of the buffers, up to which a segment stays brief


class MergedLaunch(NamedTuple):
    launch: Launch
    first_task: int


class Dispatch(NamedTuple):
    """`PlannedDispatch` describes the fields."""

    merged: Sequence[MergedLaunch] = ()
    most_cores: int = 0
    is_brief: int = 0
    reason: str = ""


class _Timed(NamedTuple):
    block: Block
    first_task: int
    times: Sequence[float]  # of each call, on one core

    @property
    def iterations(self) -> int:
        return size_hint(self.block.loop.iterations) if self.block.loop else 1

    @property
    def alone(self) -> float:
        return self.iterations * sum(self.times)

    def spread(self, cores: int, overhead: float) -> float:
        items = (math.prod(map(size_hint, call.launch.extents)) for call in self.block.calls)
        return self.iterations * sum(
            time / max(min(cores, count), 1) + overhead for time, count in zip(self.times, items, strict=True)
        )

    def shared(self, workers: int) -> float:
        return self.spread(workers, _WAIT_PER_WORKER * workers)


def merges_by_default() -> bool:
    wanted = os.environ.get("NETCONV_MERGE_LAUNCHES", "")
    if wanted not in ("", "0", "1"):
        raise NetconvError(f"NETCONV_MERGE_LAUNCHES is 0 or 1, not {wanted!r}.")
    return wanted != "0"


def choose_dispatch(schedule: "Schedule", target: Target, *, is_whole_model: bool) -> Dispatch:
    """It records no guard, so it must be right at any size, and not much slower than separate launches."""
    tasks = schedule.tasks
    if target.family != "cpu" or not target.cpu_compiler or not any(task.launches for task in tasks):
        return Dispatch()
    timed = without_guards(lambda: list(_timed_blocks(tasks, target)))
    launches = [call.launch for each in timed for call in each.block.calls]
    varying = _varying_buffer_sizes(launches)
    alone = sum(each.alone for each in timed)
    separate = sum(each.spread(target.cores, _LAUNCH) for each in timed)
    workers = target.cores if varying else _best_workers(timed, target.cores)
    together = _time_together(timed, workers)

    is_brief = int(alone <= min(together + _WAKING, _LONGEST_BRIEF))
    needs_one_core = bool(is_brief and not varying)
    if is_brief and varying:
        total = sum(varying)
        is_brief = is_less(total, _MOST_GROWTH * size_hint(total) + 1)

    if obstacle := next((launch.name for launch in launches if not can_be_called(launch)), None):
        return Dispatch(is_brief=is_brief, reason=f"{obstacle} needs a launch of its own")
    if any(task.choice.is_forced and task.choice.local_size for task in tasks):  # a tuned one gains less than merging
        return Dispatch(is_brief=is_brief, reason="--local-size holds only for a separate launch")
    if len(launches) == 1 and not timed[0].block.loop:
        return Dispatch(is_brief=is_brief)
    if varying and not (is_whole_model and alone <= _LONGEST_VARYING and len(launches) <= _MOST_VARYING_LAUNCHES):
        return Dispatch(is_brief=is_brief, reason="sizes vary, and separate programs serve more of them")
    if together > (1 - _LEAST_SAVING) * separate:
        return Dispatch(is_brief=is_brief, reason="they take much longer than starting them does")
    external = schedule.external_storages
    if not all(count_fitting([each.block], external) for each in timed):
        return Dispatch(is_brief=is_brief, reason="a layer has too many arguments")

    if workers > 1 and not needs_one_core:
        timed = [each._replace(block=each.block._replace(is_shared=_is_shared(each, workers))) for each in timed]
    counters = new_counters(workers)
    merged = []
    for group in _groups(timed, external):
        patience = math.inf if varying else _LONGEST_ALONE + max(time for each in group for time in each.times)
        launch = merged_launch([each.block for each in group], external, workers, counters, patience)
        merged.append(MergedLaunch(launch, group[0].first_task))
    could_use_more = workers == target.cores and not needs_one_core and alone > _LONGEST_BRIEF
    reason = "starting each by itself would take longer"
    return Dispatch(merged, target.cores if could_use_more else 0, is_brief, reason)


def _timed_blocks(tasks: Sequence["Task"], target: Target) -> Iterator[_Timed]:
    numbers = itertools.count()
    launching = ((index, task) for index, task in enumerate(tasks) if task.launches)
    for _, group in itertools.groupby(launching, lambda each: each[1].problem.loop or each[0]):
        indices, own = zip(*group, strict=True)
        calls = [Call(launch, next(numbers), task.output_size) for task in own for launch in task.launches]
        times = [_time(task.problem, target) / len(task.launches) for task in own for _ in task.launches]
        yield _Timed(Block(calls, own[0].problem.loop), indices[0], times)


def _time(problem: Problem, target: Target) -> float:
    """It must be called without guards."""
    output = problem.output
    terms = size_hint(output.view.size) * len(list(walk(output.expression)))
    computing = size_hint(problem.flops) / (_FLOPS_PER_LANE * target.lanes)
    lanes = target.lanes if output.shape and output.suits_vectors else 1
    computing += terms / (_TERMS_PER_LANE * lanes)
    return _CALL + max(computing, size_hint(problem.bytes_moved) / _BYTES)


def _varying_buffer_sizes(launches: Sequence[Launch]) -> list[int]:
    storages = dict.fromkeys(each.storage for launch in launches for each in launch.arguments if isinstance(each, View))
    return [storage.size for storage in storages if varies(storage.size)]


def _time_together(timed: Sequence[_Timed], workers: int) -> float:
    return sum(min(each.alone, each.shared(workers)) for each in timed)


def _best_workers(timed: Sequence[_Timed], cores: int) -> int:
    counts = [*(1 << power for power in range(cores.bit_length())), cores]
    return min(counts, key=lambda workers: _time_together(timed, workers))


def _is_shared(timed: _Timed, workers: int) -> bool:
    """Work that varies may grow. A loop's iterations do not count, since each has the same work."""
    sizes = (size for call in timed.block.calls for size in (*call.launch.extents, *call.launch.arguments))
    return any(map(varies, sizes)) or timed.shared(workers) < timed.alone


def _groups(timed: Sequence[_Timed], external: Collection[Storage]) -> Iterator[Sequence[_Timed]]:
    """Divides the blocks among as few launches as the driver's limit allows, in which no worker waits for long."""

    def is_long_alone(each: _Timed) -> bool:
        may_grow = each.block.loop is not None and varies(each.block.loop.iterations)
        return not each.block.is_shared and (may_grow or each.alone > _LONGEST_ALONE)

    while timed:
        ahead = timed[:_MOST_BLOCKS]
        first_long = next((at for at, each in enumerate(ahead) if is_long_alone(each)), len(ahead))
        first_shared = next((at for at, each in enumerate(ahead) if each.block.is_shared), len(ahead))
        count = count_fitting([each.block for each in ahead[: max(first_long, first_shared)]], external)
        yield timed[:count]
        timed = timed[count:]
