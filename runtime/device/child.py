"""The start of a child process. It imports little, so that the child watches its parent from its first moment."""

import contextlib
import importlib
import os
import sys
import threading
import time

from netconv.base.temporaries import remove_temporaries

_SECONDS_BETWEEN_LOOKS = 0.1


def main() -> None:
    """The arguments are the parent's process id, a module, a function of it, and that function's own."""
    parent, module, function, *arguments = sys.argv[1:]
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a child may be meant to crash
        threading.Thread(target=_end_with, args=[int(parent)], daemon=True).start()
    getattr(importlib.import_module(module), function)(*arguments)


def _end_with(parent: int) -> None:
    """A parent that a signal has ended cannot stop its children. An orphan gets another parent."""
    first = os.getppid()
    with contextlib.suppress(OSError):
        while os.getppid() == first:
            os.kill(parent, 0)  # it may have ended before this process started
            time.sleep(_SECONDS_BETWEEN_LOOKS)
    remove_temporaries()
    os._exit(1)
