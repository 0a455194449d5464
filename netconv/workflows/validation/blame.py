"""Bisects over a model's rewrites, to find a smallest set without which it agrees with its source."""

import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from netconv.ir.graph import Model
from netconv.passes.registry import all_passes
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.pass_choice import switch_for
from netconv.workflows.conversion.workflow import reconvert, recorded_options


@dataclass(frozen=True)
class Blame:
    rewrites: list[dict[str, str]]
    command: str | None  # None if no rewrite is at fault
    trials: int


def blame(model: Model, source: Path, output: Path, agrees: Callable[[Model], bool]) -> Blame:
    """Finds the rewrites at fault. Each trial is a real conversion, with the flags of the suggested command."""
    options = recorded_options(model)
    trials = 0

    def without(switches: Sequence[str]) -> ConvertOptions:
        return options.extended_by(ConvertOptions(disable_pass=list(switches)))

    def is_restored(switches: Sequence[str]) -> bool:
        nonlocal trials
        trials += 1
        return agrees(reconvert(source, without(switches)))

    # Latest first. Without an early rewrite, a faulty later one may not match, and the early one would be blamed.
    suspects = _switches(reconvert(source, options))
    while others := [switch for switch in _switches(reconvert(source, without(suspects))) if switch not in suspects]:
        suspects += others  # they only match once the rest are off
    culprits = smallest_set(suspects, is_restored)
    if culprits is None:
        return Blame([], None, trials)
    culprits.reverse()
    words = ["netconv", "convert", _as_argument(source), *without(culprits).as_flags(), "-o", _as_argument(output)]
    rewrites = [dict(zip(("pass", "layer"), culprit.split("=", 1), strict=True)) for culprit in culprits]
    return Blame(rewrites, shlex.join(words), trials)


def _as_argument(path: Path) -> str:
    return f"./{path}" if str(path).startswith("-") else str(path)


def _switches(model: Model) -> list[str]:
    known = {known_pass.name for known_pass in all_passes()}
    applied = (
        decision
        for decision in reversed(model.decisions)
        if decision.outcome == "applied" and decision.pass_name in known
    )
    return list(dict.fromkeys(map(switch_for, applied)))


def smallest_set(items: Sequence[str], suffices: Callable[[Sequence[str]], bool]) -> list[str] | None:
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
