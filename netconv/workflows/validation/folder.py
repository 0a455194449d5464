"""Validates on a folder, by the tolerance, by the drop in accuracy or by both."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from pathlib import Path

from netconv.data.folders import FolderReader
from netconv.data.inputs import InputRequest
from netconv.ir.graph import Model
from netconv.runtime.compiler.support import check_support
from netconv.workflows.validation.comparator import ComparisonSettings
from netconv.workflows.validation.device_comparator import MERGED_LAUNCH
from netconv.workflows.validation.folder_blame import FolderBlame
from netconv.workflows.validation.folder_comparator import Counts, FolderComparator
from netconv.workflows.validation.lossy import advice
from netconv.workflows.validation.results import FolderResult, Validation
from netconv.workflows.validation.subject import Backend, Subject

log = logging.getLogger(__name__)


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
    folder = FolderComparator(FolderReader(model, path, request, with_subfolders=True), request, settings, labels)
    subject = Subject(folder.reader.model, backend, settings.tolerance, settings.label)
    with progress as advance:
        counts = folder.evaluate(subject, advance)
    if folder.reader.subfolders and not counts.scores.items:
        log.warning(f"There is no accuracy, since the output {folder.classes.output!r} is not [batch, classes].")
    worst = folder.validate_batch(
        subject, counts.worst_inputs, replace(settings, blame_into=None), is_weak=bool(counts.weak)
    )
    if not worst.passed and settings.applies_tolerance:
        counts.failed.add(counts.worst_file)
    result = _summed_up(worst, counts, folder.reader, settings)
    if settings.max_drop is not None:
        result = _within_budget(result, counts, subject, settings.max_drop)
    if not settings.blame_into or result.missing_evidence or result.diagnosis == MERGED_LAUNCH:
        return result
    return FolderBlame(model, backend, folder, counts).added_to(result, settings.blame_into)


def _summed_up(worst: Validation, counts: Counts, reader: FolderReader, settings: ComparisonSettings) -> Validation:
    scores = counts.scores
    has_budget = settings.max_drop is not None or settings.tolerance is not None
    needs_budget = worst.lossy and not has_budget and counts.failed - counts.not_finite
    summary = FolderResult(
        files=len(reader.files),
        failed=len(counts.failed),
        worst_file=str(reader.files[counts.worst_file]),
        top1_agreement=scores.agreeing / scores.items if scores.items else None,
        explained=len(counts.explained - counts.failed),
        unexamined=len(counts.unexamined),
        not_finite=len(counts.not_finite),
        items=scores.items,
        divergence=scores.divergence,
        advice=advice(worst.lossy) if needs_budget else None,
    )
    explanations = [*worst.explanations, *counts.explanations] if settings.applies_tolerance else []
    return replace(
        worst,
        passed=not counts.failed,
        notices=[text for text in worst.notices if text != advice(worst.lossy)],
        explanations=list(dict.fromkeys(explanations)),
        folder=summary,
        accuracy=scores.accuracy(),
        drop=scores.drop(settings.max_drop),
        applies_tolerance=settings.applies_tolerance,
    )


def _within_budget(result: Validation, counts: Counts, subject: Subject, max_drop: float) -> Validation:
    if len(subject.names) > 1 and not result.applies_tolerance:
        notice = (
            f"--max-drop judges the output {subject.names[0]!r} alone. Add --tolerance to limit the others' errors."
        )
        result = replace(result, notices=[*result.notices, notice])
    if result.drop and result.drop.is_over_budget:
        return replace(result, passed=False)
    if result.passed and (problem := counts.scores.missing_evidence(max_drop)):
        return replace(result, passed=False, missing_evidence=problem)
    return result
