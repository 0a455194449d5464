"""The true classes of a folder that has a subfolder for each."""

import logging
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from netconv.base.errors import NetconvError, suggestion
from netconv.data.folders import FolderReader
from netconv.formats.files import blaming
from netconv.ir.types import Array

log = logging.getLogger(__name__)


def read_labels(path: Path, classes: int, output: str) -> list[str]:
    with blaming(path):
        names = path.read_text(encoding="utf-8-sig").rstrip().splitlines()
    if len(names) != classes:
        raise NetconvError(f"{path} has {len(names)} lines, and {output!r} has {classes} classes.")
    return [name.strip() for name in names]


def true_classes(
    reader: FolderReader, classes: int, output: str, labels: Path | None, *, are_required: bool = False
) -> Array | None:
    """The class of each of the reader's files, or None if it has no subfolders.

    Subfolders that cannot be matched to the classes give None with a notice, or an error if classes `are_required`.
    """
    if not reader.subfolders:
        return None
    if numbers := class_numbers(reader.subfolders, classes, output, labels):
        return np.array([numbers[file.relative_to(reader.folder).parts[0]] for file in reader.files])
    problem = (
        f"There is no accuracy, since {len(reader.subfolders)} subfolders cannot be matched to the {classes} classes "
        f"of {output!r}. Name each by its class's number, or give --labels."
    )
    if are_required:
        raise NetconvError(f"{reader.folder}: {problem}")
    log.warning(problem)
    return None


def class_numbers(folders: Sequence[str], classes: int, output: str, labels: Path | None) -> dict[str, int] | None:
    """Finds each subfolder's class: by the labels, by a number as its name, or else by the order of the names."""
    if labels:
        lines = read_labels(labels, classes, output)
        return {name: _line_of(name, lines, labels) for name in folders}
    in_order = {name: number for number, name in enumerate(sorted(folders))}
    numbers = {name: int(name) for name in folders if name.isdecimal()}
    if sorted(numbers.values()) == [*range(1, classes + 1)]:
        numbers = {name: number - 1 for name, number in numbers.items()}
    if len(numbers) == len(folders) and max(numbers.values()) < classes:
        if len(folders) == classes and numbers != in_order:
            log.warning("The subfolders are taken in the order of their numbers. For ImageFolder's, give --labels.")
        return numbers
    if len(folders) == classes and (len(numbers) < classes or len({*map(len, folders)}) == 1):
        return in_order
    return None


def _line_of(name: str, lines: Sequence[str], path: Path) -> int:
    """Finds the line that is this name, or else starts with it as a word, as in ImageNet's lists of synsets."""
    for keys in (lines, [line.replace(",", " ").partition(" ")[0] for line in lines]):
        if keys.count(name) > 1:
            raise NetconvError(f"{path} has {name!r} on several lines, so that subfolder's class is not known.")
        if name in keys:
            return keys.index(name)
    raise NetconvError(f"{path} has no line for the subfolder {name!r}.{suggestion(name, lines)}")
