"""The user's cache folder, which several processes may share. It holds native code, so only its user may write it."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from netconv.base.temporaries import temporary_file

_PRIVATE = 0o700


def cache_folder() -> Path:
    return Path(os.environ.get("NETCONV_CACHE_DIR") or platformdirs.user_cache_path("netconv"))


def made_cache_folder() -> Path:
    (root := cache_folder()).mkdir(_PRIVATE, parents=True, exist_ok=True)
    return root


def write_whole(path: Path, *parts: bytes | memoryview) -> None:
    """No reader sees the file in part."""
    if path.is_relative_to(cache_folder()):
        made_cache_folder()
    path.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
    with temporary_file(path.parent) as temporary:
        with temporary.open("wb") as file:
            file.writelines(parts)
        temporary.replace(path)


def mark_used(path: Path) -> None:
    with suppress(OSError):
        os.utime(path)


def trim(folder: Path, most_bytes: int) -> None:
    """Removes the files that were written or used longest ago, until the rest fit. Other processes may do the same."""
    files = []
    with os.scandir(folder) as entries:
        for entry in entries:
            with suppress(OSError):
                status = entry.stat()
                files.append((status.st_mtime_ns, status.st_size, entry.path))
    total = 0
    for _, size, path in sorted(files, reverse=True):
        total += size
        if total > most_bytes:
            with suppress(OSError):
                os.unlink(path)
