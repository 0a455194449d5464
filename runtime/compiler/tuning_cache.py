"""The kernels that tuning found best, by device and problem. They serve every model that has such a layer."""

import contextlib
import dataclasses
import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated

from pydantic import Field, PositiveInt, TypeAdapter, ValidationError

from netconv.base.cache_folder import cache_folder, write_whole
from netconv.kernels.core.formula import Output, Term, walk
from netconv.kernels.core.problems import Problem
from netconv.kernels.core.target import Target
from netconv.kernels.core.view import View


@dataclasses.dataclass(frozen=True)
class TunedConfig:
    kernel: str
    local_size: Annotated[tuple[PositiveInt, ...], Field(min_length=1, max_length=3)] | None = None
    version: str = ""  # of the kernel when it was measured. With any other version, this result does not count.


_HINTS = ("loop", "density")
_FILE = TypeAdapter(dict[str, TunedConfig])


def problem_key(problem: Problem, target: Target) -> str:
    """Returns a key that is the same for problems that differ only in their data and where it lies."""
    return hashlib.sha256(repr((_describe(problem), target)).encode()).hexdigest()[:24]


def _describe(part: object) -> object:
    if isinstance(part, View):
        return part.shape, part.strides, part.dtype.name, part.is_constant
    if isinstance(part, Output):
        return [
            piece.code if isinstance(piece, Term) else _describe(piece) for piece in (part.view, *walk(part.expression))
        ]
    if isinstance(part, Problem):
        return type(part).__name__, [_describe(value) for name, value in vars(part).items() if name not in _HINTS]
    return part


def _path(identity: str) -> Path:
    return cache_folder() / "tuning" / f"{hashlib.sha256(identity.encode()).hexdigest()[:24]}.json"


def read_tuned(identity: str) -> dict[str, TunedConfig]:
    """Returns the device's results. There are none if the file is absent or damaged, since it only saves time."""
    with contextlib.suppress(OSError, ValidationError):
        return _FILE.validate_json(_path(identity).read_bytes())
    return {}


def save_tuned(identity: str, results: Mapping[str, TunedConfig | None]) -> Path:
    """Adds the results to the device's file. None removes an earlier result."""
    merged = {**read_tuned(identity), **results}
    write_whole(_path(identity), _FILE.dump_json({key: config for key, config in merged.items() if config}, indent=1))
    return _path(identity)
