"""Runs every variant in a simulator that reports data races, divergent barriers and accesses out of bounds."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from netconv.kernels.registry import VARIANTS

# Each tensor gets a buffer of exactly its size. In an arena, a stray access would land in a neighbour unnoticed.
PREAMBLE = """
import dataclasses, json
from netconv.validation.device_check import CASES, check_kernels
from netconv.runtime.execution import plan
from netconv.runtime.device.devices import find_device
from netconv.runtime.planning.memory import Address
from tests.support.gpus import GPUS

plan.plan_memory = lambda needs, *_: ([Address(i, 0) for i in range(len(needs))], [need.size for need in needs])
device = find_device("oclgrind")
vars(device)["description"] = GPUS["NVIDIA A100"]
"""
CHECK = "print(json.dumps([[r.kernel, r.problem] for case in CASES for r in check_kernels(device, case)]))"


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
    fewer = "CASES = [dataclasses.replace(case, tries_every_tile=False) for case in CASES]\n"
    results, log = simulate(CHECK if every_tile else fewer + CHECK, tmp_path)
    assert log == ""
    assert [each for each in results if each[1]] == []
    assert {kernel.partition(":")[0] for kernel, _ in results} == {variant.name for variant in VARIANTS}


@pytest.mark.parametrize(
    ("sound", "broken", "complaint"),
    [("barrier(CLK_LOCAL_MEM_FENCE);", "", "data race"), ("min(index, ROWS - 1)", "(index)", "Invalid read")],
)
def test_a_planted_fault_is_reported(sound, broken, complaint, tmp_path):
    planting = f"""
from netconv.kernels.core import launch
render = launch._render
launch._render = lambda *a, **k: render(*a, **k).replace({sound!r}, {broken!r})
CASES = [case for case in CASES if case.name == "attention scores"]
"""
    assert complaint in simulate(planting + CHECK, tmp_path)[1]
