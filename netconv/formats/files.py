"""File handling that every format shares."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from netconv.base.errors import NetconvError


def sha256_of(paths: Iterable[Path]) -> str:
    """The digest of the files' bytes, one after another."""
    digest = hashlib.sha256()
    block = memoryview(bytearray(8 << 20))  # large, since a thread waits for the GIL after each block
    for path in paths:
        with path.open("rb") as file:
            while count := file.readinto(block):
                digest.update(block[:count])
    return digest.hexdigest()


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Turns what goes wrong with a file into one error that names it."""
    try:
        yield
    except OSError as error:
        raise NetconvError(f"{path}: {error.strerror or error}.") from error
    except UnicodeDecodeError as error:
        raise NetconvError(f"{path} is not UTF-8 text. Save it as UTF-8.") from error
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in first["loc"])
        raise NetconvError(f"{path}: {place.lstrip('.') or 'top level'}: {first['msg']}.") from error
    except NetconvError as error:
        if str(error).startswith(str(path)):
            raise
        raise type(error)(f"{path}: {error}") from error


def refuse_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(64).startswith(b"version https://git-lfs"):
            raise NetconvError(f"{path} is a Git LFS pointer. Fetch the real file with `git lfs pull`.")


def read_json(path: Path) -> Any:
    text = path.read_text(encoding="utf-8-sig")
    try:
        content = json.loads(text, object_pairs_hook=_without_repeats)
        json.dumps(content, ensure_ascii=False).encode()  # rejects half a surrogate pair
        return content
    except (ValueError, RecursionError) as error:
        raise NetconvError(f"it is not valid JSON: {error}.") from error


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise ValueError(f"the key {key!r} appears twice in one object")
        content[key] = value
    return content
