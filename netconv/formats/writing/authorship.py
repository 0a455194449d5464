"""Tells by a file's content whether netconv wrote it."""

import itertools
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from netconv.base.errors import NetconvError
from netconv.formats.files import read_json, sha256_of
from netconv.formats.writing.companions import recorded_file

PRODUCER = "netconv"
HDF5_MARK = b"written by netconv"
DIGEST_LENGTH = 16  # in the name of an ONNX data file

_START_BYTES = 4096
_MOST_DESCRIPTION_BYTES = 256 << 20
_JSON_START = rb'\{\s*"format": "netconv",\s*"version": \d+,\s*"opset"'
# How our files start. One that was cut short, or has lost its other half, still does.
_STARTS = (
    _JSON_START,
    rb"netconv plan",
    rb"\x89HDF.*" + HDF5_MARK,
    rb'DLPW.{4}\{"producer":"netconv"',
    rb"\x08.\x12\x07netconv",  # ONNX: ir_version, then producer_name
    r"<!DOCTYPE html>.*<title>[^<]* · netconv</title>\s*<style>".encode(),
)


def is_ours(path: Path, descriptions: Iterable[Path] = ()) -> bool:
    """Whether netconv wrote the file.

    Weights without a mark count if one of `descriptions`, or one beside them, records their name and digest.
    """
    if not path.is_file():
        return False
    if _starts_as(path, _STARTS) or is_onnx_data(path) or recorded_weights(path):
        return True
    beside = (file for file in path.parent.iterdir() if file.suffix.lower() in (".js", ".json"))
    digests = {
        digest
        for description in itertools.chain(descriptions, beside if path.suffix in (".h5", ".dlp") else ())
        for file, digest in recorded_weights(description).items()
        if file.is_file() and file.samefile(path)
    }
    return bool(digests) and sha256_of([path]) in digests


def _starts_as(path: Path, patterns: Iterable[bytes]) -> bool:
    with path.open("rb") as file:
        start = file.read(_START_BYTES)
    return any(re.match(pattern, start, re.DOTALL) for pattern in patterns)


def holds_checkpoint(path: Path) -> bool:
    with suppress(OSError, ValueError, NetconvError):  # a file that cannot be read is of no use as one
        return path.is_file() and _starts_as(path, [_JSON_START]) and "training" in read_json(path)
    return False


def is_onnx_data(path: Path) -> bool:
    """Whether this is ONNX data that netconv wrote. Such a file is named by its content."""
    named = re.search(rf"\.([0-9a-f]{{{DIGEST_LENGTH}}})\.data$", path.name)
    return named is not None and path.is_file() and sha256_of([path]).startswith(named[1])


def recorded_weights(description: Path) -> dict[Path, str]:
    """The files and digests in a JSON of either kind that netconv wrote. Any other file has none."""
    with suppress(OSError, ValueError, NetconvError, LookupError, TypeError, AttributeError):
        if description.is_file() and description.stat().st_size < _MOST_DESCRIPTION_BYTES:
            content: dict[str, Any] = read_json(description) if PRODUCER.encode() in description.read_bytes() else {}
            if content.get("format") == PRODUCER:
                return {recorded_file(content["weights"]["file"], description): str(content["weights"]["sha256"])}
            return {recorded_file(name, description): str(sha) for name, sha in content["netconv_weights"].items()}
    return {}
