"""Mesa's real drivers: Rusticl on llvmpipe, which computes, and Rusticl and Clover on a mock Radeon."""

import json
from dataclasses import replace

import numpy as np
import onnx
import pytest

from netconv.runtime.plan.files import read_plan
from tests.support.gpus import GPUS
from tests.support.graphs import make_model
from tests.support.mesa import LLVMPIPE, MESA_22, MESA_25, MOCK_RADEON, RUSTICL_RADEON, Mesa
from tests.support.plans import rewritten
from tests.support.public_models import model_path

pytestmark = pytest.mark.slow


def platforms(mesa):
    return [device["platform"] for device in json.loads(mesa.netconv("devices", "--json").stdout)["devices"]]


@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_every_kernel_is_right_on_rusticl(family):
    checked = Mesa(MESA_25, LLVMPIPE).netconv("devices", "--check", "--kernel-family", family, "--json")
    report = json.loads(checked.stdout)["check"]
    assert "rusticl" in report["device"]
    assert all(result["max_error"] is not None for result in report["kernels"])
    assert report["passed"]


@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_resnet18_on_rusticl(family, tmp_path):
    mesa, model = Mesa(MESA_25, LLVMPIPE), model_path("resnet18")
    validated = mesa.netconv("validate", model, "--kernel-family", family)
    assert "PASS" in validated.stdout
    assert "Trying the next kernel" not in validated.stderr
    mesa.netconv("compile", model, "-o", tmp_path / "m.plan", "--input-shape=x=1,3,224,224", "--kernel-family", family)
    assert "PASS" in mesa.netconv_run(tmp_path / "m.plan", "--check").stdout


# netconv would try the extension only on a GPU.
WITH_THE_EXTENSION = """
import sys
from netconv.cli.app import main
from netconv.runtime import dot_instructions

def tried(device, family, lanes):
    assert dot_instructions._is_correct_in_child(device, family, lanes, "dot_4x8")
    return dot_instructions.DotInstructions("dot_4x8")

dot_instructions._tried = tried
main(sys.argv[1:])
"""


def test_the_dot_product_extension_builds_and_is_exact_in_python_and_c(tmp_path):
    mesa, random = Mesa(MESA_25, (*LLVMPIPE, f"NETCONV_CACHE_DIR={tmp_path}")), np.random.default_rng(0)
    x, w = random.integers(0, 256, (70, 300), np.uint8), random.integers(-128, 128, (300, 90), np.int8)
    onnx.save(make_model("(uint8[70,300] x) => (int32[70,90] y)", "y = MatMulInteger(x, w)", w=w), tmp_path / "m.onnx")
    mesa.python("-c", WITH_THE_EXTENSION, "compile", tmp_path / "m.onnx", "--kernel-family", "gpu")
    assert any("dot_4x8packed_us_int(" in source for source in read_plan(tmp_path / "m.plan").binaries)
    sources = rewritten(tmp_path / "m.plan", tmp_path / "sources.plan", lambda plan: replace(plan, binaries={}))
    np.save(tmp_path / "x.npy", x)
    for plan in (tmp_path / "m.plan", sources):
        mesa.netconv_run(plan, "--input", tmp_path / "x.npy", "--output", tmp_path / plan.stem)
        np.testing.assert_array_equal(np.load(tmp_path / plan.stem / "0.npy"), x.astype(np.int32) @ w)


def test_a_radeon_is_as_recorded_and_takes_the_kernels_that_use_local_memory(tmp_path):
    mesa = Mesa(MESA_25, RUSTICL_RADEON)
    assert platforms(mesa) == ["rusticl"]
    described = json.loads(mesa.netconv_run("--describe").stdout)
    assert described.items() >= json.loads(json.dumps(vars(GPUS["AMD RX 580 on Rusticl"]))).items()
    inspected = mesa.netconv("inspect", model_path("resnet18"), "--plan", "--json")
    assert "conv_local" in inspected.stdout
    assert "Trying the next kernel" not in inspected.stderr


def test_an_old_llvmpipe_gets_short_loops_and_a_notice():
    mesa = Mesa(MESA_22, LLVMPIPE)
    validated = mesa.netconv("validate", model_path("resnet18"))
    assert "PASS" in validated.stdout
    assert "65,535 iterations" in " ".join(validated.stderr.split())
    assert "can end long loops early" in mesa.netconv_run("--describe", status=3).stderr


def test_the_device_check_with_work_groups_below_the_device_s_limit():
    assert json.loads(Mesa(MESA_22, LLVMPIPE).netconv("devices", "--check", "--json").stdout)["check"]["passed"]


def test_python_and_c_say_alike_why_clover_is_refused():
    mesa = Mesa(MESA_25, MOCK_RADEON)
    in_c = mesa.netconv_run("--describe", status=3).stderr.partition("No usable OpenCL device was found.")[2]
    assert in_c.strip()
    in_python = " ".join(mesa.netconv("devices", status=3).stderr.split())
    assert "(Clover) has only OpenCL C 1.1, and netconv needs 1.2. Turn on Mesa's newer driver" in in_python
    assert in_c.strip() in in_python


@pytest.mark.parametrize(
    ("variables", "expected"),
    [(MOCK_RADEON, ["Portable Computing Language"]), (LLVMPIPE, ["Portable Computing Language", "rusticl"])],
    ids=["Clover", "llvmpipe"],
)
def test_pocl_is_the_default_beside(variables, expected):
    mesa = Mesa(MESA_25, variables, further=["libpocl.so.2"])
    assert platforms(mesa) == expected
    assert expected[0] in json.loads(mesa.netconv_run("--describe").stdout)["name"]
