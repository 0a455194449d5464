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
    subject = Subject(folder.reader.model, engine, settings.tolerance)
    with progress_bar("Validating") as advance:
        tally = folder.survey(subject, advance)
    accuracy = folder.accuracy(tally)
    has_lost = accuracy is not None and accuracy.top1 < accuracy.reference_top1
    result = folder.in_full(subject, tally.worst_inputs, replace(settings, blame_into=None))
    failed = len(tally.failed) if not result.passed or not is_judged_in_steps(model) else 0
    agreement = tally.agreeing / tally.scored if tally.scored else None
    summary = FolderResult(len(folder.reader.files), failed, str(folder.reader.files[tally.worst_file]), agreement)
    result = replace(result, passed=result.passed and not failed, folder=summary, accuracy=accuracy)
    if not settings.blame_into or (result.passed and not has_lost):
        return result

    def is_restored(other: Model) -> bool:
        trial = Subject(folder.reader.fitted(other), engine, settings.tolerance)
        if has_lost:
            return folder.correct(trial) >= int(tally.right[1, 0])
        if not folder.in_full(trial, tally.worst_inputs, folder.plainly).passed:
            return False
        return is_judged_in_steps(other) or not folder.survey(trial, lambda share: None).failed

    found = blame(model, settings.onnx or recorded_source(model), settings.blame_into, is_restored)
    return replace(result, blame=replace(found, goal="accuracy" if has_lost else "agreement"))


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
            errors = {file: self._error(ours, theirs, items, subject.tolerance) for file, items in _parts(files, ours)}
            if looks_closer and not tally.failed and any(fails for fails, _ in errors.values()):
                is_excused = self.in_full(subject, inputs, self.plainly).passed
                errors = {file: (fails and not is_excused, error) for file, (fails, error) in errors.items()}
            for file, error in errors.items():
                tally.failed |= {file} if error[0] else set()
                if error > tally.worst:
                    tally.worst, tally.worst_file, tally.worst_inputs = error, file, self._alone(inputs, files, file)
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
        scores = [class_scores(side) for side in (ours, expected) if side.shape == ours.shape]
        sides = [side[: len(files)] for side in scores if side is not None and len(side) >= len(files)]
        if len(sides) == 2:
            self._class_count = sides[0].shape[1]
            tally.scored += len(files)
            tally.agreeing += int(np.count_nonzero(sides[0].argmax(1) == sides[1].argmax(1)))
            tally.right += [self._hits(side, files) for side in sides]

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
        runs = ((class_scores(ours[0]), files) for _, files, ours in self._runs(subject))
        return sum(self._hits(scores[: len(files)], files)[0] for scores, files in runs if scores is not None)


def _parts(files: Array, outputs: Sequence[Array]) -> Iterator[tuple[int, slice | None]]:
    """Each file's items. Where the outputs do not go by item, the whole run counts for each of its files."""
    numbers, starts, counts = np.unique(files, return_index=True, return_counts=True)
    sizes = {output.shape[:1] for output in outputs}
    is_by_item = len(numbers) > 1 and len(sizes) == 1 and sizes.pop() >= (len(files),)
    for number, start, count in zip(numbers.tolist(), starts, counts, strict=True):
        yield number, slice(start, start + count) if is_by_item else None
