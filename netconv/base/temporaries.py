"""Temporary files that no failure leaves behind. Both the formats and the runtime's cache write through them."""

import os
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# These end Python without running its `finally` blocks. Windows has no SIGHUP.
_ENDING_SIGNALS = [getattr(signal, name) for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]
_in_use: set[Path] = set()


@contextmanager
def temporary_file(folder: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yields a new empty file, which is removed at the end unless the block has renamed it."""
    path = folder / f".{uuid.uuid4().hex}.partial"
    with _cleaning_on_signals():
        _in_use.add(path)
        try:
            path.touch(mode, exist_ok=False)
            yield path
        finally:
            _remove(path)


def _remove(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
    _in_use.discard(path)


@contextmanager
def _cleaning_on_signals() -> Iterator[None]:
    """Removes the temporary files if a signal ends the process during the block.

    The handlers are not permanent, since a Python handler would keep a signal from ending a kernel that hangs.
    """
    is_main = threading.current_thread() is threading.main_thread()
    unhandled = [number for number in _ENDING_SIGNALS if is_main and signal.getsignal(number) == signal.SIG_DFL]
    for number in unhandled:
        signal.signal(number, _clean_and_end)
    try:
        yield
    finally:
        for number in unhandled:
            signal.signal(number, signal.SIG_DFL)


def remove_temporaries() -> None:
    """Removes all temporary files, for a process that is about to end without running its `finally` blocks."""
    for path in list(_in_use):
        _remove(path)


def _clean_and_end(number: int, _frame: object) -> None:
    remove_temporaries()
    signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # a container's first process outlives a signal that it does not handle
