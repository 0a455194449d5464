"""Writes a file whole or not at all: through links, into pipes and devices, and with the mode that it had."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from netconv.base.temporaries import temporary_file
from netconv.formats.files import blaming

_PRIVATE = 0o600
_MOST_LINKS = 40


def descriptor_of(path: Path) -> int | None:
    """The number of the open file that a name such as /dev/stdout stands for."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        if not os.path.islink(path):
            break
        path = path.parent / path.readlink()
    return None


def is_stream(path: Path) -> bool:
    """A pipe, a device or an open file, which is written into and cannot be replaced."""
    is_special = os.path.exists(path) and not os.path.isfile(path) and not os.path.isdir(path)
    return is_special or descriptor_of(path) is not None


def is_null_device(path: Path) -> bool:
    return os.path.realpath(path) == os.path.realpath(os.devnull)


@contextmanager
def replacing(target: Path, *, like: Path | None = None) -> Iterator[Path]:
    """A temporary file, which becomes `target` only if the block succeeds. A new target gets the mode of `like`."""
    if is_stream(target):  # HDF5 and zip files are written by seeking, which a pipe cannot do
        with temporary_file(Path(tempfile.gettempdir()), _PRIVATE) as temporary:
            yield temporary
            descriptor = descriptor_of(target)  # opening it again by name would empty a file that the shell appends to
            stream = target.open("wb") if descriptor is None else open(descriptor, "wb", closefd=False)  # noqa: SIM115
            with stream, temporary.open("rb") as content:
                shutil.copyfileobj(content, stream)
        return
    earlier = next((path.stat() for path in (target, like) if path and path.is_file()), None)
    target = Path(os.path.realpath(target))
    target.parent.mkdir(parents=True, exist_ok=True)
    with temporary_file(target.parent, _PRIVATE if earlier else 0o666) as temporary:
        yield temporary
        if earlier:
            _copy_access(earlier, temporary)
        os.replace(temporary, target)


def _copy_access(earlier: os.stat_result, path: Path) -> None:
    if hasattr(os, "chown"):
        for owner, group in ((-1, earlier.st_gid), (earlier.st_uid, -1)):
            with suppress(OSError):
                os.chown(path, owner, group)
    withheld = 0 if path.stat().st_gid == earlier.st_gid else stat.S_IRWXG  # they were another group's rights
    with suppress(OSError):  # some file systems have no modes
        path.chmod(earlier.st_mode & 0o777 & ~withheld)


def write_text(path: Path, text: str) -> None:
    with blaming(path), replacing(path) as new:
        new.write_text(text, encoding="utf-8", newline="")
