"""What the first-run check has found, by programs, driver and device, with one small file for each verdict."""

import contextlib
import hashlib
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ValidationError

from netconv.base.cache_folder import cache_folder, write_whole
from netconv.runtime.device.devices import Device
from netconv.runtime.device.programs import build_options

_VERSION = 1  # of the check. Raise it when the verdicts of the old one should no longer count.
_UNWRITTEN: dict[Path, "Verdict"] = {}  # those that the cache folder did not take


class Verdict(BaseModel):
    fault: str | None  # None if the programs are right


def verdict_path(sources: Iterable[str], device: Device) -> Path:
    """The programs of one task get one verdict, since only their last result can be compared."""
    programs = (part for source in sources for part in (*build_options(source, device.handle), source))
    text = "\0".join([str(_VERSION), device.identity, *programs])
    return cache_folder() / "checks" / f"{hashlib.sha256(text.encode()).hexdigest()[:32]}.json"


def read_verdict(path: Path) -> Verdict | None:
    """Returns None if the file is absent or damaged, and the programs are then checked again."""
    with contextlib.suppress(OSError, ValidationError):
        return Verdict.model_validate_json(path.read_bytes())
    return _UNWRITTEN.get(path)


def save_verdict(path: Path, verdict: Verdict) -> None:
    try:
        write_whole(path, verdict.model_dump_json().encode())
    except OSError:
        _UNWRITTEN[path] = verdict
