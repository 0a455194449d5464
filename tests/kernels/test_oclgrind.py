"""Runs every variant in a simulator that reports data races, divergent barriers and accesses out of bounds."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from netconv.kernels.registry import VARIANTS

# `mock` refuses a name that has moved, where an assignment would silently do nothing.
PREAMBLE = """
import dataclasses, json
from unittest import mock
from netconv.kernels.core import launch
from netconv.runtime.device.devices import Device, find_device
from netconv.runtime.execution import allocation
from netconv.runtime.plan.memory import Address
from netconv.workflows.validation.device_check import CASES, check_kernels
from tests.support.gpus import GPUS

def plant(sound, broken):
    render = launch.render
    mock.patch.object(launch, "render", lambda *a, **k: render(*a, **k).replace(sound, broken)).start()

mock.patch.object(Device, "description", GPUS["NVIDIA A100"]).start()
device = find_device("oclgrind")
assert not device.shares_memory, "the weights would lie in one block"
"""
# Each tensor gets a buffer of exactly its size. In an arena, a stray access would land in a neighbour unnoticed.
APART = """
def apart(needs, *_):
    return [Address(index, 0) for index in range(len(needs))], [need.size for need in needs]

with mock.patch.object(allocation, "plan_memory", side_effect=apart) as planner:
    {}
assert planner.called, "memory is planned elsewhere"
"""
CHECK = APART.format("print(json.dumps([[r.kernel, r.problem] for c in CASES for r in check_kernels(device, c)]))")


def simulate(script, tmp_path):
    program = shutil.which("oclgrind")
    assert program, "install Oclgrind: apt-get install oclgrind"
    environment = os.environ | {
        "OCL_ICD_VENDORS": str(Path(program).resolve().parents[1] / "lib" / "oclgrind" / "liboclgrind-rt-icd.so"),
        "OCLGRIND_DATA_RACES": "1",
        "OCLGRIND_UNIFORM_WRITES": "1",
        "OCLGRIND_MAX_ERRORS": "5",
        "OCLGRIND_LOG": str(tmp_path / "log"),
    }
    environment.pop("OCL_ICD_FILENAMES", None)
    root = Path(__file__).parents[2]
    done = subprocess.run([sys.executable, "-c", PREAMBLE + script], env=environment, cwd=root, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    return json.loads(done.stdout), (tmp_path / "log").read_text()


@pytest.mark.parametrize("every_tile", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_variant_runs_clean(every_tile, tmp_path):
    fewer = """CASES = [
    dataclasses.replace(case, tries_every_tile=False, has_half_form=case.name.endswith(("eights", "softmax")))
    for case in CASES
    if case.name not in ("attention of 3 rows", "maximum of rows")
]"""
    results, log = simulate(CHECK if every_tile else fewer + CHECK, tmp_path)
    assert log == ""
    assert [each for each in results if each[1]] == []
    # Oclgrind has no half arithmetic. Those variants read and write as their twins in float32 do.
    wanted = {variant.name for variant in VARIANTS if not variant.multiplies_half}
    assert {kernel.partition(":")[0] for kernel, _ in results} == wanted


@pytest.mark.parametrize(
    ("sound", "broken", "complaint"),
    [("barrier(CLK_LOCAL_MEM_FENCE);", "", "data race"), ("min(index, ROWS - 1)", "(index)", "Invalid read")],
)
def test_a_planted_fault_is_reported(sound, broken, complaint, tmp_path):
    planting = f"""
plant({sound!r}, {broken!r})
CASES = [case for case in CASES if case.name == "attention scores"]
"""
    assert complaint in simulate(planting + CHECK, tmp_path)[1]


@pytest.mark.parametrize(
    ("overrun", "complaint"), [("*y = t0_operand[32]", "Invalid read"), ("y[32] = 0", "Invalid write")]
)
def test_an_overrun_into_a_neighbouring_tensor_is_reported(overrun, complaint, tmp_path):
    """In their arena, a and b are each followed by another tensor, which hides the overrun."""
    planting = f"""
import netconv
from tests.support.graphs import convert, make_model, random_feeds
model = make_model("(float[32] x) => (float[32] y)", "a = Abs(x) b = Neg(a) c = Exp(a) y = Add(b, c)")
unfused = convert(model, disable_fusing=["*"])
plant("= -t0;", "= -t0; {overrun};")
"""
    run = "print(len(netconv.Session(unfused, device=device.index).run(random_feeds(model))))"
    assert complaint not in simulate(planting + run, tmp_path)[1]
    assert complaint in simulate(planting + APART.format(run), tmp_path)[1]
