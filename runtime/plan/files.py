"""Opens a plan's file."""

import mmap
import os
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.runtime.plan.compiled import CompiledPlan
from netconv.runtime.plan.serialization import MAGIC, from_bytes


def is_plan(source: object) -> bool:
    """Whether this is the path of a plan, by its suffix or else by its first bytes."""
    if not isinstance(source, str | os.PathLike):
        return False
    if Path(source).suffix.lower() == ".plan":
        return True
    if not os.path.isfile(source) or not os.access(source, os.R_OK):
        return False
    with open(source, "rb") as file:
        return file.read(len(MAGIC)) == MAGIC


def read_plan(path: Path) -> CompiledPlan:
    """Maps the file, so that all sessions and processes share one copy of the weights."""
    try:
        with path.open("rb") as file:
            is_empty = not os.fstat(file.fileno()).st_size  # which cannot be mapped
            return from_bytes(b"" if is_empty else mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    except OSError as error:
        raise NetconvError(f"{path}: {error.strerror or error}.") from error
    except NetconvError as error:
        raise NetconvError(f"{path}: {error}") from error
