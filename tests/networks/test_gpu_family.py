"""Whole networks with the GPU family's kernels, and in half precision, on whatever device there is."""

import numpy as np
import pytest
import timm
import torch
from PIL import Image, ImageDraw

from netconv.runtime.compiler import selection
from netconv.runtime.device.devices import find_device
from tests.support.gpus import pose_as
from tests.support.public_models import model_path
from tests.support.torch_models import export

SLOW = ["alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2", "vovnet", "minilm"]


def max_error(report):
    return max(output["max_error"] for output in report["references"][0]["outputs"])


@pytest.mark.parametrize("gpu", [None, "NVIDIA A100"])
@pytest.mark.parametrize("name", ["small vovnet", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_float32(name, gpu, vovnet, cli, monkeypatch, record_property):
    if gpu:
        pose_as(gpu, find_device(), monkeypatch)
    flags = ["--kernel-family", "gpu", "--batch", 2, "--tolerance", 1e-3 if name == "minilm" else 1e-4, "--json"]
    report = cli("validate", model_path(name) if name in SLOW else vovnet, *flags).json
    record_property("max_error", max_error(report))
    assert report["passed"]


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("name", ["small vovnet", *(pytest.param(name, marks=pytest.mark.slow) for name in SLOW)])
def test_half(name, family, vovnet, cli, record_property):
    flags = ["--kernel-family", family, "--precision", "fp16", "--json"]
    report = cli("validate", model_path(name) if name in SLOW else vovnet, *flags).json
    record_property("max_error", max_error(report))
    assert max_error(report) > 1e-5
    assert report["first_overflow"] is None


@pytest.mark.slow
@pytest.mark.parametrize("gpu", ["Intel HD 630", "AMD RX 580"])
@pytest.mark.parametrize("name", ["pretrained resnet18", "minilm"])
def test_half_arithmetic(name, gpu, half_device, tmp_path, cli, monkeypatch, record_property):
    """Winograd's method, which computes in float32, is left out, so that more convolutions multiply in half."""
    pose_as(gpu, half_device, monkeypatch)
    monkeypatch.setattr(selection, "VARIANTS", [each for each in selection.VARIANTS if "winograd" not in each.name])
    source = model_path(name) if name == "minilm" else pretrained_resnet18(tmp_path)
    flags = ["--precision", "fp16", "--kernel-family", "gpu", "--device", half_device.index, "--json"]
    assert cli("inspect", source, "--plan", *flags).out.count("_half:") >= 10
    finished = cli("validate", source, *flags)
    record_property("max_error", max_error(finished.json))
    assert finished.json["passed"]
    assert "runs again" not in finished.err


def pretrained_resnet18(folder):
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    return export(module, torch.randn(2, 3, 224, 224), folder / "m.onnx")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_pretrained_resnet18_keeps_its_classes_in_half(family, tmp_path, cli, record_property):
    source, random = pretrained_resnet18(tmp_path), np.random.default_rng(0)
    flags = ["--precision", "fp16", "--kernel-family", family, "--mean", 0.45, "--std", 0.225, "--json"]
    for number in range(8):
        picture = Image.new("RGB", (224, 224), tuple(random.integers(256, size=3)))
        for _ in range(3 + 5 * number):
            ImageDraw.Draw(picture).circle(list(random.integers(224, size=2)), 25, tuple(random.integers(256, size=3)))
        picture.save(tmp_path / f"{number}.png")
        flags += ["--input", tmp_path / f"{number}.png"]
    report = cli("validate", source, *flags).json
    record_property("max_error", max_error(report))
    assert report["references"][0]["outputs"][0]["top1_agreement"] == 1
