"""Compares a classifier's scores with the reference's over a folder, and both with the true classes."""

from pathlib import Path

import numpy as np

from netconv.base.errors import NetconvError
from netconv.data.accuracy import Drop, divergences, is_guessing
from netconv.data.classes import true_classes
from netconv.data.folders import FolderReader
from netconv.ir.types import Array, shape_text
from netconv.workflows.validation.metrics import class_scores, is_float
from netconv.workflows.validation.results import Accuracy, AccuracyDrop

_TOP = 5


class Classes:
    """Reads class scores from the first output, and knows the true class of each file if the folder gives it."""

    def __init__(self, reader: FolderReader, labels: Path | None, *, are_required: bool) -> None:
        if (labels or are_required) and not reader.subfolders:
            need = "--labels names the classes of subfolders" if labels else "--max-drop needs a subfolder per class"
            raise NetconvError(f"{need}, and {reader.folder} has none.")
        self.output = reader.model.graph.outputs[0].name
        self.are_required = are_required
        self.count = 0  # known once there are scores
        self._reader = reader
        self._labels = labels
        self._of_files: Array | None = None

    def scores(self, output: Array, files: Array) -> Array | None:
        """The class scores of each item, without the repeats that fill a fixed batch."""
        scores = class_scores(output)
        size = self._reader.fixed_size or len(files)
        if scores is not None and len(scores) == size:
            return scores[: len(files)]
        if self.are_required:
            raise NetconvError(
                f"--max-drop needs scores of the form [batch, classes], and the output {self.output!r} is "
                f"{shape_text(output.shape)} for a batch of {size}. Give --tolerance instead."
            )
        return None

    def hits(self, scores: Array, files: Array) -> Array | None:
        """Whether each item's class is first, and among the first 5. The first of equal scores wins, and NaN never."""
        if not self.count:
            self.count = scores.shape[1]
            self._of_files = true_classes(
                self._reader, self.count, self.output, self._labels, are_required=self.are_required
            )
        if self._of_files is None:
            return None
        values = scores.astype(np.float64)
        best = np.argsort(-values, kind="stable")[:, :_TOP]
        found = (best == self._of_files[files, None]) & ~np.isnan(np.take_along_axis(values, best, 1))
        return np.stack([found[:, 0], found.any(1)], 1)


class ScoreTally:
    """Sums up how the scores of both sides compare. It keeps two bytes for each item, for the paired tests."""

    def __init__(self, classes: Classes) -> None:
        self._classes = classes
        self.items = 0
        self.agreeing = 0
        self._finite_items = 0
        self._divergences = 0.0
        self._right = np.zeros((2, 2), int)  # [netconv, reference], [top 1, top 5]
        self._top1 = bytearray(), bytearray()

    def add(self, files: Array, ours: Array, expected: Array) -> Array | None:
        """Counts a batch, and returns the divergence of each of its items, if the output has scores."""
        if self._classes.are_required and ours.shape != expected.shape:
            raise NetconvError(
                f"The output {self._classes.output!r} is {shape_text(ours.shape)}, and the reference's is "
                f"{shape_text(expected.shape)}, so their classes cannot be compared. Check the reference."
            )
        scores = self._classes.scores(ours, files)
        theirs = self._classes.scores(expected, files)
        if scores is None or theirs is None or ours.shape != expected.shape:
            return None
        self.items += len(files)
        self.agreeing += int(np.count_nonzero(scores.argmax(1) == theirs.argmax(1)))
        for side, values in enumerate((scores, theirs)):
            if (hits := self._classes.hits(values, files)) is not None:
                self._right[side] += hits.sum(0)
                self._top1[side].extend(hits[:, 0].tobytes())
        found = divergences(theirs, scores)
        if is_float(theirs):  # integers have an unknown scale
            self._finite_items += int(np.isfinite(found).sum())
            self._divergences += float(found[np.isfinite(found)].sum())
        return found

    @property
    def divergence(self) -> float | None:
        return self._divergences / self._finite_items if self._finite_items else None

    @property
    def hits(self) -> Array:
        """Whether netconv got each item right. It is empty without true classes."""
        return np.frombuffer(self._top1[0], np.bool_)

    @property
    def reference_hits(self) -> Array:
        return np.frombuffer(self._top1[1], np.bool_)

    def accuracy(self) -> Accuracy | None:
        return Accuracy(self.items, *(self._right.ravel() / self.items).tolist()) if self.hits.size else None

    def drop(self, max_drop: float | None) -> AccuracyDrop | None:
        return accuracy_drop(self.reference_hits, self.hits, max_drop) if self.hits.size else None

    def missing_evidence(self, max_drop: float) -> str | None:
        """Why the drop proves nothing, if so: even a ruined model loses nothing to a reference that only guesses.

        If few enough items change their class, the budget holds whatever the true classes are.
        """
        right = int(self.reference_hits.sum())
        changed = self.items - self.agreeing if right or self._finite_items else self.items
        if not is_guessing(right, self.items, self._classes.count) or 100 * changed <= max_drop * self.items:
            return None
        return (
            f"The reference gets {right / self.items:.2%} right, which is no better than guessing, so a small drop "
            "proves nothing. Check the subfolders' classes, --labels and the preprocessing."
        )


def paired_drop(before: Array, after: Array) -> Drop:
    """The drop from one set of hits to another on the same items."""
    return Drop.of(before.astype(np.int8) - after.astype(np.int8))


def accuracy_drop(reference_hits: Array, hits: Array, max_drop: float | None) -> AccuracyDrop:
    drop = paired_drop(reference_hits, hits)
    low, high = drop.interval
    points = 100 * (drop.worse - drop.better) / drop.items  # one rounding, so a drop of just the budget passes
    return AccuracyDrop(points, 100 * low, 100 * high, drop.worse, drop.better, drop.is_noise, max_drop)
