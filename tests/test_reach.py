"""`make test` requires that its tests reach every gradient rule, kernel variant and lowering."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_make_test_asks_for_the_check():
    commands = subprocess.run(["make", "-n", "test"], cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert re.search(r"pytest .*--require-reach", commands)


def test_a_run_that_leaves_parts_out_fails_and_names_them():
    case = "tests/training/test_rules.py::test_against_autograd[Tile-0]"
    command = [sys.executable, "-m", "pytest", "-q", "-n1", "--require-reach", "-p", "no:cacheprovider", case]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, "1 passed" in done.stdout) == (1, True)
    rules, lowerings, variants = (set(names.split(", ")) for names in re.findall(r"Missing: (.*)", done.stdout))
    assert rules & {"Conv", "Tile"} == lowerings & {"Conv", "Tile"} == {"Conv"}
    assert variants & {"conv_direct", "elementwise"} == {"conv_direct"}
