import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from netconv.kernels.core import launch
from netconv.validation import device_check


@pytest.fixture(autouse=True)
def _one_case(monkeypatch):
    monkeypatch.setattr(device_check, "CASES", [case for case in device_check.CASES if case.name == "dense layer"])


def test_check_reports_each_variant_and_the_peak(cli):
    report = cli("devices", "--check", "--json").json["check"]
    assert {"gemm_tiled", "gemm_local", "gemm_registers"} < {each["kernel"].split(":")[0] for each in report["kernels"]}
    assert report["passed"]
    assert min(report["gflops"], report["gigabytes_per_second"]) > 0


@pytest.mark.parametrize(("planted", "status"), [("first_row + r + 1)", 1), ("not C)", 3)])
def test_check_names_a_bad_kernel(planted, status, cli, monkeypatch):
    render = launch._render
    monkeypatch.setattr(
        launch, "_render", lambda *a, **k: render(*a, **k).replace("rows[r], first_row + r)", f"rows[r], {planted}")
    )
    printed = cli("devices", "--check", status=status).out
    assert all("gemm_registers" in line for line in printed.splitlines() if "the dense layer" in line)
    assert "in fp32, on the dense layer" in printed


@pytest.mark.skipif(any(Path("/etc/OpenCL/vendors").glob("*nvidia*")), reason="NVIDIA's driver has its .icd file here")
def test_nvidia_s_library_is_found_without_an_icd_file(tmp_path):
    """Oclgrind's library stands in for it."""
    library = Path(shutil.which("oclgrind")).resolve().parents[1] / "lib" / "oclgrind" / "liboclgrind-rt-icd.so"
    (tmp_path / "libnvidia-opencl.so.1").symlink_to(library)
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    for name in ("OCL_ICD_VENDORS", "OCL_ICD_FILENAMES"):
        environment.pop(name, None)
    listed = subprocess.run(
        [sys.executable, "-m", "netconv", "devices", "--json"], env=environment, capture_output=True
    )
    assert "Oclgrind" in [device["platform"] for device in json.loads(listed.stdout)["devices"]]
