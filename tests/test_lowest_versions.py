"""The commands work with the oldest release of each dependency that pyproject.toml allows."""

import os
import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import numpy as np
import onnx
import pytest
from packaging.requirements import Requirement
from PIL import Image

from netconv.runtime.device.devices import require_devices
from tests.support.graphs import assert_close, make_model, norm_weights, random_feeds, run_onnxruntime

ROOT = Path(__file__).parents[1]
REQUIREMENTS = list(map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]))
BODY = """
c = Conv<pads=[1,1,1,1]>(x, w) n = BatchNormalization(c, gamma, beta, mean, variance) r = Relu(n)
p = GlobalAveragePool(r) f = Flatten(p) y = Gemm(f, v)
"""
MODEL = make_model("(float[N,3,8,8] x) => (float[N,5] y)", BODY, w=(48, 3, 3, 3), v=(48, 5), **norm_weights(48))
# Each with a part of what it prints.
COMMANDS = {
    "--help": "validate",
    "convert --help": "--opset",
    "passes": "fold-bn",
    "devices": "platform",
    "convert m.onnx --validate": "PASS",
    "convert m.onnx --format onnx --validate": "PASS",
    "convert m.onnx --format onnx --opset 11 --validate": "PASS",
    "convert m.onnx --js d.js --h5 d.h5 --validate": "PASS",
    "convert m.onnx --quantize-weights int4 -o q.json": "Wrote",
    "convert m.onnx --quantize int8 --calibration samples -o i.json": "Wrote",
    "optimize m.onnx --input samples --max-error 0.1 --budget 5": "Wrote",
    "convert m.onnx --train": "Wrote",
    "compile m.json": "agreed with ONNX Runtime",
    "validate m.plan": "PASS",
    "inspect m.json": "Conv",
    "inspect m.json --json": "Conv",
    "run m.json --input x.npy -o y.npz": "y",
    "run q.json --input picture.png --top 2": "y",
    "validate m.json --blame": "PASS",
    "validate m.json --json": "passed",
    "bench m.json --per-layer --vs onnxruntime": "EXECUTED",
    "bench m.train.json": "ms",
    "tune m.json --budget 2": "ms",
    "report m.json -o report.html": "report.html",
}


def at_lowest(requirement):
    lowest = [bound.version for bound in requirement.specifier if bound.operator == ">="]
    return f"{requirement.name}=={lowest[0]}" if lowest else str(requirement)


def test_the_gpu_kit_asks_for_releases_that_are_allowed():
    pins = list(map(Requirement, re.findall(r"'([\w-]+<[\d.]+)'", (ROOT / "Makefile").read_text())))
    lowest = dict(at_lowest(each).partition("==")[::2] for each in REQUIREMENTS)
    assert {pin.name: lowest[pin.name] in pin.specifier for pin in pins} == {"onnxruntime": True, "pillow": True}


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 13), reason="the oldest releases have no wheels for this Python")
def test_the_commands_work_with_the_lowest_versions(tmp_path):
    devices = require_devices()  # this lists the drivers in the environment, where the other Python finds them too
    environment = os.environ | {"PYTHONPATH": str(ROOT)}

    def python(*arguments, status=0):
        command = [tmp_path / "venv" / "bin" / "python", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == status, f"{arguments}: {done.stdout}{done.stderr}"
        assert "did not expect" not in done.stderr
        return done.stdout + done.stderr

    venv.create(tmp_path / "venv", with_pip=True)
    python("-m", "pip", "install", "--no-compile", "--only-binary=:all:", *map(at_lowest, REQUIREMENTS))
    onnx.save(MODEL, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", (feeds := random_feeds(MODEL))["x"])
    (tmp_path / "samples").mkdir()
    np.save(tmp_path / "samples" / "x.npy", random_feeds(MODEL, N=16)["x"])
    Image.new("RGB", (8, 8), "orange").save(tmp_path / "picture.png")
    listed = python("-m", "netconv", "devices", "--json")
    assert [device.platform for device in devices if device.platform not in listed] == []
    for command, expected in COMMANDS.items():
        assert expected in python("-m", "netconv", *command.split()), command
    assert_close(np.load(tmp_path / "y.npz")["y"], run_onnxruntime(MODEL, feeds)["y"], 1e-4)
    assert "--batch" in python("-m", "netconv", "convert", "m.onnx", "--batch", "many", status=2)
