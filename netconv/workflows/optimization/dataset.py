"""The user's data, with its targets, in three parts: for calibration, for the search and for the report."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import numpy as np

from netconv.analysis.signature import input_types
from netconv.analysis.states import named_states
from netconv.base.errors import NetconvError
from netconv.data.classes import true_classes
from netconv.data.folders import Batch
from netconv.data.images import ImageOptions
from netconv.data.samples import Samples, checked_source
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.workflows.calibration.reference import has_separate_items

# Scores the outputs of one run against their target. Higher is better.
Metric = Callable[[Mapping[str, Array], Any], Any]

_FEWEST_ITEMS = 8
_MOST_FOR_CALIBRATION = 256
_MOST_FOR_SEARCH = 1000
_MOST_FOR_REPORT = 4000


@dataclass(frozen=True)
class Dataset:
    everything: Samples
    calibration: Samples
    search: Samples
    report: Samples
    folder: Path | None  # None for inputs from Python
    targets: list[Any] = field(default_factory=list)  # of each entry of those

    @classmethod
    def of(
        cls, model: Model, inputs: Any, images: ImageOptions, seed: int, *, needs_targets: bool, has_metric: bool
    ) -> Self:
        """A metric gets whole files or entries, since only it knows how their targets divide."""

        def may_split(batch: Batch) -> bool:
            return not has_metric and has_separate_items(model, batch)

        targets: list[Any] = []
        given = checked_source(inputs, images, "--input")
        if not isinstance(given, Path):
            given = _without_targets(model, given, targets if needs_targets else None)
        samples = Samples.of(model, given, images, may_split)
        if len(samples) < _FEWEST_ITEMS:
            raise NetconvError(
                f"There are only {len(samples)} inputs, to calibrate, search and report on. Give at least "
                f"{_FEWEST_ITEMS}, and about 2,000 for a budget of one point."
            )
        # `convert` takes the same first items, whatever the seed is.
        first = min(len(samples) // 4, _MOST_FOR_CALIBRATION)
        rest = samples[first + np.random.default_rng(seed).permutation(len(samples) - first)]
        half = min(len(rest) // 2, _MOST_FOR_SEARCH)
        folder = given if isinstance(given, Path) else None
        return cls(samples, samples[:first], rest[:half], rest[half : half + _MOST_FOR_REPORT], folder, targets)

    @property
    def items(self) -> int:
        return len(self.calibration) + len(self.search) + len(self.report)

    def target_of(self, file: int) -> Any:
        """Returns what a metric gets beside the outputs: the entry's target, or else the file's path."""
        return self.search.reader.files[file] if self.folder else self.targets[file]

    def classes(self, count: int, output: str, labels: Path | None) -> Callable[[Array], Array]:
        """Returns a function from the places of items to their true classes."""
        if self.folder:
            of_files = true_classes(self.search.reader, count, output, labels, are_required=True)
            if of_files is None:
                raise NetconvError(
                    f"--max-drop needs a subfolder per class, and {self.folder} has none. Without classes, give "
                    "--max-error."
                )
            return lambda places: of_files[places[:, 0]]
        sizes = np.bincount(self.everything.places[:, 0])
        of_entries = [
            _checked_classes(number, *entry, count)
            for number, entry in enumerate(zip(self.targets, sizes, strict=True))
        ]
        return lambda places: np.array([of_entries[file][position] for file, position in places])


def _without_targets(model: Model, entries: Iterable[Any], targets: list[Any] | None) -> Iterator[Any]:
    """Yields each entry's inputs, and collects its target. A pair is taken apart even if no target is needed."""
    needed = len(input_types(model).keys() - named_states(model).keys())
    for number, entry in enumerate(entries):
        is_pair = isinstance(entry, tuple | list) and len(entry) == 2
        if targets is not None:
            if not is_pair:
                raise NetconvError(
                    f"With max_drop, each entry must be a pair of inputs and target. Entry {number} is not."
                )
            targets.append(entry[1])
            yield entry[0]
        else:
            yield entry[0] if is_pair and (needed != 2 or isinstance(entry[0], Mapping | tuple | list)) else entry


def _checked_classes(number: int, target: Any, items: int, count: int) -> Array:
    classes = np.ravel(target.tolist() if hasattr(target, "tolist") else target)
    if classes.dtype.kind not in "iu" or len(classes) != items or not all(0 <= each < count for each in classes):
        raise NetconvError(
            f"The target of entry {number} must be a class from 0 to {count - 1} for each of its {items} items. "
            "For other targets, give a metric."
        )
    return classes
