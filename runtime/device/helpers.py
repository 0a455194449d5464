"""Child processes: for work that may end a process, and for builds, since drivers compile one program at a time."""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from netconv.base.cache_folder import cache_folder, write_whole
from netconv.base.cores import usable_cores
from netconv.runtime.device import child
from netconv.runtime.device.opencl import cl

if TYPE_CHECKING:
    from netconv.runtime.device.devices import Device

_KERNELS_EACH = 10  # a helper takes as long to start as a few take to build
_MOST_HELPERS = 7
_PATIENCE = 120  # seconds


def child_calling(function: Callable[..., object], *arguments: object) -> dict[str, Any]:
    """Keywords for `subprocess`. The function gets the arguments as text. The child ends when this process does."""
    python = [sys.executable, "-P", "-c", f"import {child.__name__} as child; child.main()"]
    call = os.getpid(), function.__module__, function.__name__, *arguments
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    paths["NETCONV_CACHE_DIR"] = os.path.abspath(cache_folder())
    return {"args": [*python, *map(str, call)], "env": os.environ | paths}


@contextlib.contextmanager
def built_side_by_side(device: "Device", sources: Sequence[str]) -> Iterator[Iterator[str]]:
    """Gives each source once: first those that no helper has taken, and then theirs, which are in the cache by then.

    Helpers only fill the cache. So if one fails, its programs are built here, with whatever error they have.
    """
    missing = sorted((source for source in sources if not device.programs.is_stored(source)), key=len, reverse=True)
    kernels = sum(max(source.count("#define KERNEL "), 1) for source in missing)  # a merged program has several
    count = min(usable_cores() - 1, kernels // _KERNELS_EACH, len(missing) - 1, _MOST_HELPERS)
    helpers: list[subprocess.Popen[bytes]] = []

    def in_order() -> Iterator[str]:
        own = set()
        for source in _claimed(queue.fileno(), width) if helpers else missing:
            own.add(source)
            yield source
        for helper in helpers if len(own) < len(missing) else ():
            with contextlib.suppress(subprocess.TimeoutExpired):
                helper.wait(_PATIENCE)
        yield from (source for source in sources if source not in own)

    with contextlib.ExitStack() as cleanup:
        with contextlib.suppress(OSError):
            if count > 0:
                write_whole(cache_folder() / "programs" / "writable", b"")  # or they would build for nothing
                # The file has no name, so nothing is left of it however this process ends.
                queue = cleanup.enter_context(tempfile.TemporaryFile())
                width = _fill(queue.fileno(), missing)
                quiet: dict[str, Any] = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
                for _ in range(count):
                    helper = subprocess.Popen(**child_calling(help_build, device.index, width), stdin=queue, **quiet)
                    helpers.append(cleanup.enter_context(helper))
                    cleanup.callback(helper.kill)
        yield in_order()


def _fill(queue: int, sources: Sequence[str]) -> int:
    """Writes the sources as records of one width, and returns that."""
    records = [source.encode() for source in sources]
    width = max(map(len, records))
    with open(queue, "wb", closefd=False) as file:
        file.writelines(record.ljust(width, b"\0") for record in records)
    os.lseek(queue, 0, os.SEEK_SET)
    return width


def _claimed(queue: int, width: int) -> Iterator[str]:
    """The processes share the file's position, and so each record goes to one."""
    while record := os.read(queue, width):
        yield record.rstrip(b"\0").decode()


def help_build(index: str, width: str) -> None:
    from netconv.runtime.device.devices import find_device

    programs = find_device(index).programs
    for source in _claimed(sys.stdin.fileno(), int(width)):
        with contextlib.suppress(cl.Error):
            programs.get(source)
    os._exit(0)  # the parent is waiting, and a driver is slow to unload
