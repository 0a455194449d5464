"""The user's cache folder, which several processes may share."""

import os
import uuid
from pathlib import Path

import platformdirs


def cache_folder() -> Path:
    return Path(os.environ.get("NETCONV_CACHE_DIR") or platformdirs.user_cache_path("netconv"))


def write_whole(path: Path, content: bytes) -> None:
    """No reader sees the file in part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{uuid.uuid4().hex}")
    temporary.write_bytes(content)
    temporary.replace(path)
