"""The items of a data set, which calibration and searches take parts of and read many times."""

import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from netconv.analysis.signature import checked_inputs, has_batch, input_types
from netconv.analysis.states import named_states, starting_shapes
from netconv.base.errors import NetconvError
from netconv.data.array_files import write_arrays
from netconv.data.folders import Batch, FolderReader, joined
from netconv.data.images import ImageOptions, is_picture
from netconv.data.inputs import InputRequest
from netconv.formats.files import blaming
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.runtime.compiler.compiler import Compiler

# Tells whether the first axis of a file's inputs holds items that the model treats each by itself.
MaySplit = Callable[[Batch], bool]


def checked_source(given: Any, images: ImageOptions, option: str) -> Path | Iterable[Any]:
    """Returns the folder or the iterable that the user gave for this option."""
    if isinstance(given, str | os.PathLike):
        if not (folder := Path(given).expanduser()).is_dir():
            raise NetconvError(f"{option} takes a folder of .npy, .npz or image files, and {folder} is none.")
        return folder
    if not isinstance(given, Iterable) or isinstance(given, Mapping):
        raise NetconvError(f"The inputs must be a folder or an iterable, and not this {type(given).__name__}.")
    if images != ImageOptions():
        raise NetconvError("resize, crop, mean and std apply to a folder of images, and the inputs are none.")
    return given


@dataclass(frozen=True)
class Samples:
    """Items of a folder, in a shuffled order that depends on nothing but the folder. Only their places are in memory.

    An item is one entry of a file's batch. It is the whole file if the first axis is no batch, or the model has states.
    """

    reader: FolderReader
    places: Array  # [items, 2]: the number of each item's file, and its position there
    keeper: object = None  # keeps a temporary folder alive

    @classmethod
    def of(
        cls,
        model: Model,
        given: Path | Iterable[Any],
        images: ImageOptions,
        may_split: MaySplit,
        most: int | None = None,
    ) -> Self:
        """`given` comes from `checked_source`."""
        if isinstance(given, Path):
            return cls._of_folder(model, given, images, may_split)[:most]
        return cls._of_iterable(model, itertools.islice(given, most), may_split)[:most]

    @classmethod
    def _of_folder(cls, model: Model, folder: Path, images: ImageOptions, may_split: MaySplit) -> Self:
        request = InputRequest(images=images, states=named_states(model))
        reader = FolderReader(model, folder, request, with_subfolders=True)
        if (counts := _item_counts(reader, may_split)) is None:
            reader = reader.as_stream()
            counts = [1] * len(reader.files)
        places = np.stack([np.repeat(np.arange(len(counts)), counts), np.concatenate([*map(np.arange, counts)])], 1)
        # The legacy generator's numbers are the same in every version of NumPy.
        return cls(reader, places[np.random.RandomState(0).permutation(len(places))])

    @classmethod
    def _of_iterable(cls, model: Model, inputs: Iterable[Any], may_split: MaySplit) -> Self:
        """Writes what `Session.run` would take to temporary files, so that a generator is read once."""
        folder, states = tempfile.TemporaryDirectory(prefix="netconv-"), named_states(model)
        number = -1
        for number, given in enumerate(inputs):
            try:
                arrays = checked_inputs(model, given, optional=states)
            except NetconvError as error:
                raise type(error)(f"Entry {number} of the inputs: {error}") from error
            write_arrays(Path(folder.name, f"{number:09}.npz"), arrays)
        if number < 0:
            raise NetconvError("The inputs are empty. A generator can be used only once.")
        return replace(cls._of_folder(model, Path(folder.name), ImageOptions(), may_split), keeper=folder)

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, part: slice | Array) -> Self:
        return replace(self, places=self.places[part])

    def batches(self, most: int = 1) -> Iterator[tuple[Batch, Array]]:
        """Yields batches of items of one shape, each with its items' places. A fixed batch is filled with repeats."""
        reader = self.reader
        if reader.is_stream:
            yield from ((self._completed(batch, reader.files[place[0]]), place[None]) for batch, place in self._items())
            return
        for _, alike in itertools.groupby(self._items(), lambda item: [array.shape for array in item[0].values()]):
            while group := list(itertools.islice(alike, reader.fixed_size or most)):
                items = list(itertools.islice(itertools.cycle(group), reader.fixed_size or len(group)))
                yield joined([batch for batch, _ in items]), np.stack([place for _, place in group])

    def _items(self) -> Iterator[tuple[Batch, Array]]:
        in_order = self.places[np.lexsort(self.places.T[::-1])]
        for number, places in itertools.groupby(in_order, lambda place: place[0]):
            path = self.reader.files[number]
            batch = self.reader.read(path)
            for place in places:
                item = batch if self.reader.is_stream else {name: a[place[1], None] for name, a in batch.items()}
                if any(array.dtype.kind == "f" and np.isnan(array).any() for array in item.values()):
                    raise NetconvError(f"{path} holds NaN. Leave it out.")
                yield item, place

    def _completed(self, batch: Batch, path: Path) -> Batch:
        """Checks a whole file, and adds the states that it leaves out, as a session's first run would."""
        model = self.reader.model
        states, types = named_states(model), input_types(model)
        with blaming(path):
            batch = checked_inputs(model, batch, optional=states)
            known = {name: array.shape for name, array in batch.items()}
            shapes = starting_shapes(model, states, known, lambda trial: Compiler(model).tensor_shapes(trial))
        return batch | {name: np.zeros(shape, types[name].dtype) for name, shape in shapes.items()}


def _item_counts(reader: FolderReader, may_split: MaySplit) -> list[int] | None:
    """Returns how many items each file holds, or None if the files must stay whole."""
    if reader.is_stream or not all(has_batch(reader.model, name) for name in input_types(reader.model)):
        return None
    whole = reader.as_stream()
    counts = []
    is_tested = False
    for file in reader.files:
        batch = {} if is_picture(file) else whole.read(file)
        sizes = {array.shape[:1] for array in batch.values()} or {(1,)}
        if len(sizes) > 1 or sizes == {()}:
            return None
        counts.append(sizes.pop()[0])
        if counts[-1] != 1 and not is_tested:
            is_tested = True
            if not may_split(reader.read(file)):
                return None
    return counts
