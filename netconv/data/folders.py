"""A folder of inputs, read in batches while the device computes."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from netconv.conversion.rebatching import rebatched
from netconv.data.images import is_picture
from netconv.data.inputs import InputRequest, read_file
from netconv.formats.files import blaming
from netconv.model.errors import NetconvError, abridged
from netconv.model.graph import Model
from netconv.model.signature import concrete_shapes, input_error, input_types
from netconv.model.types import Array, shape_text
from netconv.runtime.session import Session, run_stream

log = logging.getLogger(__name__)

Batch = dict[str, Array]


def folder_of(request: InputRequest) -> Path | None:
    folders = [Path(entry) for entry in request.files if Path(entry).is_dir()]
    if folders and len(request.files) > 1:
        raise NetconvError(f"The folder {folders[0]} must be the only --input.")
    return folders[0] if folders else None


def is_input_file(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz") or is_picture(path)


def _size(batch: Batch) -> int:
    return len(next(iter(batch.values())))


class FolderReader:
    """Files come in order of name. Each holds one item or a batch, and is regrouped if a batch size is set."""

    def __init__(self, model: Model, folder: Path, request: InputRequest) -> None:
        """`self.model` takes the batches. It is a re-batched copy, if the request changes a fixed batch."""
        self.model, self._request, self.is_stream = model, request, bool(request.states)
        self._types = {name: kind for name, kind in input_types(model).items() if name not in request.states}
        with blaming(folder):
            visible = sorted(path for path in folder.iterdir() if path.is_file() and not path.name.startswith("."))
        self.files = list(filter(is_input_file, visible))
        if not self.files:
            raise NetconvError(f"{folder} holds no .npy, .npz or image files.")
        if skipped := [path.name for path in visible if not is_input_file(path)]:
            log.warning(f"Skipping what is no .npy, .npz or image file in {folder}: {abridged(skipped)}.")
        if request.shapes:
            raise NetconvError("The files of a folder have their own shapes. Leave out --input-shape.")
        if request.batch and self.is_stream:
            raise NetconvError("With --state, each file is one run as it stands. Leave out --batch.")
        if request.batch:
            shapes = {name: (request.batch, *array.shape[1:]) for name, array in self._read(self.files[0]).items()}
            self.model = rebatched(model, concrete_shapes(model, shapes))
        first = (self.model.graph.inputs[0].shape or [None])[0]
        self.fixed_size = first if isinstance(first, int) and not self.is_stream else None
        self.size = request.batch or self.fixed_size

    def _read(self, path: Path) -> Batch:
        arrays = read_file(self.model, path, self._request)
        batch = {}
        for name, kind in self._types.items():
            if name not in arrays:
                raise input_error(self.model, f"{path} lacks the input {name!r}.")
            is_item = kind.shape is not None and arrays[name].ndim == len(kind.shape) - 1
            batch[name] = arrays[name][None] if is_item else arrays[name]
        if self.is_stream:
            return arrays | batch
        if len({array.shape[:1] for array in batch.values()} - {()}) != 1 or not all(a.size for a in batch.values()):
            raise NetconvError(f"{path} must hold the same number of items, one or more, for every input.")
        return batch

    def batches(self, *, endless: bool = False) -> Iterator[Batch]:
        held: list[Batch] = []
        for path in itertools.cycle(self.files) if endless else self.files:
            if self.is_stream:
                yield self._read(path)
                continue
            held.append(self._read(path))
            if any(held[0][name].shape[1:] != array.shape[1:] for name, array in held[-1].items()):
                raise NetconvError(f"{path} differs in size from the files before it. Use --resize, or --batch 1.")
            size = self.size or _size(held[0])
            if sum(map(_size, held)) >= size:
                whole = _joined(held)
                full = _size(whole) // size * size
                yield from (
                    {name: a[start : start + size] for name, a in whole.items()} for start in range(0, full, size)
                )
                held = [{name: array[full:] for name, array in whole.items()}] * (full < _size(whole))
        if held:
            yield _joined(held)


def _joined(batches: Sequence[Batch]) -> Batch:
    return (
        batches[0] if len(batches) == 1 else {name: np.concatenate([b[name] for b in batches]) for name in batches[0]}
    )


def _stacked(runs: Sequence[Batch]) -> Batch:
    for name, first in runs[0].items():
        if any(outputs[name].shape[1:] != first.shape[1:] for outputs in runs):
            raise NetconvError(f"The output {name!r} changes its size, so its runs cannot be joined. Use equal files.")
    return {name: np.concatenate([np.atleast_1d(outputs[name]) for outputs in runs]) for name in runs[0]}


def run_folder(session: Session, reader: FolderReader) -> Batch:
    """Each output of all items, joined along its first axis."""
    if reader.is_stream:
        return _stacked(list(run_stream(session, reader.batches())))
    counts: list[int] = []

    def filled() -> Iterator[Batch]:
        """A model of a fixed batch size gets its last batch filled up with repeats."""
        for batch in reader.batches():
            counts.append(count := _size(batch))
            size = reader.fixed_size or count
            yield {name: array[np.arange(size) % count] for name, array in batch.items()} if count < size else batch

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
    return _joined(results)
