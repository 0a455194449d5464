"""Whole networks against autograd, and the example that trains one."""

import onnx
import pytest

from examples import train_digits
from netconv.workflows.training import backward
from tests.support.trained_models import FIVE, trainable_path


def test_the_example_learns_digits(tmp_path):
    assert train_digits.main(tmp_path / "digits.onnx") >= 0.97
    onnx.checker.check_model(tmp_path / "digits.onnx", full_check=True)


def flags(name):
    return [trainable_path(name), "--train", "--torch", f"tests.support.trained_models:{name}", "--batch", 2, "--json"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [*FIVE, "vovnet"])
def test_every_gradient(name, cli):
    assert len(cli("validate", *flags(name)).json["gradients"]) >= 16


@pytest.mark.slow
def test_a_fault_of_a_fifth_shows_through_mobilenet_s_noise(cli, monkeypatch):
    def faulty(layer, correct=backward.RULES["Conv"]):
        dx, dw, db = correct(layer)
        return [dx, dw * 1.2 if "features.1/conv/conv.1/" in layer.operation.name else dw, db]

    monkeypatch.setitem(backward.RULES, "Conv", faulty)
    gradients = cli("validate", *flags("mobilenet_v2"), status=1).json["gradients"]
    assert [each["name"] for each in gradients if not each["passed"]] == ["features.1.conv.1.weight"]
