"""Compares every file of a folder. It keeps only counts and the worst file, so memory stays flat."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from netconv.base.errors import NetconvError
from netconv.data.folders import Batch, FolderReader
from netconv.data.inputs import InputRequest
from netconv.ir.types import Array
from netconv.peers.choices import Choices
from netconv.peers.pytorch import torch_reference
from netconv.peers.runner import Reference
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.validation.comparator import ComparisonSettings
from netconv.workflows.validation.evidence import weaknesses_of
from netconv.workflows.validation.metrics import compare, is_float
from netconv.workflows.validation.references import source_reference
from netconv.workflows.validation.results import Explanation, Validation
from netconv.workflows.validation.scores import Classes, ScoreTally
from netconv.workflows.validation.subject import Subject
from netconv.workflows.validation.workflow import validate

_ENOUGH_FAILURES = 3  # after these, no explanation is sought for further mismatches


@dataclass
class Counts:
    scores: ScoreTally
    failed: set[int] = field(default_factory=set)  # by the files' numbers
    not_finite: set[int] = field(default_factory=set)  # of those, with NaN or infinity unlike the reference's
    explained: set[int] = field(default_factory=set)
    unexamined: set[int] = field(default_factory=set)
    explanations: dict[Explanation, None] = field(default_factory=dict)
    weak: set[str] | None = None  # the outputs that no file has given evidence on
    worst: tuple[bool, bool, float] = (False, False, -1)  # whether it is not finite, whether it failed, and its error
    worst_file: int = 0
    worst_inputs: Batch = field(default_factory=dict)


class FolderComparator:
    def __init__(
        self, reader: FolderReader, request: InputRequest, settings: ComparisonSettings, labels: Path | None
    ) -> None:
        self.reader = reader
        self.classes = Classes(reader, labels, are_required=settings.max_drop is not None)
        self._seed = request.seed
        self.plain_settings = replace(settings, per_layer=False, blame_into=None)
        self.references = [torch_reference(settings.torch)] if settings.torch else []
        source = settings.onnx
        if not source and not settings.torch:
            source = recorded_source(reader.model)
        if source:
            outputs = [tensor.name for tensor in reader.model.graph.outputs]
            self.references.append(source_reference(source, outputs, Choices()))

    def validate_batch(
        self, subject: Subject, inputs: Batch, settings: ComparisonSettings, *, is_weak: bool = False
    ) -> Validation:
        """Validates one batch in full. Other inputs are tried only if the whole folder `is_weak` as evidence."""
        request = InputRequest(seed=self._seed, arrays=inputs)
        return validate(subject.model, subject, request, settings, needs_evidence=is_weak)

    def evaluate(
        self, subject: Subject, advance: Callable[[float], object], enough_failures: int = _ENOUGH_FAILURES
    ) -> Counts:
        """Runs every file. Each mismatch is examined for a harmless cause, until `enough_failures` have none.

        If accuracy alone decides, a file fails only by NaN or infinity, and the worst is the one that diverges most.
        """
        counts = Counts(ScoreTally(self.classes))
        for inputs, files, ours in runs(subject, self.reader):
            theirs = [self.expected(reference, inputs, ours) for reference in self.references]
            divergences = counts.scores.add(files, ours[0], theirs[0][0])
            not_finite = self._not_finite(ours, theirs, files)
            if divergences is None or self.plain_settings.applies_tolerance:
                errors = self._compare_files(counts, subject, inputs, files, ours, theirs, enough_failures)
                not_finite &= counts.failed  # an explanation may have cleared some
            else:
                errors = {file: float(divergences[files == file].max()) for file in np.unique(files).tolist()}
            counts.not_finite |= not_finite
            counts.failed |= not_finite
            for file, error in errors.items():
                rank = (file in counts.not_finite, file in counts.failed and file not in counts.unexamined, error)
                if rank > counts.worst:
                    counts.worst = rank
                    counts.worst_file = file
                    counts.worst_inputs = self._inputs_of_file(inputs, files, file)
            advance((files[-1] + 1) / len(self.reader.files))
        return counts

    def _not_finite(self, ours: Sequence[Array], theirs: Sequence[Sequence[Array]], files: Array) -> set[int]:
        """The files for which some output has NaN or infinity where a reference's does not, or the reverse."""
        found: set[int] = set()
        for a, b in (pair for expected in theirs for pair in zip(ours, expected, strict=True)):
            if not is_float(a) or not is_float(b) or (np.isfinite(a).all() and np.isfinite(b).all()):
                continue
            wrong = np.array(not np.isfinite(a).all())
            if a.shape == b.shape:
                wrong = ~(np.isfinite(a) & np.isfinite(b)) & (a != b) & ~(np.isnan(a) & np.isnan(b))
            if wrong.shape[:1] == (self.reader.fixed_size or len(files),):
                by_item = np.any(wrong, axis=tuple(range(1, wrong.ndim)))
                found.update(files[np.asarray(by_item)[: len(files)]].tolist())
            elif wrong.any():
                found.update(files.tolist())
        return found

    def _compare_files(
        self,
        counts: Counts,
        subject: Subject,
        inputs: Batch,
        files: Array,
        ours: Sequence[Array],
        theirs: Sequence[Sequence[Array]],
        enough_failures: int,
    ) -> dict[int, float]:
        """Holds a batch's files to the tolerance, and returns their errors."""
        errors = self._errors(ours, theirs, files, self.reader.fixed_size or len(files), subject)
        differing = [file for file, (differs, _) in errors.items() if differs]
        if differing and len(counts.failed) < enough_failures:
            differing.sort(key=lambda file: -errors[file][1])
            differing = self._examine(counts, subject, inputs, files, differing, enough_failures)
        counts.unexamined.update(set(differing) - counts.failed)
        counts.failed.update(differing)
        if counts.weak is None or counts.weak:
            weak = set(weaknesses_of(subject.model, theirs[-1]))
            counts.weak = weak if counts.weak is None else counts.weak & weak
        return {file: error for file, (_, error) in errors.items()}

    def _examine(
        self, counts: Counts, subject: Subject, inputs: Batch, files: Array, differing: list[int], enough_failures: int
    ) -> list[int]:
        """Validates the files that differ, and returns those that were left once enough had failed.

        Each runs alone too, where no other file's scale can hide an error. Quantization steps do not depend on such a
        scale, so a quantized model's files run alone only if the batch fails.
        """
        whole = self.validate_batch(subject, inputs, self.plain_settings)
        results = dict.fromkeys(differing, whole)
        if files[0] != files[-1] and not (whole.passed and whole.rounding):
            results = {}
            for file in differing:
                alone = self._inputs_of_file(inputs, files, file)
                results[file] = self.validate_batch(subject, alone, self.plain_settings)
                if len(counts.failed) + sum(not result.passed for result in results.values()) >= enough_failures:
                    break
        failed = {file for file, result in results.items() if not result.passed}
        counts.failed |= failed or (set() if whole.passed else set(differing))
        for file in results.keys() - counts.failed:
            counts.explained.add(file)
            counts.explanations |= dict.fromkeys([*whole.explanations, *results[file].explanations])
        return [file for file in differing if file not in results]

    def expected(self, reference: Reference, inputs: Batch, ours: Sequence[Array]) -> list[Array]:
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


def runs(subject: Subject, reader: FolderReader) -> Iterator[tuple[Batch, Array, list[Array]]]:
    """Yields each batch with its items' file numbers and the subject's outputs."""
    for inputs, files in reader.numbered_batches():
        try:
            yield inputs, files, list(subject.outputs(inputs).values())
        except NetconvError as error:
            raise type(error)(f"{reader.files[files[0]]}: {error}") from error
