"""Validates on every file of a folder. It keeps only counts and the worst file, so memory stays flat."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from netconv.base.errors import NetconvError
from netconv.data.classes import true_classes
from netconv.data.folders import Batch, FolderReader
from netconv.data.inputs import InputRequest
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.choices import Choices
from netconv.peers.pytorch import torch_reference
from netconv.peers.runner import Reference
from netconv.runtime.compiler.support import check_support
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.validation.blame import blame
from netconv.workflows.validation.comparator import ComparisonSettings
from netconv.workflows.validation.evidence import weaknesses_of
from netconv.workflows.validation.metrics import class_scores, compare
from netconv.workflows.validation.quantized import needs_quantized_comparison
from netconv.workflows.validation.references import source_reference
from netconv.workflows.validation.results import Accuracy, Explanation, FolderResult, Validation
from netconv.workflows.validation.subject import Backend, Subject
from netconv.workflows.validation.workflow import validate

log = logging.getLogger(__name__)

_TOP = 5
_ENOUGH_FAILURES = 3  # after these, no explanation is sought for further mismatches


@dataclass
class _Counts:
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
    model: Model,
    backend: Backend,
    path: Path,
    request: InputRequest,
    settings: ComparisonSettings,
    labels: Path | None,
    progress: AbstractContextManager[Callable[[float], object]],
) -> Validation:
    """Compares every file, and then validates the worst one in full. The result's figures are about that file.

    `progress` is entered while the files are compared, and gives a function to call with the share that is done.
    """
    if callable(backend):
        check_support(model)
    folder = _Folder(FolderReader(model, path, request, with_subfolders=True), request, settings, labels)
    if labels and not folder.reader.subfolders:
        raise NetconvError(f"--labels names the classes of subfolders, and {path} has none.")
    subject = Subject(folder.reader.model, backend, settings.tolerance, settings.label)
    with progress as advance:
        counts = folder.evaluate(subject, advance)
    accuracy = folder.accuracy(counts)
    has_lost = accuracy is not None and accuracy.is_lower
    result = folder.validate_batch(
        subject, counts.worst_inputs, replace(settings, blame_into=None), is_weak=bool(counts.weak)
    )
    if not result.passed:
        counts.failed.add(counts.worst_file)
    summary = FolderResult(
        files=len(folder.reader.files),
        failed=len(counts.failed),
        worst_file=str(folder.reader.files[counts.worst_file]),
        top1_agreement=counts.agreeing / counts.scored if counts.scored else None,
        explained=len(counts.explained - counts.failed),
        unexamined=len(counts.unexamined),
    )
    explanations = list(dict.fromkeys([*result.explanations, *counts.explanations]))
    result = replace(result, passed=not counts.failed, folder=summary, accuracy=accuracy, explanations=explanations)
    if not settings.blame_into or (result.passed and not has_lost) or result.missing_evidence:
        return result

    def is_restored(other: Model) -> bool:
        trial = Subject(folder.reader.fitted(other), backend, settings.tolerance, settings.label)
        if has_lost:
            return folder.count_correct(trial) >= int(counts.right[1, 0])
        if not folder.validate_batch(trial, counts.worst_inputs, folder.plain_settings).passed:
            return False
        return not folder.evaluate(trial, lambda share: None, enough_failures=1).failed

    return replace(
        result, blame=blame(model, settings.onnx or recorded_source(model), settings.blame_into, is_restored)
    )


class _Folder:
    def __init__(
        self, reader: FolderReader, request: InputRequest, settings: ComparisonSettings, labels: Path | None
    ) -> None:
        self.reader = reader
        self._labels = labels
        self._seed = request.seed
        self.plain_settings = replace(settings, per_layer=False, blame_into=None)
        self._outputs = [tensor.name for tensor in reader.model.graph.outputs]
        self._references = [torch_reference(settings.torch)] if settings.torch else []
        source = settings.onnx
        if not source and not settings.torch:
            source = recorded_source(reader.model)
        if source:
            self._references.append(source_reference(source, self._outputs, Choices()))
        self._class_count = 0

    def validate_batch(
        self, subject: Subject, inputs: Batch, settings: ComparisonSettings, *, is_weak: bool = False
    ) -> Validation:
        """Validates one batch in full. Other inputs are tried only if the whole folder `is_weak` as evidence."""
        request = InputRequest(seed=self._seed, arrays=inputs)
        return validate(subject.model, subject, request, settings, needs_evidence=is_weak)

    def evaluate(
        self, subject: Subject, advance: Callable[[float], object], enough_failures: int = _ENOUGH_FAILURES
    ) -> _Counts:
        """Runs every file. Each mismatch is examined for a harmless cause, until `enough_failures` have none."""
        counts = _Counts()
        for inputs, files, ours in self._runs(subject):
            theirs = [self._expected(reference, inputs, ours) for reference in self._references]
            errors = self._errors(ours, theirs, files, self.reader.fixed_size or len(files), subject)
            differing = [file for file, (differs, _) in errors.items() if differs]
            if len(counts.failed) >= enough_failures:
                counts.unexamined.update(set(differing) - (counts.failed - counts.unexamined))
                counts.failed.update(differing)
            elif differing:
                self._examine(counts, subject, inputs, files, differing)
            for file, (_, error) in errors.items():
                rank = (file in counts.failed and file not in counts.unexamined, error)
                if rank > counts.worst:
                    counts.worst = rank
                    counts.worst_file = file
                    counts.worst_inputs = self._inputs_of_file(inputs, files, file)
            if counts.weak is None or counts.weak:
                weak = set(weaknesses_of(subject.model, theirs[-1]))
                counts.weak = weak if counts.weak is None else counts.weak & weak
            self._count(counts, files, ours[0], theirs[0][0])
            advance((files[-1] + 1) / len(self.reader.files))
        return counts

    def _examine(
        self, counts: _Counts, subject: Subject, inputs: Batch, files: Array, differing: Sequence[int]
    ) -> None:
        """Validates the files that differ, each alone too, where no other file's scale can hide an error.

        Quantization steps do not depend on such a scale, so a quantized model's files run alone only if the batch
        fails.
        """
        whole = self.validate_batch(subject, inputs, self.plain_settings)
        results = dict.fromkeys(differing, whole)
        if files[0] != files[-1] and not (whole.passed and needs_quantized_comparison(subject.model)):
            results = {
                file: self.validate_batch(subject, self._inputs_of_file(inputs, files, file), self.plain_settings)
                for file in results
            }
        failed = {file for file, result in results.items() if not result.passed}
        counts.failed |= failed or (set() if whole.passed else set(differing))
        for file in results.keys() - counts.failed:
            counts.explained.add(file)
            counts.explanations |= dict.fromkeys([*whole.explanations, *results[file].explanations])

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
        """Whether each file differs, and its error.

        If the outputs have no row for each item, or only the batch as a whole fails, each file gets the batch's.
        """
        numbers, starts, sizes = (each.tolist() for each in np.unique(files, return_index=True, return_counts=True))
        whole = self._error(ours, theirs, None, subject)
        if len(numbers) > 1 and all(output.shape[:1] == (size,) for output in ours):
            parts = (slice(start, start + count) for start, count in zip(starts, sizes, strict=True))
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

    def _inputs_of_file(self, inputs: Batch, files: Array, file: int) -> Batch:
        """One file's items, repeated if the batch is fixed."""
        items = np.flatnonzero(files == file)
        return {name: array[np.resize(items, self.reader.fixed_size or len(items))] for name, array in inputs.items()}

    def _count(self, counts: _Counts, files: Array, ours: Array, expected: Array) -> None:
        scores = [self._scores(side, files) for side in (ours, expected) if side.shape == ours.shape]
        sides = [side for side in scores if side is not None]
        if len(sides) == 2:
            self._class_count = sides[0].shape[1]
            counts.scored += len(files)
            counts.agreeing += int(np.count_nonzero(sides[0].argmax(1) == sides[1].argmax(1)))
            counts.right += [self._hits(side, files) for side in sides]

    def _scores(self, output: Array, files: Array) -> Array | None:
        """The class scores of each item, without the repeats that fill a fixed batch."""
        scores = class_scores(output)
        is_by_item = scores is not None and len(scores) == (self.reader.fixed_size or len(files))
        return scores[: len(files)] if scores is not None and is_by_item else None

    def _hits(self, scores: Array, files: Array) -> tuple[int, int]:
        """Counts the top-1 and the top-5 hits. The first of equal scores wins, and NaN never does."""
        if self._true_classes is None:
            return 0, 0
        best = np.argsort(-scores.astype(np.float64), kind="stable")[:, :_TOP]
        hits = (best == self._true_classes[files, None]) & ~np.isnan(
            np.take_along_axis(scores.astype(np.float64), best, 1)
        )
        return int(hits[:, 0].sum()), int(hits.sum())

    @cached_property
    def _true_classes(self) -> Array | None:
        """Each file's class."""
        return true_classes(self.reader, self._class_count, self._outputs[0], self._labels)

    def accuracy(self, counts: _Counts) -> Accuracy | None:
        if self.reader.subfolders and not counts.scored:
            log.warning(f"There is no accuracy, since the output {self._outputs[0]!r} is not [batch, classes].")
        if not counts.scored or self._true_classes is None:
            return None
        return Accuracy(counts.scored, *(counts.right.ravel() / counts.scored).tolist())

    def count_correct(self, subject: Subject) -> int:
        runs = ((self._scores(ours[0], files), files) for _, files, ours in self._runs(subject))
        return sum(self._hits(scores, files)[0] for scores, files in runs if scores is not None)
