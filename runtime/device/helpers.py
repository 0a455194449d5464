"""Child processes: for work that may end a process, and for builds, since drivers compile one program at a time."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from netconv.model.cores import usable_cores
from netconv.runtime.cache_folder import cache_folder, write_whole
from netconv.runtime.device.opencl import cl

if TYPE_CHECKING:
    from netconv.runtime.device.devices import Device

_SOURCES_EACH = 10  # a helper takes as long to start as a few take to build
_MOST_HELPERS = 7
_PATIENCE = 120  # seconds


def child_calling(function: Callable[..., object], *arguments: object) -> dict[str, Any]:
    """Keywords for `subprocess`. The function gets the arguments as text."""
    code = f"import sys; from {function.__module__} import {function.__name__} as call; call(*sys.argv[1:])"
    paths = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    paths["NETCONV_CACHE_DIR"] = os.path.abspath(cache_folder())
    return {"args": [sys.executable, "-c", code, *map(str, arguments)], "env": os.environ | paths}


@contextlib.contextmanager
def built_side_by_side(device: "Device", sources: Sequence[str]) -> Iterator[Iterator[str]]:
    """Gives each source once: first those that no helper has taken, and then theirs, which are in the cache by then.

    Helpers only fill the cache. So if one fails, its programs are built here, with whatever error they have.
    """
    missing = sorted((source for source in sources if not device.programs.is_stored(source)), key=len, reverse=True)
    count = min(usable_cores() - 1, len(missing) // _SOURCES_EACH, _MOST_HELPERS)
    helpers: list[subprocess.Popen[bytes]] = []

    def in_order() -> Iterator[str]:
        own = set()
        for source in _claimed(folder, missing) if helpers else missing:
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
                folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
                (folder / "sources.json").write_text(json.dumps(missing))
                quiet: dict[str, Any] = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
                for _ in range(count):
                    helper = subprocess.Popen(**child_calling(help_build, device.index, folder), **quiet, cwd=folder)
                    helpers.append(cleanup.enter_context(helper))
                    cleanup.callback(helper.kill)
        yield in_order()


def _claimed(folder: Path, sources: Sequence[str]) -> Iterator[str]:
    """Only one process can make a folder, and so each source goes to one."""
    for number, source in enumerate(sources):
        try:
            (folder / str(number)).mkdir()
        except OSError:
            continue
        yield source


def help_build(index: str, folder: str) -> None:
    from netconv.runtime.device.devices import find_device

    programs = find_device(index).programs
    for source in _claimed(Path(folder), json.loads(Path(folder, "sources.json").read_text())):
        with contextlib.suppress(cl.Error):
            programs.get(source)
    os._exit(0)  # the parent is waiting, and a driver is slow to unload
