"""A model's files, as they were when its session opened.

A session may need them again at any time, for sizes that its cached plan lacks. By then the program may have changed or
removed them, as it may under ONNX Runtime. So the cache keeps a copy of each.
"""

import hashlib
import mmap
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import xxhash

from netconv.base.errors import NetconvError
from netconv.onnxruntime.errors import NoSuchFile
from netconv.runtime.plan.cache import map_entry, most_bytes, write_entry

Result = TypeVar("Result")

_MODEL = ""  # the model's own file, among the locations of its external data
_MOST_COPIES = 32  # each holds a file descriptor, and a model may have a file for each weight


class ModelFiles:
    def __init__(self, source: str | bytes, data_folder: str) -> None:
        """`data_folder` has the external data of a model that is given as bytes."""
        self._paths: dict[str, Path] = {}
        self._copies: dict[str, bytes | mmap.mmap] = {}
        self._sizes: dict[str, int] = {}
        self.digests: dict[str, str] = {}
        if isinstance(source, bytes):
            self._title = "The model"
            self._folders = [Path(data_folder).resolve()]
            self._copies[_MODEL], self._sizes[_MODEL] = source, len(source)
            self.digests[_MODEL] = xxhash.xxh3_128_hexdigest(source)
            return
        self._title, path = source, Path(source).absolute()
        # In a cache such as Hugging Face's, the model and its data are links to files in another folder.
        self._folders = [path.parent.resolve(), path.resolve().parent]
        if not path.is_file():
            raise NoSuchFile(f"{source}: there is no such file.")
        self._add(_MODEL, path)

    @property
    def total_bytes(self) -> int:
        return sum(self._sizes.values())

    def add_external(self, locations: Iterable[str]) -> None:
        for location in locations:
            candidates = [folder / location for folder in self._folders]
            path = next(filter(os.path.isfile, candidates), None)
            if path is None:
                raise NetconvError(f"{self._title}: its external data {candidates[0]} is missing. Keep them together.")
            climbs = os.path.isabs(location) or os.pardir in Path(location).parts
            if climbs or not any(map(path.resolve().is_relative_to, self._folders)):
                raise NetconvError(
                    f"{self._title}: its external data {location!r} lies outside its folder. Move it in."
                )
            self._add(location, path)

    def _add(self, location: str, path: Path) -> None:
        try:
            self.digests[location], self._sizes[location] = _digest(path), path.stat().st_size
            self._paths[location] = path
        except OSError as error:
            raise NetconvError(f"{path}: {error.strerror or error}.") from error

    def hold_copies(self) -> bool:
        """Opens the cache's copies, after writing those that it lacks. Returns whether it has one of each file."""
        if 2 * self.total_bytes > most_bytes():  # the copies and the plan would push each other out
            return False
        if len(self._paths) > _MOST_COPIES:
            return False
        for location, path in self._paths.items():
            name = f"{self.digests[location]}.copy"
            if (copy := map_entry(name)) is None or len(copy) != self._sizes[location]:
                with suppress(OSError, ValueError), path.open("rb") as file:
                    write_entry(name, [memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))])
                copy = map_entry(name)
            if copy is not None:
                self._copies[location] = copy
        return self._copies.keys() == self.digests.keys()

    def read(self, reader: Callable[[Path], Result]) -> Result:
        """Calls `reader` with the model's path. That is a temporary one, unless the files are still as they were."""
        if _MODEL in self._paths and self._are_in_place():
            result = self._read(reader, self._paths[_MODEL])
            if self._are_in_place():
                return result
        with tempfile.TemporaryDirectory(prefix="netconv-", ignore_cleanup_errors=True) as folder:
            model = Path(folder, f"{self.digests[_MODEL]}.onnx")
            for location in self.digests:
                self._restore(location, Path(folder, location) if location else model)
            return self._read(reader, model)

    def _read(self, reader: Callable[[Path], Result], path: Path) -> Result:
        try:
            return reader(path)
        except OSError as error:
            raise NetconvError(f"{self._title}: {error.strerror or error}.") from error
        except NetconvError as error:
            error.args = (f"{self._title}: {error}",)
            raise

    def _are_in_place(self) -> bool:
        """netconv reads external data only from the folder in which the model really lies."""
        return all(
            path.resolve().is_relative_to(self._folders[-1]) and self._is_unchanged(location, path)
            for location, path in self._paths.items()
        )

    def _is_unchanged(self, location: str, path: Path) -> bool:
        with suppress(OSError):
            return _digest(path) == self.digests[location]
        return False

    def _restore(self, location: str, target: Path) -> None:
        with suppress(OSError):
            target.parent.mkdir(parents=True, exist_ok=True)
            copy = self._copies.get(location)
            if copy is not None and xxhash.xxh3_128_hexdigest(memoryview(copy)) == self.digests[location]:
                target.write_bytes(copy)
                return
            if self._is_unchanged(location, Path(shutil.copyfile(self._paths[location], target))):
                return
        raise NetconvError(
            f"{self._title} must be read again, but it has changed or {tempfile.gettempdir()} is full. "
            "Open a new session."
        )


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
