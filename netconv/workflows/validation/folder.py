"""Validates on every file of a folder. It keeps only counts and the worst file, so memory stays flat."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from netconv.base.errors import NetconvError
from netconv.data.classes import class_numbers
from netconv.data.folders import Batch, FolderReader
from netconv.data.inputs import InputRequest
from netconv.display.progress import progress_bar
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.choices import Choices
from netconv.peers.pytorch import torch_reference
from netconv.peers.runner import Reference
from netconv.runtime.compiler.support import check_support
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.validation.blame import blame
from netconv.workflows.validation.evidence import weaknesses_of
from netconv.workflows.validation.judge import Settings
from netconv.workflows.validation.metrics import class_scores, compare
from netconv.workflows.validation.quantized import is_judged_in_steps
from netconv.workflows.validation.references import source_reference
from netconv.workflows.validation.results import Accuracy, Explanation, FolderResult, Validation
from netconv.workflows.validation.subject import Engine, Subject
from netconv.workflows.validation.workflow import validate

log = logging.getLogger(__name__)

_TOP = 5
_ENOUGH_FAILURES = 3  # after these, no explanation is sought for further mismatches


@dataclass
class _Tally:
    failed: set[int] = field(default_factory=set)  # by the files' numbers
    explained: set[int] = field(default_factory=set)
    unexamined: set[int] = field(default_factory=set)
    explanations: dict[Explanation, None] = field(default_factory=dict)
    weak: set[str] | None = None  # the outputs that no file has given evidence on
    worst: tuple[bool, float] = (False, -1)  # whether it failed, and its error
    worst_file: int = 0
    worst_inputs: Batch = field(default_factory=dict)
    scored: int = 0  # items with class scores
    agreeing: int = 0
    right: Array = field(default_factory=lambda: np.zeros((2, 2), int))  # [netconv, reference], [top 1, top 5]


def validate_folder(
    model: Model, engine: Engine, path: Path, request: InputRequest, settings: Settings, labels: Path | None
) -> Validation:
    """The worst file then gets all that a single one would, and the result is about that."""
    if callable(engine):
        check_support(model)
    folder = _Folder(FolderReader(model, path, request, with_subfolders=True), request, settings, labels)
    if labels and not folder.reader.subfolders:
        raise NetconvError(f"--labels names the classes of subfolders, and {path} has none.")
    subject = Subject(folder.reader.model, engine, settings.tolerance, settings.label)
    with progress_bar("Validating") as advance:
        tally = folder.survey(subject, advance)
    accuracy = folder.accuracy(tally)
    has_lost = accuracy is not None and accuracy.is_lower
    result = folder.in_full(subject, tally.worst_inputs, replace(settings, blame_into=None), is_weak=bool(tally.weak))
    if not result.passed:
        tally.failed.add(tally.worst_file)
    summary = FolderResult(
        files=len(folder.reader.files),
        failed=len(tally.failed),
        worst_file=str(folder.reader.files[tally.worst_file]),
        top1_agreement=tally.agreeing / tally.scored if tally.scored else None,
        explained=len(tally.explained - tally.failed),
        unexamined=len(tally.unexamined),
    )
    explanations = list(dict.fromkeys([*result.explanations, *tally.explanations]))
    result = replace(result, passed=not tally.failed, folder=summary, accuracy=accuracy, explanations=explanations)
    if not settings.blame_into or (result.passed and not has_lost) or result.missing_evidence:
        return result

    def is_restored(other: Model) -> bool:
        trial = Subject(folder.reader.fitted(other), engine, settings.tolerance, settings.label)
        if has_lost:
            return folder.correct(trial) >= int(tally.right[1, 0])
        if not folder.in_full(trial, tally.worst_inputs, folder.plainly).passed:
            return False
        return not folder.survey(trial, lambda share: None, enough_failures=1).failed

    return replace(
        result, blame=blame(model, settings.onnx or recorded_source(model), settings.blame_into, is_restored)
    )


class _Folder:
    def __init__(self, reader: FolderReader, request: InputRequest, settings: Settings, labels: Path | None) -> None:
        self.reader, self._labels, self._seed = reader, labels, request.seed
        self.plainly = replace(settings, per_layer=False, blame_into=None)
        self._outputs = [tensor.name for tensor in reader.model.graph.outputs]
        self._references = [torch_reference(settings.torch)] if settings.torch else []
        if source := settings.onnx if settings.torch else settings.onnx or recorded_source(reader.model):
            self._references.append(source_reference(source, self._outputs, Choices()))
        self._class_count = 0

    def in_full(self, subject: Subject, inputs: Batch, settings: Settings, *, is_weak: bool = False) -> Validation:
        """Other inputs are tried only if the whole folder `is_weak` as evidence."""
        request = InputRequest(seed=self._seed, arrays=inputs)
        return validate(subject.model, subject, request, settings, needs_evidence=is_weak)

    def survey(
        self, subject: Subject, advance: Callable[[float], object], enough_failures: int = _ENOUGH_FAILURES
    ) -> _Tally:
        """A mismatch may have an innocent cause, so each gets a closer look, until enough have none."""
        tally = _Tally()
        for inputs, files, ours in self._runs(subject):
            theirs = [self._expected(reference, inputs, ours) for reference in self._references]
            errors = self._errors(ours, theirs, files, self.reader.fixed_size or len(files), subject)
            differing = [file for file, (differs, _) in errors.items() if differs]
            if len(tally.failed) >= enough_failures:
                tally.unexamined.update(set(differing) - (tally.failed - tally.unexamined))
                tally.failed.update(differing)
            elif differing:
                self._examine(tally, subject, inputs, files, differing)
            for file, (_, error) in errors.items():
                rank = (file in tally.failed and file not in tally.unexamined, error)
                if rank > tally.worst:
                    tally.worst, tally.worst_file, tally.worst_inputs = rank, file, self._alone(inputs, files, file)
            if tally.weak is None or tally.weak:
                weak = set(weaknesses_of(subject.model, theirs[-1]))
                tally.weak = weak if tally.weak is None else tally.weak & weak
            self._count(tally, files, ours[0], theirs[0][0])
            advance((files[-1] + 1) / len(self.reader.files))
        return tally

    def _examine(self, tally: _Tally, subject: Subject, inputs: Batch, files: Array, differing: Sequence[int]) -> None:
        """Files that share a batch are judged alone too, where no other file's scale can hide an error.

        A quantized model's steps have no such scale, so its files are only told apart if the batch fails.
        """
        whole = self.in_full(subject, inputs, self.plainly)
        results = dict.fromkeys(differing, whole)
        if files[0] != files[-1] and not (whole.passed and is_judged_in_steps(subject.model)):
            results = {file: self.in_full(subject, self._alone(inputs, files, file), self.plainly) for file in results}
        failed = {file for file, result in results.items() if not result.passed}
        tally.failed |= failed or (set() if whole.passed else set(differing))
        for file in results.keys() - tally.failed:
            tally.explained.add(file)
            tally.explanations |= dict.fromkeys([*whole.explanations, *results[file].explanations])

    def _runs(self, subject: Subject) -> Iterator[tuple[Batch, Array, list[Array]]]:
        for inputs, files in self.reader.numbered_batches():
            try:
                yield inputs, files, list(subject.run(inputs).values())
            except NetconvError as error:
                raise type(error)(f"{self.reader.files[files[0]]}: {error}") from error

    def _expected(self, reference: Reference, inputs: Batch, ours: Sequence[Array]) -> list[Array]:
        expected = reference.run_in_pieces(inputs, [output.shape for output in ours])
        if len(expected) != len(ours):
            raise NetconvError(f"The reference gives {len(expected)} outputs, and the model has {len(ours)}.")
        return expected

    def _errors(
        self, ours: Sequence[Array], theirs: Sequence[Sequence[Array]], files: Array, size: int, subject: Subject
    ) -> dict[int, tuple[bool, float]]:
        """By file. Where the outputs do not go by item, or only the whole run fails, that counts for each."""
        numbers, starts, counts = (each.tolist() for each in np.unique(files, return_index=True, return_counts=True))
        whole = self._error(ours, theirs, None, subject)
        if len(numbers) > 1 and all(output.shape[:1] == (size,) for output in ours):
            parts = (slice(start, start + count) for start, count in zip(starts, counts, strict=True))
            errors = [self._error(ours, theirs, items, subject) for items in parts]
            if any(fails for fails, _ in errors) or not whole[0]:
                return dict(zip(numbers, errors, strict=True))
        return dict.fromkeys(numbers, whole)

    def _error(
        self, ours: Sequence[Array], theirs: Sequence[Sequence[Array]], items: slice | None, subject: Subject
    ) -> tuple[bool, float]:
        found = []
        for expected in theirs:
            for name, a, b in zip(subject.names, ours, expected, strict=True):
                part = items if items and a.shape == b.shape else ...
                found.append(compare(name, a[part], b[part], subject.tolerances[name]))
        return not all(each.passed for each in found), max(each.distance for each in found)

    def _alone(self, inputs: Batch, files: Array, file: int) -> Batch:
        """That file's items, repeated if the batch is fixed."""
        items = np.flatnonzero(files == file)
        return {name: array[np.resize(items, self.reader.fixed_size or len(items))] for name, array in inputs.items()}

    def _count(self, tally: _Tally, files: Array, ours: Array, expected: Array) -> None:
        scores = [self._scores(side, files) for side in (ours, expected) if side.shape == ours.shape]
        sides = [side for side in scores if side is not None]
        if len(sides) == 2:
            self._class_count = sides[0].shape[1]
            tally.scored += len(files)
            tally.agreeing += int(np.count_nonzero(sides[0].argmax(1) == sides[1].argmax(1)))
            tally.right += [self._hits(side, files) for side in sides]

    def _scores(self, output: Array, files: Array) -> Array | None:
        """A row for each item, without the repeats that fill a fixed batch."""
        scores = class_scores(output)
        is_by_item = scores is not None and len(scores) == (self.reader.fixed_size or len(files))
        return scores[: len(files)] if scores is not None and is_by_item else None

    def _hits(self, scores: Array, files: Array) -> tuple[int, int]:
        """Among the best, and among the best five. The first of equal scores wins, and NaN never does."""
        if self._truth is None:
            return 0, 0
        best = np.argsort(-scores.astype(np.float64), kind="stable")[:, :_TOP]
        hits = (best == self._truth[files, None]) & ~np.isnan(np.take_along_axis(scores.astype(np.float64), best, 1))
        return int(hits[:, 0].sum()), int(hits.sum())

    @cached_property
    def _truth(self) -> Array | None:
        """Each file's class."""
        reader = self.reader
        numbers = reader.subfolders and class_numbers(
            reader.subfolders, self._class_count, self._outputs[0], self._labels
        )
        return (
            np.array([numbers[file.relative_to(reader.folder).parts[0]] for file in reader.files]) if numbers else None
        )

    def accuracy(self, tally: _Tally) -> Accuracy | None:
        if self.reader.subfolders and not tally.scored:
            log.warning(f"There is no accuracy, since the output {self._outputs[0]!r} is not [batch, classes].")
        if not tally.scored or self._truth is None:
            return None
        return Accuracy(tally.scored, *(tally.right.ravel() / tally.scored).tolist())

    def correct(self, subject: Subject) -> int:
        runs = ((self._scores(ours[0], files), files) for _, files, ours in self._runs(subject))
        return sum(self._hits(scores, files)[0] for scores, files in runs if scores is not None)
