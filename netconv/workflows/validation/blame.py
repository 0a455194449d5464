"""Searches a model's rewrites for a smallest set without which it agrees with its source."""

import bisect
import heapq
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from netconv.ir.graph import Model
from netconv.passes.registry import all_passes
from netconv.workflows.conversion.calibrating import calibrator_for
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.pass_choice import switch_for
from netconv.workflows.conversion.workflow import convert_command, reconvert_quietly, recorded_options
from netconv.workflows.validation.lossy import lossy_passes

Result = TypeVar("Result")
Suffices = Callable[[Sequence[str]], bool]
# From the lossy suspects, which suffice together with the switches of some exact rewrites, to those at fault.
LossySearch = Callable[[Sequence[str], Sequence[str]], list[str]]


@dataclass(frozen=True)
class Blame:
    rewrites: list[dict[str, str]]
    command: str | None  # None if no rewrite is at fault
    trials: int


class Trials:
    """Converts the source with some rewrites off. Each trial has the flags that the suggested command would have."""

    def __init__(self, model: Model, source: Path) -> None:
        self.source = source
        self._options = recorded_options(model)
        self._calibrator = calibrator_for(self._options)
        self.count = 0

    def options(self, switches: Sequence[str]) -> ConvertOptions:
        return self._options.extended_by(ConvertOptions(disable_pass=list(switches)))

    def _converted(self, switches: Sequence[str]) -> Model:
        return reconvert_quietly(self.source, self.options(switches), self._calibrator)

    def measured(self, measure: Callable[[Model], Result]) -> Callable[[Sequence[str]], Result]:
        """Makes a function that measures the conversion with these switches. No trial runs twice."""
        known: dict[frozenset[str], Result] = {}

        def trial(switches: Sequence[str]) -> Result:
            if (key := frozenset(switches)) not in known:
                self.count += 1
                known[key] = measure(self._converted(switches))
            return known[key]

        return trial

    def suspects(self, off: Sequence[str], *, are_lossy: bool) -> list[str]:
        """The switches of the lossy or the exact rewrites that are made when the switches `off` are given.

        The latest come first. Without an early rewrite, a faulty later one may not match, and the early one would be
        blamed. Those that only match once the rest are off come last.
        """
        passes = {rule.name for rule in all_passes() if rule.is_lossy == are_lossy}
        found: list[str] = []
        while True:
            decisions = reversed(self._converted([*off, *found]).decisions)
            applied = (made for made in decisions if made.outcome == "applied" and made.pass_name in passes)
            if not (others := [switch for switch in dict.fromkeys(map(switch_for, applied)) if switch not in found]):
                return found
            found += others


def blame(model: Model, source: Path, output: Path, is_restored: Callable[[Model], bool]) -> Blame:
    """Finds the rewrites at fault by bisection."""
    trials = Trials(model, source)
    return blame_with(model, trials, output, trials.measured(is_restored))


def blame_with(
    model: Model, trials: Trials, output: Path, suffices: Suffices, search: LossySearch | None = None
) -> Blame:
    """Finds the switches that suffice, and the command that has them.

    The lossy rewrites are suspected first and alone. They are the likely cause, and switching an exact pass of a
    calibrated model costs a new calibration. `search` chooses among them, in place of bisection.
    """
    passes = lossy_passes(model)
    lossy = trials.suspects([], are_lossy=True) if passes else []
    exact: list[str] = []
    if not lossy or not suffices(lossy):
        found = smallest_set(trials.suspects(passes, are_lossy=False), lambda chosen: suffices([*passes, *chosen]))
        if found is None:
            return Blame([], None, trials.count)
        exact = found
        lossy = trials.suspects(exact, are_lossy=True) if passes else []
    if not lossy or suffices(exact):
        lossy = []
    elif not suffices([*exact, *lossy]):
        lossy = passes  # no switch for single layers has the same effect
    elif search:
        lossy = search(lossy, exact)
    else:
        lossy = smallest_set(lossy, lambda chosen: suffices([*exact, *chosen])) or []
    culprits = [*reversed(exact), *reversed(lossy)]
    rewrites = [{"pass": name, "layer": layer or "*"} for name, _, layer in (each.partition("=") for each in culprits)]
    return Blame(rewrites, convert_command(trials.source, trials.options(culprits), output), trials.count)


def smallest_set(items: Sequence[str], suffices: Suffices) -> list[str] | None:
    """A minimal subset of the items that suffices, or None if even all of them do not.

    Each member is found as the end of the shortest prefix that suffices, in about log2(len(items)) trials.
    """
    if not suffices(items):
        return None
    found: list[str] = []
    enough = len(items)
    while enough and not suffices(found):
        too_few = 0
        while enough - too_few > 1:
            middle = (too_few + enough) // 2
            if suffices([*found, *items[:middle]]):
                enough = middle
            else:
                too_few = middle
        enough -= 1
        found.append(items[enough])
    return sorted(found, key=items.index)


def by_harm(items: Sequence[str], harm: Callable[[Sequence[str]], float]) -> Iterator[str]:
    """Yields the items, the most harmful first. It halves the most harmful group, so a few cost few trials.

    Harms about add up, so a group's second half gets what its first leaves. But one ruinous item can hide another,
    so the second half is measured too if the first has most of the harm.
    """
    groups = [(-harm(items), list(items))]
    while groups:
        negated, group = heapq.heappop(groups)
        if len(group) == 1:
            yield group[0]
            continue
        first, second = group[: len(group) // 2], group[len(group) // 2 :]
        measured = harm(first)
        rest = -negated - measured if measured < -negated / 2 else harm(second)
        heapq.heappush(groups, (-measured, first))
        heapq.heappush(groups, (-rest, second))


def shortest_prefix(items: Iterator[str], suffices: Suffices) -> list[str]:
    """The fewest first items that suffice, given that all do and none do not. It takes at most twice as many."""
    taken = [next(items)]
    too_few = 0
    while not suffices(taken) and (more := list(itertools.islice(items, len(taken)))):
        too_few = len(taken)
        taken += more
    counts = range(too_few + 1, len(taken))
    return taken[: counts.start + bisect.bisect_left(counts, True, key=lambda count: suffices(taken[:count]))]
