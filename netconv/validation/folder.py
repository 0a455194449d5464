"""Validates on every file of a folder. It keeps only counts and the worst file, so memory stays flat."""

import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from netconv.conversion.original import recorded_source
from netconv.data.classes import class_numbers
from netconv.data.folders import Batch, FolderReader
from netconv.data.inputs import InputRequest
from netconv.display.progress import progress_bar
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.types import Array
from netconv.peers.choices import Choices
from netconv.peers.pytorch import torch_reference
from netconv.peers.runner import Reference
from netconv.runtime.support import check_support
from netconv.validation.blame import blame
from netconv.validation.judge import source_following
from netconv.validation.metrics import class_scores, compare
from netconv.validation.quantized import is_judged_in_steps
from netconv.validation.results import Accuracy, FolderResult, Validation
from netconv.validation.workflow import Engine, Settings, Subject, validate

log = logging.getLogger(__name__)

_TOP = 5


@dataclass
class _Tally:
    failed: set[int] = field(default_factory=set)  # by the files' numbers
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
    subject = Subject(folder.reader.model, engine, settings.tolerance)
    with progress_bar("Validating") as advance:
        tally = folder.survey(subject, advance)
    accuracy = folder.accuracy(tally)
    has_lost = accuracy is not None and accuracy.is_lower
    result = folder.in_full(subject, tally.worst_inputs, replace(settings, blame_into=None))
    is_excused = result.passed and is_judged_in_steps(model)
    failed = 0 if is_excused else max(len(tally.failed), int(not result.passed))
    agreement = tally.agreeing / tally.scored if tally.scored else None
    summary = FolderResult(len(folder.reader.files), failed, str(folder.reader.files[tally.worst_file]), agreement)
    result = replace(result, passed=not failed, folder=summary, accuracy=accuracy)
    if not settings.blame_into or (result.passed and not has_lost):
        return result

    def is_restored(other: Model) -> bool:
        trial = Subject(folder.reader.fitted(other), engine, settings.tolerance)
        if has_lost:
            return folder.correct(trial) >= int(tally.right[1, 0])
        if not folder.in_full(trial, tally.worst_inputs, folder.plainly).passed:
            return False
        return is_judged_in_steps(other) or not folder.survey(trial, lambda share: None).failed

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
            self._references.append(source_following(Choices(), source, self._outputs))
        self._class_count = 0

    def in_full(self, subject: Subject, inputs: Batch, settings: Settings) -> Validation:
        return validate(subject.model, subject, InputRequest(seed=self._seed, arrays=inputs), settings)

    def survey(self, subject: Subject, advance: Callable[[float], object]) -> _Tally:
        """A mismatch may have an innocent cause, so each gets a closer look, until one has none."""
        tally, looks_closer = _Tally(), not is_judged_in_steps(subject.model)
        for inputs, files, ours in self._runs(subject):
            theirs = [self._expected(reference, inputs, ours) for reference in self._references]
            size = self.reader.fixed_size or len(files)
            errors = self._errors(ours, theirs, files, size, subject.tolerance)
            for file, (fails, error) in errors.items():
                alone = self._alone(inputs, files, file)
                if fails and looks_closer and not tally.failed:  # alone too, where no other file's scale can hide it
                    runs = [inputs, alone][: 1 + (len(errors) > 1)]
                    fails = not all(self.in_full(subject, run, self.plainly).passed for run in runs)
                tally.failed |= {file} if fails else set()
                if (fails, error) > tally.worst:
                    tally.worst, tally.worst_file, tally.worst_inputs = (fails, error), file, alone
            self._count(tally, files, ours[0], theirs[0][0])
            advance((files[-1] + 1) / len(self.reader.files))
        return tally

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
        self, ours: Sequence[Array], theirs: Sequence[Sequence[Array]], files: Array, size: int, tolerance: float
    ) -> dict[int, tuple[bool, float]]:
        """By file. Where the outputs do not go by item, or only the whole run fails, that counts for each."""
        numbers, starts, counts = (each.tolist() for each in np.unique(files, return_index=True, return_counts=True))
        whole = self._error(ours, theirs, None, tolerance)
        if len(numbers) > 1 and all(output.shape[:1] == (size,) for output in ours):
            parts = (slice(start, start + count) for start, count in zip(starts, counts, strict=True))
            errors = [self._error(ours, theirs, items, tolerance) for items in parts]
            if any(fails for fails, _ in errors) or not whole[0]:
                return dict(zip(numbers, errors, strict=True))
        return dict.fromkeys(numbers, whole)

    def _error(
        self, ours: Sequence[Array], theirs: Sequence[Sequence[Array]], items: slice | None, tolerance: float
    ) -> tuple[bool, float]:
        pairs = (pair for expected in theirs for pair in zip(ours, expected, strict=True))
        parts = ((a[items], b[items]) if items and a.shape == b.shape else (a, b) for a, b in pairs)
        found = [compare("", *pair, tolerance) for pair in parts]
        errors = (each.max_error if each.max_error is not None else 0 if each.passed else math.inf for each in found)
        return not all(each.passed for each in found), max(errors)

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
