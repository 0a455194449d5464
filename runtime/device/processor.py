"""The host processor's instruction sets. Virtual processors with one name differ in these."""

import contextlib
from functools import cache
from pathlib import Path

_VECTOR_FEATURES = ("amx", "asimd", "avx", "fma", "sve")  # how their names start. The rest vary with Linux's version.


@cache
def processor_flags() -> str | None:
    """Returns the line in which Linux lists them, or None on another system."""
    with contextlib.suppress(OSError):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    return None


def vector_features() -> str:
    return " ".join(word for word in (processor_flags() or "").split() if word.startswith(_VECTOR_FEATURES))
