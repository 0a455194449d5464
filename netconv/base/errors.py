"""The errors that reach users. Each message names the file or layer, and says how to fix the problem."""

import difflib
import re
from collections.abc import Iterable


class NetconvError(Exception):
    """Any failure of netconv: a bad file or option, a wrong call, an unsupported model, or a device fault."""

    exit_status = 2


class DeviceError(NetconvError):
    """No OpenCL device, or a fault in one."""

    exit_status = 3


class OutOfMemoryError(DeviceError):
    """The device has too little memory. The allocation may succeed once other plans are freed."""


class UnsupportedError(NetconvError):
    """Valid ONNX that netconv cannot run."""


def suggestion(wrong: str, names: Iterable[str]) -> str:
    """Returns a sentence that offers the nearest names, with a leading space, or "" if none is near."""
    by_lowercase = {name.lower(): name for name in names}
    nearest = difflib.get_close_matches(wrong.lower(), by_lowercase, n=3, cutoff=0.5)
    return f" Did you mean {' or '.join(repr(by_lowercase[name]) for name in nearest)}?" if nearest else ""


def abridged(items: Iterable[str], most: int = 5) -> str:
    listed = list(items)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


_LIBRARY_NOISE = re.compile(
    r"\[ONNXRuntimeError\] : \d+ : \w+ : |\[\w+Error\] ?|Exception from \S+:\d+:|Exception during initialization: "
    r"|Assertion `.*?` failed[.:]? ?|Check '.*?' failed at \S+:"
    # A place in C++ source, then the function's name or signature, then the condition that it tested.
    r"|\S*\.(?:cc|cpp|h|hpp):\d+:? (?:(?:[\w:<>&*,]+ ){0,4}?\w+::[^(]*\((?:[^()]|\([^()]*\))*\)(?: const)?"
    r"(?: \[with (?:[^\[\]]|\[[^\]]*\])*\])?|[\w:]+) ?(?:.*? was false\. ?)?"
)


def gist(error: BaseException) -> str:
    """Shortens another library's error to one line, without its C++ assertions, signatures and source files."""
    lines = (_LIBRARY_NOISE.sub("", line).strip() for line in str(error).splitlines())
    return next(filter(None, lines), "it gives no reason").rstrip(".:") + "."
