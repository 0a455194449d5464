"""A forked child gets an answer or an error, and exits cleanly."""

import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from tests.support.graphs import make_model


@pytest.fixture
def printed(device, tmp_path):
    onnx.save(make_model("(float[N] x) => (float[] y)", "y = Neg(x)"), tmp_path / "m.onnx")

    def printed(steps):
        command = [sys.executable, "-m", "tests.support.forking", tmp_path / "m.onnx", str(device.index)]
        finished = subprocess.run([*command, *steps.split()], cwd=Path(__file__).parents[2], capture_output=True)
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.decode().splitlines()

    return printed


@pytest.mark.parametrize("before", ["open", "open run"])
def test_a_child_of_a_process_that_used_opencl_answers_or_is_told_to_spawn(before, printed, device):
    *_, old_session, new_session, child, parent = printed(f"{before} fork run open run drop")
    expected = "run [-2.]" if "Intel" in device.platform else "spawn"
    assert (expected in old_session, expected in new_session) == (True, True)
    assert (child, parent) == ("child exits 0", "parent [-5.]")


def test_a_child_forked_before_any_session_runs(printed):
    assert printed("fork open run") == ["run [-2.]", "child exits 0", "parent idle"]
