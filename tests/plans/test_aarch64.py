"""The C runner and the CPU family of kernels, on PoCL for aarch64 under qemu."""

import numpy as np
import onnx
import pytest

import netconv
from netconv.runtime.options import RuntimeOptions
from netconv.workflows.compiling.targets import target_device
from netconv.workflows.validation import device_check
from netconv.workflows.validation.metrics import compare
from tests.support import aarch64
from tests.support.c_runner import PROGRAM_SOURCES, build, netconv_run
from tests.support.graphs import assert_close, random_feeds, run_onnxruntime
from tests.support.plans import CNN, CNN_SIZES

pytestmark = pytest.mark.slow


def on_the_board(*arguments):
    (qemu, *flags), environment = aarch64.emulator()
    program = build(PROGRAM_SOURCES, "-O2", compiler="aarch64-linux-gnu-gcc")
    return netconv_run(*flags, program, *arguments, executable=qemu, environment=environment).stdout


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    (path := tmp_path_factory.mktemp("board") / "board.json").write_text(on_the_board("--describe"))
    return path


def test_a_plan_for_the_board(board, tmp_path, cli):
    onnx.save(CNN, tmp_path / "m.onnx")
    sizes = [f"--input-shape=H={':'.join(map(str, CNN_SIZES['H']))}", "--input-shape=W=8"]
    made = cli("compile", tmp_path / "m.onnx", *sizes, "--target", board, "--json").json
    assert (made["device_kind"], made["has_binaries"]) == ("a CPU with vectors of 4 floats", False)
    feeds = random_feeds(CNN, N=1, H=6, W=8)
    np.save(tmp_path / "x.npy", feeds["x"])
    assert "PASS" in on_the_board(tmp_path / "m.plan", "--check", f"--input=x={tmp_path}/x.npy", "--output", tmp_path)
    assert_close(np.load(tmp_path / "0.npy"), run_onnxruntime(CNN, feeds)["y"], 1e-4)


@pytest.mark.parametrize("case", device_check.CASES[::3], ids=lambda case: case.name)
def test_the_device_check_s_runs(case, board, tmp_path):
    """The board has no Python, so each run of `netconv devices --check` becomes a plan.

    It takes every third case, since emulated builds of all take over half an hour.
    """
    model, inputs, expected = device_check._prepare(case)
    np.save(tmp_path / "x.npy", inputs["x"])
    target = target_device(board, RuntimeOptions()).target
    for precision in case.precisions:
        kernels = device_check._kernels(model, case, target, precision)
        assert kernels
        for kernel in kernels:
            options = {"kernels": case.forcing(kernel), "precision": precision}
            netconv.compile(model, tmp_path / "m.plan", target=board, check=False, **options)
            on_the_board(tmp_path / "m.plan", f"--input=x={tmp_path}/x.npy", "--output", tmp_path)
            comparison = compare("y", np.load(tmp_path / "0.npy"), expected, device_check._TOLERANCES[precision])
            assert not comparison.problem, (kernel, precision)
