"""`--blame` on a folder. It restores what the verdict rests on, and does not chase the sample's noise."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from netconv.data.accuracy import divergences
from netconv.data.folders import FolderReader
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.validation.blame import Trials, blame_with, by_harm, shortest_prefix
from netconv.workflows.validation.folder_comparator import Counts, FolderComparator, runs
from netconv.workflows.validation.lossy import NOTHING_TO_SWITCH, QUANTIZED_FILE
from netconv.workflows.validation.results import AccuracyDrop, Goal, Validation
from netconv.workflows.validation.scores import accuracy_drop, paired_drop
from netconv.workflows.validation.subject import Backend, Subject, open_unmerged

_SAMPLE = 200  # files on which the divergence is measured. It is steady on far fewer than the accuracy needs.
_RUINOUS = 100.0  # in nats. It stands for NaN, and limits what one item adds to a divergence.
_ONLY_NOISE = "--blame ran no trial: the difference in accuracy is within the sample's noise."
_NOT_LOWER = "--blame ran no trial: the accuracy is not lower."


class FolderBlame:
    def __init__(self, model: Model, backend: Backend, folder: FolderComparator, counts: Counts) -> None:
        self._model = model
        self._backend = partial(open_unmerged, backend) if callable(backend) else backend
        self._folder = folder
        self._counts = counts
        self._settings = folder.plain_settings
        self._expected: list[Array] = []  # the reference's scores for each batch of the sample

    def added_to(self, result: Validation, output: Path) -> Validation:
        """Adds the rewrites at fault to the result, or the reason why none were sought."""
        drop = result.drop
        goal = self._goal(result)
        if goal is None:
            if drop is None or (result.passed and (drop.points <= 0 or drop.max_drop is not None)):
                return result
            return replace(result, blame_note=_ONLY_NOISE if drop.is_noise else _NOT_LOWER)
        if QUANTIZED_FILE in result.lossy:
            return replace(result, blame_note=NOTHING_TO_SWITCH)
        trials = Trials(self._model, self._settings.onnx or recorded_source(self._model))
        if goal == "agreement":
            found = blame_with(self._model, trials, output, trials.measured(self._agrees))
            return replace(result, blame=found, blame_goal=goal)
        return self._for_accuracy(replace(result, blame_goal=goal), trials, output)

    def _goal(self, result: Validation) -> Goal | None:
        drop, settings = result.drop, self._settings
        if drop and settings.max_drop is not None:
            return "budget" if self._counts.failed or (drop.is_over_budget and drop.is_real_loss) else None
        # A lossy model is expected to miss the default tolerance, so its accuracy is what matters.
        is_expected = drop and result.lossy and settings.tolerance is None
        if self._counts.failed and not is_expected:
            return "agreement"
        return "accuracy" if drop and (drop.is_real_loss or self._counts.not_finite) else None

    def _subject(self, other: Model) -> Subject:
        return Subject(self._folder.reader.fitted(other), self._backend, self._settings.tolerance, self._settings.label)

    def _agrees(self, other: Model) -> bool:
        folder, trial = self._folder, self._subject(other)
        if not folder.validate_batch(trial, self._counts.worst_inputs, self._settings).passed:
            return False
        return not folder.evaluate(trial, lambda share: None, enough_failures=1).failed

    def _for_accuracy(self, result: Validation, trials: Trials, output: Path) -> Validation:
        hits = trials.measured(self._hits)
        harm = trials.measured(self._divergence)

        def suffices(switches: Sequence[str]) -> bool:
            return self._is_restored(hits(switches))

        def search(suspects: Sequence[str], exact: Sequence[str]) -> list[str]:
            """The divergence ranks the suspects. Counts of right answers only say how many of them must go."""
            ranked = by_harm(suspects, lambda on: harm([*exact, *(each for each in suspects if each not in on)]))
            chosen = shortest_prefix(ranked, lambda off: suffices([*exact, *off]))
            # If the last one only tipped the balance, leaving out a more harmful one could suffice by luck alone.
            if _is_gain(hits([*exact, *chosen[:-1]]), hits([*exact, *chosen])):
                chosen = _pruned(chosen, lambda off: suffices([*exact, *off]))
            return sorted(chosen, key=suspects.index)

        found = blame_with(self._model, trials, output, suffices, search)
        switches = [f"{each['pass']}={each['layer']}".removesuffix("=*") for each in found.rewrites]
        if not switches or (advised := hits(switches)) is None:
            return replace(result, blame=found)
        drop = self._drop(advised)
        note = (
            f"Without the rewrites below, the drop is {drop.points:.2f} points ({drop.low:.2f} to {drop.high:.2f}). "
            "They were chosen on this sample, so check that on another."
        )
        return replace(result, blame=found, blame_note=note)

    def _drop(self, hits: Array) -> AccuracyDrop:
        return accuracy_drop(self._counts.scores.reference_hits, hits, self._settings.max_drop)

    def _is_restored(self, hits: Array | None) -> bool:
        """Whether a trial meets the goal. If the model missed it by its accuracy, the gain must not be noise."""
        if hits is None:
            return False
        own = self._counts.scores.hits
        before, after = self._drop(own), self._drop(hits)
        if self._settings.max_drop is None:
            was_short, is_short = before.is_real_loss, after.is_real_loss
        else:
            was_short = before.is_over_budget and before.is_real_loss
            is_short = after.is_over_budget and (was_short or after.is_real_loss)
        return not is_short and (not was_short or _is_gain(own, hits))

    def _hits(self, other: Model) -> Array | None:
        """Whether a trial gets each item right, or None if some file fails whatever the accuracy is."""
        folder, trial = self._folder, self._subject(other)
        needs_tolerance = self._settings.max_drop is not None and self._settings.tolerance is not None
        if needs_tolerance or self._counts.not_finite:
            counts = folder.evaluate(trial, lambda share: None, enough_failures=1)
            return None if counts.not_finite or (needs_tolerance and counts.failed) else counts.scores.hits
        found = []
        for _, files, ours in runs(trial, folder.reader):  # the reference need not run again
            scores = folder.classes.scores(ours[0], files)
            if scores is not None and (hits := folder.classes.hits(scores, files)) is not None:
                found.append(hits[:, 0])
        return np.concatenate(found) if sum(map(len, found)) == len(self._counts.scores.hits) else None

    @cached_property
    def _sample(self) -> FolderReader:
        """A reader of files from all over the folder, and of the worst one."""
        sample = copy.copy(self._folder.reader)
        numbers = {*range(0, len(sample.files), max(1, len(sample.files) // _SAMPLE)), self._counts.worst_file}
        sample.files = [sample.files[number] for number in sorted(numbers)]
        return sample

    def _divergence(self, other: Model) -> float:
        """A trial's summed divergence from the reference, on the sample."""
        folder = self._folder
        total = 0.0
        for number, (inputs, files, ours) in enumerate(runs(self._subject(other), self._sample)):
            if number == len(self._expected):
                self._expected.append(folder.expected(folder.references[0], inputs, ours)[0])
            expected, scores = (folder.classes.scores(side, files) for side in (self._expected[number], ours[0]))
            if expected is not None and scores is not None and expected.shape == scores.shape:
                found = divergences(expected, scores)[~np.isnan(expected).any(1)]
                total += float(np.minimum(found, _RUINOUS).sum())
        return total


def _is_gain(before: Array | None, after: Array | None) -> bool:
    """Whether the second trial is better by more than noise."""
    if before is None or after is None:
        return after is not None
    gain = paired_drop(after, before)
    return gain.mean > 0 and not gain.is_noise


def _pruned(chosen: list[str], suffices: Callable[[Sequence[str]], bool]) -> list[str]:
    """Leaves out those before the last that are not needed, the least harmful first."""
    for switch in reversed(chosen[:-1]):
        if suffices(rest := [each for each in chosen if each != switch]):
            chosen = rest
    return chosen
