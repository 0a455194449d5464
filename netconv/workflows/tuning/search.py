"""Tries kernels, tiles and work-group sizes, in rounds.

A round gives every layer its next candidate and profiles the whole model, because a layer timed alone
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
from netconv.runtime.engine import Engine
from netconv.runtime.execution.course import Runnable
from netconv.workflows.benchmark.profile import task_times
from netconv.workflows.tuning.checking import fault_of, run_alone

_HOPELESS = 3  # times the best estimate
_CLEAR_GAIN = 0.97
_TRIAL_TURNS, _FINAL_TURNS = 7, 21
_LEAST_WINS = 16  # of the final turns. An equal kernel gets so many once in 75 times.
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
    def of(cls, turns: Sequence[tuple[float, float]]) -> "_Contest":
        shares = [trial / default if default else 1 for default, trial in turns]
        return cls(median(default for default, _ in turns), median(shares), sum(share < 1 for share in shares))


@dataclass(frozen=True)
class Tuning:
    winners: dict[str, TunedConfig | None]  # by problem key; None where the default stays
    report: dict[str, Any]


def search_kernels(
    engine: Engine, inputs: Mapping[str, Array], budget: float, on_progress: Callable[[float], object]
) -> Tuning:
    """Starts no new trial after `budget` seconds. `on_progress` gets the share that is done."""
    started = time.monotonic()
    tuner = _Tuner(engine, inputs)
    total = sum(len(search.pending) for search in tuner.searches.values())

    def has_time() -> bool:
        left = sum(len(search.pending) for search in tuner.searches.values())
        used = (time.monotonic() - started) / budget
        on_progress(min(1, max(used, 1 - left / max(total, 1))))
        return used < 1

    while any(search.pending for search in tuner.searches.values()) and has_time():
        tuner.play_round(has_time)
    return tuner.conclude()


class _Tuner:
    def __init__(self, engine: Engine, inputs: Mapping[str, Array]) -> None:
        self._engine, self._inputs = engine, inputs
        self._keys: dict[int, tuple[Task, str]] = {}
        engine.run(inputs)  # so that kernels which fail to launch have given way
        self._default = self._plan({})
        milliseconds = self._times(self._default)
        tasks = {self._key(task): task for task in reversed(self._default.schedule.tasks)}
        self.searches = {
            key: _Search(tasks[key], self._trials(tasks[key]), tasks[key].choice)
            for key in sorted(tasks, key=lambda key: -milliseconds[key])
            if not tasks[key].choice.is_forced and tasks[key].layer.name not in engine.selector.faults
        }

    def _key(self, task: Task) -> str:
        """Kept, since the processor's other threads would fall asleep between two runs."""
        if id(task) not in self._keys:
            self._keys[id(task)] = task, problem_key(task.problem, self._engine.selector.target)
        return self._keys[id(task)][1]

    def _trials(self, task: Task) -> list[Candidate | Shape]:
        """The best of each method first, since estimates compare tiles better than they do methods."""
        target = self._engine.selector.target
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

    def _plan(self, choices: Mapping[str, Choice]) -> Runnable:
        tuned = {key: _winner(choice) for key, choice in choices.items()}
        plan = self._engine.new_plan(self._inputs, tuned)
        plan.run(self._inputs)
        return plan

    def _times(self, plan: Runnable) -> dict[str, float]:
        measured, totals = task_times(plan, 1), defaultdict[str, float](float)
        for task in plan.schedule.tasks:
            totals[self._key(task)] += float(measured[id(task)][:, 0].sum())
        return totals

    def _compare(self, plan: Runnable, turns: int) -> dict[str, _Contest]:
        """They alternate run by run, so that each finds the caches as the other left them."""
        runs = [(self._times(self._default), self._times(plan)) for _ in range(turns + 1)][1:]
        return {key: _Contest.of([(default[key], trial[key]) for default, trial in runs]) for key in runs[0][0]}

    def play_round(self, has_time: Callable[[], bool]) -> None:
        trials = {}
        for key, search in self.searches.items():
            if search.pending and has_time():
                step = search.pending.pop(0)
                choice = Choice(step) if isinstance(step, Candidate) else replace(search.best, local_size=step)
                if choice.local_size and choice.candidate.required_local_size(
                    search.task.problem, self._engine.selector.target
                ):
                    continue
                search.tried += 1
                expected = run_alone(self._engine, search.task, search.task.choice)
                if fault := fault_of(self._engine, search.task, choice, expected):
                    search.rejected.append({"kernel": choice.candidate.name, "reason": fault})
                else:
                    trials[key] = choice
        contests = self._compare(self._plan(trials), _TRIAL_TURNS) if trials else {}
        for key, choice in trials.items():
            if contests[key].share < self.searches[key].best_share:
                self.searches[key].best, self.searches[key].best_share = choice, contests[key].share

    def conclude(self) -> Tuning:
        """The best of many noisy timings is flattering, so a winner has to win again."""
        leading = {key: search.best for key, search in self.searches.items() if search.best is not search.task.choice}
        contests = self._compare(self._plan(leading), _FINAL_TURNS if leading else _TRIAL_TURNS)
        won = {key for key in leading if contests[key].share < _CLEAR_GAIN and contests[key].wins >= _LEAST_WINS}
        times = {key: (each.default_ms, each.default_ms * each.share) for key, each in contests.items()}
        layers = [
            {
                "name": search.task.layer.name,
                "default": search.task.choice.candidate.name,
                "kernel": (search.best if key in won else search.task.choice).candidate.name,
                "local_size": search.best.local_size if key in won else None,
                "default_ms": times[key][0],
                "tuned_ms": times[key][key in won],
                "tried": search.tried,
                "rejected": search.rejected,
            }
            for key, search in self.searches.items()
            if search.tried
        ]
        report = {
            "default_ms": sum(default for default, _ in times.values()),
            "tuned_ms": sum(pair[key in won] for key, pair in times.items()),
            "untried": sum(len(search.pending) for search in self.searches.values()),
            "layers": layers,
        }
        searched = (key for key, search in self.searches.items() if search.tried)
        return Tuning({key: _winner(leading[key]) if key in won else None for key in searched}, report)


def _winner(choice: Choice) -> TunedConfig:
    return TunedConfig(choice.candidate.name, choice.local_size)
