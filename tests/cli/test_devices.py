import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from netconv.base.errors import DeviceError
from netconv.kernels.core import launch
from netconv.runtime.device.devices import find_device
from netconv.runtime.execution import building
from netconv.runtime.inspection import peaks
from netconv.workflows.validation import device_check
from tests.support.gpus import pose_as

CONVOLUTION = device_check.CASES[0]


@pytest.fixture(autouse=True)
def _one_case(monkeypatch):
    (dense,) = (case for case in device_check.CASES if case.name == "dense layer")
    monkeypatch.setattr(device_check, "CASES", [replace(dense, tries_every_tile=False)])


def test_check_reports_each_variant_and_the_peak(cli):
    report = cli("devices", "--check", "--json").json["check"]
    variants = {each["kernel"].split(":")[0] for each in report["kernels"]}
    assert {"gemm_local", "gemm_registers"} < variants
    assert ("gemm_tiled" in variants) == (find_device().kind == "cpu")
    assert report["passed"]
    assert min(report["gflops"], report["gigabytes_per_second"]) > 0


@pytest.mark.parametrize(("planted", "status"), [("first_row + r + 1)", 1), ("not C)", 3)])
def test_check_names_a_bad_kernel(planted, status, cli, monkeypatch):
    render = launch.render
    monkeypatch.setattr(
        launch, "render", lambda *a, **k: render(*a, **k).replace("rows[r], first_row + r)", f"rows[r], {planted}")
    )
    printed = cli("devices", "--check", status=status).out
    assert all("gemm_registers" in line for line in printed.splitlines() if "the dense layer" in line)
    assert "in fp32, on the dense layer" in printed


def test_check_skips_the_tiles_that_need_a_larger_group_than_their_kernel_takes(cli, monkeypatch):
    pose_as("NVIDIA H100", find_device(), monkeypatch)
    monkeypatch.setattr(building, "largest_group", lambda kernel, device: 64)
    monkeypatch.setattr(peaks, "measure_peaks", lambda device: Failing().run({}))
    report = cli("devices", "--check", "--kernel-family", "gpu", "--json").json["check"]
    skipped = [each for each in report["kernels"] if each["largest_group"] == 64]
    assert any(each["kernel"].startswith("gemm_local:") for each in skipped)
    assert all((each["max_error"] is None) == (each in skipped) for each in report["kernels"])
    assert "gemm_local" in [each["kernel"] for each in report["kernels"] if each not in skipped]
    finished = cli("devices", "--check", "--kernel-family", "gpu")
    assert f"Skipped {len(skipped)} of" in finished.out
    assert "PASS" in finished.out
    assert "the peak could not be measured" in finished.err


def test_a_gpu_checks_its_own_family_with_the_tiles_that_networks_get(monkeypatch):
    device, tried = find_device(), []
    pose_as("NVIDIA H100", device, monkeypatch)
    monkeypatch.setattr(type(device), "kind", "gpu")
    monkeypatch.setattr(device_check, "Session", lambda model, **options: tried.append(options) or Failing())
    assert all(result.is_fault for result in device_check.check_kernels(device, CONVOLUTION))
    assert {options["kernel_family"] for options in tried} == {"gpu"}
    for tile in ("local:128x128", "local:128x64", "local:64x128", "registers:4x8", "winograd_gemm:4", "local_lean:128"):
        assert any(options["kernels"]["tested"].startswith(f"conv_{tile}x") for options in tried), tile


class Failing:
    def run(self, inputs):
        raise DeviceError("it is only asked")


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
