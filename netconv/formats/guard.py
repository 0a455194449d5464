"""The check before every write. It protects the files that are read, and others' files that the user did not name."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.formats.files import blaming, read_json
from netconv.formats.opening import kind_of, source_files
from netconv.formats.writing.authorship import holds_checkpoint, is_ours, recorded_weights
from netconv.formats.writing.replacing import is_null_device, is_stream


class WriteGuard:
    def __init__(self, reads: Iterable[Path], *, force: bool = False) -> None:
        """`reads` are the files that are read. It is iterated only if an output exists already."""
        self._reads = reads
        self._force = force

    @cached_property
    def _read_files(self) -> list[Path]:
        return [path for path in self._reads if os.path.isfile(path)]

    def read_as(self, path: Path) -> Path | None:
        """The name under which this file is read, which differs for a link of either kind."""
        return next((read for read in self._read_files if path.samefile(read)), None) if path.is_file() else None

    def check(self, named: Sequence[Path] = (), derived: Sequence[Path] = (), *, is_checkpoint: bool = False) -> None:
        """Refuses outputs that must not be written. The user chose the `named` ones, and netconv the `derived`.

        A checkpoint cannot be made again, so only another one replaces it without `force`.
        """
        outputs = [path for path in (*named, *derived) if not is_null_device(path)]
        if len({os.path.realpath(path) for path in outputs}) < len(outputs):
            raise NetconvError(f"The outputs {', '.join(map(str, outputs))} need different names.")
        for path in outputs:
            with blaming(path):
                if read := self.read_as(path):
                    alias = "" if os.path.abspath(read) == os.path.abspath(path) else f" (as {read})"
                    raise NetconvError(
                        f"{path} is read{alias}, so writing it would overwrite the source or an input. "
                        "Choose another name for the output."
                    )
                _require_writable(path)
                if not self._force and not is_checkpoint and holds_checkpoint(path):
                    raise NetconvError(
                        f"{path} is a checkpoint of a training. "
                        "Choose another name for the output, or replace it with --force."
                    )
        for path in derived:
            with blaming(path):
                if path in outputs and path.exists() and not self._force and not is_ours(path, outputs):
                    raise NetconvError(
                        f"{path} exists, and netconv did not write it, or it has changed since. "
                        "Choose another name for the output, or replace it with --force."
                    )


def require_suffix(path: Path, taker: str, *suffixes: str) -> None:
    """Refuses any other suffix, so that a mistyped name cannot overwrite a model. `taker` is a flag or a function."""
    if path.suffix.lower() not in suffixes and not is_stream(path):
        raise NetconvError(f"{taker} takes a file whose name ends in {suffixes[0]}, not {path}.")


def _require_writable(path: Path) -> None:
    """Checks early that an output can be written, so that no long run fails at its end."""
    if path.is_dir():
        raise NetconvError(f"{path} is a folder, and cannot be an output. Give a file name.")
    if is_stream(path):
        return
    with suppress(FileNotFoundError):
        # A rename would succeed all the same, and root may write anything.
        if not path.stat().st_mode & 0o222 or not os.access(path, os.W_OK):
            raise NetconvError(f"{path} is read-only. Make it writable, or choose another name.")
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if not os.access(folder, os.W_OK):
        raise NetconvError(f"{path} cannot be written, since the folder {folder} is read-only. Choose another.")


def model_files(path: Path) -> Iterator[Path]:
    """A model of any kind, its weights and, if it is converted, its source with that one's weights."""
    yield path
    with suppress(NetconvError, LookupError, TypeError, ValueError), blaming(path):  # opening it will say what is wrong
        if path.is_file() and kind_of(path) == "netconv":
            yield from recorded_weights(path)
            path = Path(os.path.normpath(path.resolve().parent / read_json(path)["source"]["file"]))
        yield from files_of_source(path)


def files_of_source(path: Path) -> Iterator[Path]:
    """Yields a source and its weights files, as far as they can be found. The source may be gone or damaged."""
    yield path
    with suppress(NetconvError), blaming(path):
        if path.is_file():
            yield from source_files(path)
