"""The user's cache folder, which several processes may share."""

import os
from pathlib import Path

import platformdirs

from netconv.model.temporaries import temporary_file


def cache_folder() -> Path:
    return Path(os.environ.get("NETCONV_CACHE_DIR") or platformdirs.user_cache_path("netconv"))


def write_whole(path: Path, content: bytes) -> None:
    """No reader sees the file in part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with temporary_file(path.parent) as temporary:
        temporary.write_bytes(content)
        temporary.replace(path)
