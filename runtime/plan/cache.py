"""The folder of cached plans, and of what a session needs beside them. It only saves time, so no failure is an error.

A file's name is a digest of all that decides its contents. It is replaced whole and never changed, so processes need
no lock, and one that has mapped a file keeps it. The files that were used longest ago go first.
"""

import mmap
import os
import struct
import sys
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import xxhash

from netconv import base
from netconv.base.cache_folder import cache_folder, mark_used, trim, write_whole
from netconv.base.errors import NetconvError
from netconv.runtime.plan.serialization import Bytes, Record, parts_of, record_from

_DEFAULT_MEBIBYTES = 4096


def plans_folder() -> Path:
    return cache_folder() / "plans"


def most_bytes() -> int:
    given = os.environ.get("NETCONV_PLAN_CACHE_MIB") or str(_DEFAULT_MEBIBYTES)
    if not given.isdecimal():
        raise NetconvError(f"NETCONV_PLAN_CACHE_MIB is a whole number from 0 up, not {given!r}.")
    return int(given) << 20


def _source_digest() -> str:
    """Digests netconv's own files. In a checkout, some of its packages stand beside the first."""
    package = Path(base.__file__).parents[1]
    beside = [package.parent / name for name in ("kernels", "passes", "runtime") if not (package / name).is_dir()]
    digest = xxhash.xxh3_128()
    for root in (package, *beside):
        for folder, _, names in sorted(os.walk(root, followlinks=True)):
            for name in sorted(name for name in names if name.endswith((".py", ".cl"))):
                with suppress(OSError), open(os.path.join(folder, name), "rb", buffering=0) as file:
                    digest.update(file.read())
    return digest.hexdigest()


def _installed_packages() -> list[str]:
    """Lists their names with their versions, many times faster than `importlib.metadata` would."""
    found = set()
    for folder in sys.path:
        with suppress(OSError):
            found |= {name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info"))}
    return sorted(found)


_SOURCE, _PACKAGES = _source_digest(), _installed_packages()


def entry_name(*facts: object) -> str:
    """Digests the facts' `repr`, which must tell them apart, with the versions of netconv and all other packages."""
    return xxhash.xxh3_128_hexdigest(ascii((sys.version, _SOURCE, _PACKAGES, facts)).encode())


def map_entry(name: str) -> mmap.mmap | None:
    path = plans_folder() / name
    mark_used(path)
    with suppress(OSError, ValueError), path.open("rb") as file:  # an empty file cannot be mapped
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    return None


def read_record(name: str, kind: type[Record]) -> Record | None:
    """Returns None if the entry is absent or damaged."""
    with suppress(NetconvError):
        if (data := map_entry(name)) is not None:
            return record_from(data, kind)
    return None


def write_record(name: str, record: object) -> None:
    if _source_digest() != _SOURCE:  # netconv has been upgraded while this process runs
        return
    # The format holds neither huge numbers nor tensors of strings.
    with suppress(OverflowError, TypeError, struct.error):
        write_entry(name, parts_of(record))


def write_entry(name: str, parts: Sequence[Bytes]) -> None:
    if sum(map(len, parts)) <= most_bytes():
        with suppress(OSError):
            write_whole(plans_folder() / name, *parts)
            trim(plans_folder(), most_bytes())
