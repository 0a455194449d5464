"""Tries kernels, tiles and work-group sizes.

A trial gives every layer its next candidate and profiles the whole model, because a layer timed alone
would find its weights in cache. Each time is taken as a share of the default's in the run next to it, since the
machine's speed changes by more than kernels differ.
"""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median
from typing import Any, NamedTuple

from netconv.ir.types import Array, Shape
from netconv.runtime.compiler.schedule import Task
from netconv.runtime.compiler.selection import Candidate, Choice, candidates
from netconv.runtime.compiler.tuning_cache import TunedConfig, problem_key
from netconv.runtime.inspection.inspector import Inspector
from netconv.runtime.inspection.replay import Replay
from netconv.workflows.benchmark.profile import task_times
from netconv.workflows.tuning.checking import fault_of, run_alone

_HOPELESS = 3  # times the best estimate
_CLEAR_GAIN = 0.97
_TRIAL_ROUNDS, _FINAL_ROUNDS = 7, 21
_LEAST_WINS = 16  # of the final rounds. An equal kernel gets so many once in 75 times.
_TILES_BEFORE_WORK_GROUPS = 6
_LOCAL_SIZES: dict[str, list[Shape]] = {"cpu": [(2,), (4,)], "gpu": [(8, 8), (16, 16), (32, 4), (4, 16), (128,)]}


@dataclass
class _Search:
    task: Task
    # A shape stands for that work-group size with the best kernel so far.
    pending: list[Candidate | Shape]
    best: Choice
    best_share: float = _CLEAR_GAIN
    tried: int = 0
    rejected: list[dict[str, str]] = field(default_factory=list)


class _Contest(NamedTuple):
    default_ms: float
    share: float  # the trial's time over the default's
    wins: int

    @classmethod
    def of(cls, rounds: Sequence[tuple[float, float]]) -> "_Contest":
        shares = [trial / default if default else 1 for default, trial in rounds]
        return cls(median(default for default, _ in rounds), median(shares), sum(share < 1 for share in shares))


@dataclass(frozen=True)
class Tuning:
    configs: dict[str, TunedConfig | None]  # by problem key; None where the default stays
    report: dict[str, Any]


def search_kernels(
    inspector: Inspector, inputs: Mapping[str, Array], budget: float, on_progress: Callable[[float], object]
) -> Tuning:
    """Starts no new trial after `budget` seconds. `on_progress` gets the share that is done."""
    started = time.monotonic()
    tuner = _Tuner(inspector, inputs)
    total = sum(len(search.pending) for search in tuner.searches.values())

    def has_time() -> bool:
        left = sum(len(search.pending) for search in tuner.searches.values())
        used = (time.monotonic() - started) / budget
        on_progress(min(1, max(used, 1 - left / max(total, 1))))
        return used < 1

    while any(search.pending for search in tuner.searches.values()) and has_time():
        tuner.try_next_candidates(has_time)
    return tuner.conclude()


class _Tuner:
    def __init__(self, inspector: Inspector, inputs: Mapping[str, Array]) -> None:
        self._inspector, self._inputs = inspector, inputs
        self._keys: dict[int, tuple[Task, str]] = {}
        inspector.run(inputs)  # so that kernels which fail to launch have been replaced
        self._default = self._replay({})
        milliseconds = self._times(self._default)
        tasks = {self._key(task): task for task in reversed(self._default.schedule.tasks)}
        self.searches = {
            key: _Search(tasks[key], self._trials(tasks[key]), tasks[key].choice)
            for key in sorted(tasks, key=lambda key: -milliseconds[key])
            if not tasks[key].choice.is_forced and tasks[key].layer.name not in inspector.selector.failures
        }

    def _key(self, task: Task) -> str:
        """Returns the problem's key. It is cached, since the other cores would fall asleep while it is computed."""
        if id(task) not in self._keys:
            self._keys[id(task)] = task, problem_key(task.problem, self._inspector.selector.target)
        return self._keys[id(task)][1]

    def _trials(self, task: Task) -> list[Candidate | Shape]:
        """Lists what to try: the best of each method first, since estimates compare tiles better than methods."""
        target = self._inspector.selector.target
        default, *others = ranked = candidates(task.problem, target)
        if not others and target.family == "cpu":
            return []
        hopeful = [
            candidate
            for candidate in others
            if not candidate.variant.is_fallback and candidate.cost <= _HOPELESS * default.cost
        ]
        leaders = {(candidate.variant.name, candidate.tile[:-2]): candidate for candidate in reversed(ranked)}.values()
        hopeful.sort(key=lambda candidate: candidate not in leaders)
        first, rest = hopeful[:_TILES_BEFORE_WORK_GROUPS], hopeful[_TILES_BEFORE_WORK_GROUPS:]
        return [*first, *_LOCAL_SIZES[target.family], *rest]

    def _replay(self, choices: Mapping[str, Choice]) -> Replay:
        tuned = {key: _tuned_config(choice) for key, choice in choices.items()}
        return self._inspector.with_tuned(tuned).replay(self._inputs)

    def _times(self, replay: Replay) -> dict[str, float]:
        measured, totals = task_times(replay, 1), defaultdict[str, float](float)
        for task in replay.schedule.tasks:
            totals[self._key(task)] += float(measured[id(task)][:, 0].sum())
        return totals

    def _compare(self, replay: Replay, rounds: int) -> dict[str, _Contest]:
        """Times the default and the trial alternately, so that each finds the caches as the other left them."""
        runs = [(self._times(self._default), self._times(replay)) for _ in range(rounds + 1)][1:]
        return {key: _Contest.of([(default[key], trial[key]) for default, trial in runs]) for key in runs[0][0]}

    def try_next_candidates(self, has_time: Callable[[], bool]) -> None:
        trials = {}
        for key, search in self.searches.items():
            if search.pending and has_time():
                step = search.pending.pop(0)
                choice = Choice(step) if isinstance(step, Candidate) else replace(search.best, local_size=step)
                if choice.local_size and choice.candidate.required_local_size(
                    search.task.problem, self._inspector.selector.target
                ):
                    continue
                search.tried += 1
                expected = run_alone(self._inspector, search.task, search.task.choice)
                if failure := fault_of(self._inspector, search.task, choice, expected):
                    search.rejected.append({"kernel": choice.candidate.name, "reason": failure})
                else:
                    trials[key] = choice
        contests = self._compare(self._replay(trials), _TRIAL_ROUNDS) if trials else {}
        for key, choice in trials.items():
            if contests[key].share < self.searches[key].best_share:
                self.searches[key].best, self.searches[key].best_share = choice, contests[key].share

    def conclude(self) -> Tuning:
        """Times the leading choices again, since the best of many noisy timings is too good."""
        leading = {key: search.best for key, search in self.searches.items() if search.best is not search.task.choice}
        contests = self._compare(self._replay(leading), _FINAL_ROUNDS if leading else _TRIAL_ROUNDS)
        won = {key for key in leading if contests[key].share < _CLEAR_GAIN and contests[key].wins >= _LEAST_WINS}
        times = {key: (each.default_ms, each.default_ms * each.share) for key, each in contests.items()}
        layers = [
            {
                "name": search.task.layer.name,
                "default": search.task.choice.candidate.name,
                "kernel": (search.best if key in won else search.task.choice).candidate.name,
                "local_size": search.best.local_size if key in won else None,
                "default_ms": times[key][0],
                "tuned_ms": times[key][1] if key in won else times[key][0],
                "tried": search.tried,
                "rejected": search.rejected,
            }
            for key, search in self.searches.items()
            if search.tried
        ]
        report = {
            "default_ms": sum(default for default, _ in times.values()),
            "tuned_ms": sum(tuned if key in won else default for key, (default, tuned) in times.items()),
            "untried": sum(len(search.pending) for search in self.searches.values()),
            "layers": layers,
        }
        searched = (key for key, search in self.searches.items() if search.tried)
        return Tuning({key: _tuned_config(leading[key]) if key in won else None for key in searched}, report)


def _tuned_config(choice: Choice) -> TunedConfig:
    return TunedConfig(choice.candidate.name, choice.local_size, choice.candidate.variant.version)
