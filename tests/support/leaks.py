"""Finds what piles up in long use, in a process that does nothing else.

A test worker's resident memory tells nothing. A leak can hide in the gigabytes that earlier tests have freed, and
Linux adds 16 MiB at a time to an idle process, as it turns the pages of NumPy's large arrays into huge pages.
"""

import gc
import json
import resource
import subprocess
import sys
from pathlib import Path

_CHILD = """
import json, runpy, sys
from tests.support.leaks import footprint
file, name, *arguments = json.loads(sys.argv[1])
print(json.dumps([footprint() for _ in runpy.run_path(file)[name](*arguments)]))
"""


def footprint():
    gc.collect()
    resident_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return len(gc.get_objects()), resident_pages * resource.getpagesize()


def assert_nothing_piles_up(use, *arguments):
    """`use` is a module's generator function, which yields once when it has warmed up, and once at its end."""
    call = json.dumps([use.__code__.co_filename, use.__name__, *arguments])
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", _CHILD, call], cwd=root)
    objects, resident = (after - before for before, after in zip(*json.loads(printed), strict=True))
    assert objects < 100, f"{objects} objects have piled up"
    assert resident < 8 << 20, f"{resident} bytes have piled up"
