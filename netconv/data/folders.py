"""A folder of inputs, read in batches while the device computes."""

import copy
import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from netconv.analysis.signature import concrete_shapes, fits, input_error, input_types
from netconv.base.errors import NetconvError, abridged
from netconv.data.images import is_picture
from netconv.data.inputs import InputRequest, read_file
from netconv.formats.files import blaming
from netconv.ir.graph import Model
from netconv.ir.types import Array, TensorType, shape_text
from netconv.runtime.compiler.rebatching import rebatched
from netconv.runtime.session import Session, run_stream

log = logging.getLogger(__name__)

Batch = dict[str, Array]
_FILES = ""  # the key in a batch for the number of each item's file. No input has this name.


def folder_of(request: InputRequest) -> Path | None:
    folders = [Path(entry) for entry in request.files if Path(entry).is_dir()]
    if folders and len(request.files) > 1:
        raise NetconvError(f"The folder {folders[0]} must be the only --input.")
    return folders[0] if folders else None


def is_input_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") or is_picture(path)


def _visible(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith((".", "__MACOSX")))


def _files_below(folder: Path) -> Iterator[Path]:
    for path in _visible(folder):
        if not path.is_dir():
            yield path
        elif not any(above.samefile(path) for above in path.parents):  # a link may form a cycle
            yield from _files_below(path)


def batch_size(batch: Batch) -> int:
    return len(next(iter(batch.values())))


class FolderReader:
    """Reads a folder's files in order of name. Each holds one item or a batch, and is regrouped to a set batch size.

    `model` is the model that takes the batches. It is a re-batched copy if the request changes a fixed batch.
    """

    def __init__(self, model: Model, folder: Path, request: InputRequest, *, with_subfolders: bool = False) -> None:
        self.model = model
        self._request = request
        self.is_stream = bool(request.states)  # then each file is one run as it stands
        self._types = {name: kind for name, kind in input_types(model).items() if name not in request.states}
        with blaming(folder):
            entries = _visible(folder)
            visible = [entry for entry in entries if entry.is_file()]
            inner = [entry for entry in entries if with_subfolders and entry.is_dir()]
            if inner and any(map(is_input_file, visible)):
                log.warning(f"{folder} has input files of its own, so its subfolders are skipped.")
                inner = []
            below = {subfolder.name: [*_files_below(subfolder)] for subfolder in inner}
        visible += itertools.chain(*below.values())
        # An empty subfolder still counts as a class. One that has only other files, such as logs, does not.
        self.subfolders = [name for name, files in below.items() if not files or any(map(is_input_file, files))]
        self.folder = folder
        self.files = list(filter(is_input_file, visible))
        if not self.files:
            skips_subfolders = not with_subfolders and any(map(Path.is_dir, entries))
            hint = " This command reads no subfolders." if skips_subfolders else ""
            raise NetconvError(f"{folder} holds no .npy, .npz or image files.{hint}")
        if skipped := [path.name for path in visible if not is_input_file(path)]:
            log.warning(f"Skipping what is no .npy, .npz or image file in {folder}: {abridged(skipped)}.")
        if request.shapes:
            raise NetconvError("The files of a folder have their own shapes. Leave out --input-shape.")
        if request.batch and self.is_stream:
            raise NetconvError("With --state, each file is one run as it stands. Leave out --batch.")
        example = self.read(self.files[0]) if request.batch else {}
        self._shapes = {name: (request.batch or 0, *array.shape[1:]) for name, array in example.items()}
        self.model = self.fitted(model)
        first = (self.model.graph.inputs[0].shape or [None])[0]
        self.fixed_size = first if isinstance(first, int) and not self.is_stream else None
        self.size = request.batch or self.fixed_size

    def as_stream(self) -> Self:
        other = copy.copy(self)
        other.is_stream = True
        other.fixed_size = other.size = None
        return other

    def read(self, path: Path) -> Batch:
        arrays = read_file(self.model, path, self._request)
        batch = {}
        for name, kind in self._types.items():
            if name not in arrays:
                raise input_error(self.model, f"{path} lacks the input {name!r}.")
            is_item = kind.shape is not None and arrays[name].ndim == len(kind.shape) - 1
            batch[name] = arrays[name][None] if is_item else arrays[name]
        if self.is_stream:
            return arrays | batch
        for name, array in batch.items():  # checked here, since joining files would convert the type or hide the file
            kind = self._types[name]
            if array.dtype != kind.dtype or not fits(array.shape[1:], kind.shape and kind.shape[1:]):
                raise input_error(self.model, f"{path}: the input {name!r} is {TensorType.of(arrays[name])}.")
        if len({array.shape[:1] for array in batch.values()} - {()}) != 1 or not all(a.size for a in batch.values()):
            raise NetconvError(f"{path} must hold the same number of items, one or more, for every input.")
        return batch

    def fitted(self, other: Model) -> Model:
        """Returns a conversion of the model, re-batched for this reader's batches if that is needed."""
        return rebatched(other, concrete_shapes(other, self._shapes)) if self._shapes else other

    def batches(self, *, endless: bool = False) -> Iterator[Batch]:
        if self.is_stream:
            return map(self.read, itertools.cycle(self.files) if endless else self.files)
        return ({name: batch[name] for name in self._types} for batch in self._regrouped(endless=endless))

    def numbered_batches(self) -> Iterator[tuple[Batch, Array]]:
        """Yields each batch with its items' file numbers. A fixed batch is padded with repeats, which have none."""
        for batch in self._regrouped(endless=False):
            files = batch.pop(_FILES)
            size = self.fixed_size or len(files)
            yield {name: a[np.arange(size) % len(a)] if len(a) < size else a for name, a in batch.items()}, files

    def _regrouped(self, *, endless: bool) -> Iterator[Batch]:
        pending: list[Batch] = []
        for number, path in itertools.cycle(enumerate(self.files)) if endless else enumerate(self.files):
            batch = self.read(path)
            pending.append(batch | {_FILES: np.full(batch_size(batch), number)})
            if any(pending[0][name].shape[1:] != array.shape[1:] for name, array in pending[-1].items()):
                raise NetconvError(f"{path} differs in size from the files before it. Use --resize, or --batch 1.")
            size = self.size or batch_size(pending[0])
            if sum(map(batch_size, pending)) >= size:
                whole = joined(pending)
                full = batch_size(whole) // size * size
                yield from (
                    {name: a[start : start + size] for name, a in whole.items()} for start in range(0, full, size)
                )
                rest = {name: array[full:] for name, array in whole.items()}
                pending = [rest] if batch_size(rest) else []
        if pending:
            yield joined(pending)


def joined(batches: Sequence[Batch]) -> Batch:
    if len(batches) == 1:
        return batches[0]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def _stacked(runs: Sequence[Batch]) -> Batch:
    for name, first in runs[0].items():
        if any(outputs[name].shape[1:] != first.shape[1:] for outputs in runs):
            raise NetconvError(f"The output {name!r} changes its size, so its runs cannot be joined. Use equal files.")
    return {name: np.concatenate([np.atleast_1d(outputs[name]) for outputs in runs]) for name in runs[0]}


def run_folder(session: Session, reader: FolderReader) -> Batch:
    """Runs every file, and joins each output along its first axis."""
    if reader.is_stream:
        return _stacked(list(run_stream(session, reader.batches())))
    counts: list[int] = []

    def filled() -> Iterator[Batch]:
        for batch, files in reader.numbered_batches():
            counts.append(len(files))
            yield batch

    results: list[Batch] = []
    for outputs in run_stream(session, filled()):
        count = counts[len(results)]
        size = reader.fixed_size or count
        for name, array in outputs.items():
            if array.shape[:1] != (size,) or (results and array.shape[1:] != results[0][name].shape[1:]):
                raise NetconvError(
                    f"The output {name!r} is {shape_text(array.shape)} for {size} items, which cannot be joined to "
                    "the others along its first axis. Use --resize, or run the files one by one."
                )
        results.append({name: array[:count] for name, array in outputs.items()})
    return joined(results)
