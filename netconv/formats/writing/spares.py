"""Keeps an earlier JSON and its weights usable while both are replaced, however the process ends.

Two files cannot be renamed at once, and the weights go first. So the earlier weights get a second name, under which
the earlier JSON still finds them.
"""

import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from netconv.formats.writing.authorship import DIGEST_LENGTH, recorded_weights
from netconv.formats.writing.replacing import replacing


def spare_name(weights: Path, digest: str) -> Path:
    weights = Path(os.path.realpath(weights))
    return weights.parent / f".{weights.name}.{quote(digest[:DIGEST_LENGTH], safe='')}.earlier"


@contextmanager
def keeping_earlier(description: Path, weights: Path) -> Iterator[None]:
    earlier = recorded_weights(description)
    weights = Path(os.path.realpath(weights))
    spare = next((spare_name(file, digest) for file, digest in earlier.items() if file.resolve() == weights), None)
    try:
        if spare and weights.is_file() and not spare.exists():  # else a save that was killed has made it
            _link_or_copy(weights, spare)
        yield
    except BaseException:
        if spare and spare.exists() and recorded_weights(description) == earlier:
            os.replace(spare, weights)  # which leaves both names if they are one file
        _remove_spares(weights)
        raise
    _remove_spares(weights)


def _link_or_copy(file: Path, name: Path) -> None:
    try:
        os.link(file, name)
    except OSError:  # some file systems have no hard links
        with replacing(name, like=file) as new:
            shutil.copyfile(file, new)


def _remove_spares(weights: Path) -> None:
    for spare in weights.parent.glob(f".{glob.escape(weights.name)}.{'?' * DIGEST_LENGTH}.earlier"):
        spare.unlink(missing_ok=True)
