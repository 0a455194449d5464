"""Compares a candidate's outputs with the float model's, and says how much of the budget it uses."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netconv.base.errors import NetconvError
from netconv.data.accuracy import Drop, are_probabilities, divergences, is_guessing, log_probabilities
from netconv.ir.types import Array, shape_text
from netconv.workflows.optimization.dataset import Dataset, Metric
from netconv.workflows.optimization.expected_drop import RIVALS, Rivals, cautious_drop
from netconv.workflows.optimization.results import Loss, ScoreDrop
from netconv.workflows.validation.metrics import class_scores, compare, is_float

Outputs = Mapping[str, Array]

_MOST_VALUES_AT_ONCE = 1 << 20
_ERROR_SHARE = 0.8  # of --max-error that the search takes, since other items may be a little worse


@dataclass(frozen=True)
class Budget:
    max_drop: float | None
    max_error: float | None
    metric: Metric | None = None
    labels: Path | None = None

    def __post_init__(self) -> None:
        if self.max_drop is None and self.max_error is None:
            raise NetconvError("Say what you accept: points of accuracy as --max-drop, or an error as --max-error.")
        for flag, value in (("--max-drop", self.max_drop), ("--max-error", self.max_error)):
            if value is not None and not 0 <= value < math.inf:
                raise NetconvError(f"{flag} must be a finite number from 0 up, not {value}.")
        if self.max_drop is None and (self.metric or self.labels):
            raise NetconvError("A metric goes with max_drop." if self.metric else "--labels goes with --max-drop.")
        if self.metric and self.labels:
            raise NetconvError("labels is for the accuracy, and does not go with a metric.")

    def holds_on(self, losses: Sequence[Loss]) -> bool:
        """Tells whether the budget holds on these parts of the data together, as `validate` would find."""
        if any(loss.usage == math.inf for loss in losses):
            return False
        if self.max_error is not None and any(loss.error > self.max_error for loss in losses):
            return False
        drops = [(loss.drop.mean, loss.items) for loss in losses if loss.drop]
        return self.max_drop is None or bool(
            np.average([d for d, _ in drops], weights=[n for _, n in drops]) <= self.max_drop
        )


class Run(NamedTuple):
    expected: Outputs
    found: Outputs
    places: Array  # of its items
    size: int  # of its batch, which repeats may fill. It is 0 if the run is one item as a whole.


class Judge:
    def __init__(self, budget: Budget, data: Dataset) -> None:
        self._budget = budget
        self._data = data
        self._true_classes: Callable[[Array], Array] | None = None
        self._class_count = 0

    def loss(self, runs: Iterable[Run]) -> Loss:
        budget = self._budget
        items = 0
        errors = _Errors(budget.max_error)
        is_broken = False
        kl: list[Array] = []
        scores: list[list[float]] = []  # of the float model and the candidate
        rivals: list[Rivals] = []
        for run in runs:
            items += len(run.places)
            errors.add(run)
            is_broken |= any(_has_new_gaps(run.expected[name], array) for name, array in run.found.items())
            pair = _class_scores(run)
            if pair and is_float(pair[0]):
                kl.append(divergences(*pair))
            if budget.metric:
                target = self._data.target_of(run.places[0, 0])
                scores.append([_scored(budget.metric, side, target) for side in (run.expected, run.found)])
            elif budget.max_drop is not None:
                hits, ranked = self._ranked(run, pair)
                scores += (100 * hits).tolist()
                rivals.append(ranked)
        error = errors.largest()
        usage = 0.0 if budget.max_error is None else _share(error, _ERROR_SHARE * budget.max_error)
        loss = Loss(items, error, float(np.concatenate(kl).mean()) if kl else None, math.inf if is_broken else usage)
        return loss if budget.max_drop is None else self._with_drop(loss, np.array(scores), rivals, budget.max_drop)

    def _with_drop(self, loss: Loss, scores: Array, rivals: Sequence[Rivals], max_drop: float) -> Loss:
        if not np.isfinite(scores[:, 0]).all():
            raise NetconvError("The metric is not finite for the float model. It must return numbers.")
        if not np.isfinite(scores).all():
            return replace(loss, usage=math.inf)
        unit = 100 if rivals else 1
        differences = scores[:, 0] - scores[:, 1]
        drop = Drop.of(differences / unit)
        low, high = (unit * end for end in drop.interval) if rivals or differences.any() else (0.0, 0.0)
        if rivals:
            cautious = 100 * cautious_drop(Rivals.joined(rivals), self._data.items)
        else:
            cautious = differences.mean() + differences.std() / math.sqrt(len(differences))
        reference, own = scores.mean(0).tolist()
        usage = max(loss.usage, _share(max(cautious, low), max_drop))
        return replace(loss, usage=usage, drop=ScoreDrop(reference, own, float(differences.mean()), low, high))

    def check_reference(self, loss: Loss) -> None:
        """Refuses labels that the float model only guesses, since a ruined model would lose nothing on them."""
        if self._class_count and loss.drop:
            right = round(loss.drop.reference * loss.items / 100)
            if is_guessing(right, loss.items, self._class_count):
                raise NetconvError(
                    f"The float model gets {right} of {loss.items} right, which is no better than guessing. Check the "
                    "classes, --labels and the preprocessing, or give --max-error in place of --max-drop."
                )

    def _ranked(self, run: Run, pair: tuple[Array, Array] | None) -> tuple[Array, Rivals]:
        """Returns whether each side has each item right, as [items, 2], and the float model's best classes."""
        name, first = next(iter(run.expected.items()))
        if pair is None:
            raise NetconvError(
                f"--max-drop needs scores of the form [batch, classes], and the output {name!r} is "
                f"{shape_text(first.shape)}. Give --max-error instead, or from Python a metric."
            )
        if self._true_classes is None:
            self._class_count = pair[0].shape[1]
            self._true_classes = self._data.classes(self._class_count, name, self._budget.labels)
        true = self._true_classes(run.places)
        is_probability = are_probabilities(pair[0])
        expected, found = (log_probabilities(side, from_probabilities=is_probability) for side in pair)
        best = np.argsort(-expected, kind="stable")[:, :RIVALS]
        hits = np.stack([side.argmax(1) == true for side in pair], 1)
        expected, found = (np.take_along_axis(side, best, 1) for side in (expected, found))
        return hits, Rivals(expected, found, best == true[:, None])


class _Errors:
    """Finds the largest error, as `validate` measures it on a batch. Single items would not show a channel's scale."""

    def __init__(self, tolerance: float | None) -> None:
        self._tolerance = tolerance or 1.0
        self._largest = 0.0
        self._pending: dict[str, list[tuple[Array, Array]]] = defaultdict(list)

    def add(self, run: Run) -> None:
        for name, expected in run.expected.items():
            found, pending = run.found.get(name, np.empty(0)), self._pending[name]
            has_items = expected.shape[:1] == (run.size or 1,) and expected.shape == found.shape
            is_full = sum(pair[0].size for pair in pending) > _MOST_VALUES_AT_ONCE
            if pending and (is_full or not has_items or pending[0][0].shape[1:] != expected.shape[1:]):
                self._compare(name)
            pending.append((found, expected))
            if not has_items:
                self._compare(name)

    def largest(self) -> float:
        for name in (name for name, pending in self._pending.items() if pending):
            self._compare(name)
        return self._largest

    def _compare(self, name: str) -> None:
        pending = self._pending[name]
        found, expected = pending[0] if len(pending) == 1 else map(np.concatenate, zip(*pending, strict=True))
        pending.clear()
        result = compare(name, found, expected, self._tolerance)
        if result.max_error is not None and result.channel_error is not None and is_float(expected):
            self._largest = max(self._largest, result.max_error, result.channel_error)
        elif not result.passed:
            self._largest = math.inf


def _class_scores(run: Run) -> tuple[Array, Array] | None:
    expected, found = (class_scores(next(iter(side.values()))) for side in (run.expected, run.found))
    if expected is None or found is None or expected.shape != found.shape or len(found) != (run.size or 1):
        return None
    return expected[: len(run.places)], found[: len(run.places)]


def _has_new_gaps(expected: Array, found: Array) -> bool:
    return is_float(found) and not np.isfinite(found).all() and bool(np.isfinite(expected).all())


def _scored(metric: Metric, outputs: Outputs, target: object) -> float:
    score = metric(outputs, target)
    try:
        return float(np.asarray(score.tolist() if hasattr(score, "tolist") else score, np.float64).mean())
    except (TypeError, ValueError) as error:
        raise NetconvError(f"The metric must return a number, and not this {type(score).__name__}.") from error


def _share(used: float, allowed: float) -> float:
    if used <= 0:
        return 0.0
    return used / allowed if allowed else float(np.finfo(np.float32).max)
