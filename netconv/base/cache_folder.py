"""The user's cache folder, which several processes may share. It holds native code, so only its user may write it."""

import os
from pathlib import Path

import platformdirs

from netconv.base.temporaries import temporary_file

_PRIVATE = 0o700


def cache_folder() -> Path:
    return Path(os.environ.get("NETCONV_CACHE_DIR") or platformdirs.user_cache_path("netconv"))


def write_whole(path: Path, content: bytes) -> None:
    """No reader sees the file in part."""
    if path.is_relative_to(root := cache_folder()):
        root.mkdir(_PRIVATE, parents=True, exist_ok=True)
    path.parent.mkdir(_PRIVATE, parents=True, exist_ok=True)
    with temporary_file(path.parent) as temporary:
        temporary.write_bytes(content)
        temporary.replace(path)
