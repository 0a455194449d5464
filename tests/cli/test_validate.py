import numpy as np
import onnx
import pytest
import torch
from safetensors.torch import save_file

from tests.support.graphs import make_model
from tests.support.torch_models import calibrated, export, small_network

FACTORY = "tests.support.torch_models:small_network"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("validate")
    example = torch.randn(2, 3, 16, 16)
    module = calibrated(small_network(), example)
    export(module, example, folder / "m.onnx")
    torch.export.save(torch.export.export(module, (example,)), folder / "m.pt2")
    torch.jit.trace(module, example).save(folder / "m.pt")
    torch.save(module.state_dict(), folder / "weights.pth")
    save_file(module.state_dict(), folder / "weights.safetensors")
    module.stem[1].bias.data += 0.05
    torch.save(module.state_dict(), folder / "shifted.pth")
    return folder


@pytest.mark.parametrize(
    "reference",
    [["m.pt2"], ["m.pt"], [FACTORY, "--weights", "weights.pth"], [FACTORY, "--weights", "weights.safetensors"]],
)
def test_each_kind_of_pytorch_model(folder, reference, cli, monkeypatch):
    monkeypatch.chdir(folder)
    report = cli("validate", "m.onnx", "--batch", 3, "--tolerance", 1e-5, "--json", "--torch", *reference).json
    (output,) = report["references"][0]["outputs"]
    assert output["mean_error"] <= output["max_error"] < 1e-5
    assert (output["cosine"], output["top1_agreement"]) == (pytest.approx(1), 1)


def test_a_shifted_bias_fails(folder, cli):
    assert (
        "FAIL"
        in cli("validate", folder / "m.onnx", "--torch", FACTORY, "--weights", folder / "shifted.pth", status=1).out
    )


def test_weights_given_as_the_model(folder, cli):
    assert "give it as --weights" in cli("validate", folder / "m.onnx", "--torch", folder / "weights.pth", status=2).err


def test_bench_beside_torch(folder, cli):
    report = cli("bench", folder / "m.onnx", "--vs", "torch", "--torch", folder / "m.pt", "--iters", 2, "--json").json
    assert [peer["engine"] for peer in report["peers"]] == ["torch"]


def test_wrong_scores_beside_right_boxes_fail(tmp_path, cli):
    body = "s = Sigmoid(x) b = Mul(s, size) t = Mul(x, gain) p = Sigmoid(t) y = Concat<axis=1>(b, p)"
    for name, gain in (("right.onnx", 1.0), ("wrong.onnx", 1.3)):
        onnx.save(make_model("(float[1,4,100] x) => (float[] y)", body, size=640.0, gain=gain), tmp_path / name)
    cli("validate", tmp_path / "right.onnx")
    report = cli("validate", tmp_path / "wrong.onnx", "--onnx", tmp_path / "right.onnx", "--json", status=1).json
    (output,) = report["references"][0]["outputs"]
    assert output["max_error"] < 1e-3 < output["channel_error"]


@pytest.mark.parametrize(("peak", "status"), [(5, 0), (9, 1)])
def test_the_relu6_substitution_is_reported_apart(peak, status, tmp_path, cli):
    onnx.save(
        make_model("(float[10] x) => (float[] y)", "y = Clip(x, zero, six)", zero=0.0, six=6.0), tmp_path / "m.onnx"
    )
    np.savez(tmp_path / "in.npz", x=np.linspace(-1, peak, 10, dtype=np.float32))
    cli("convert", tmp_path / "m.onnx", "--relu6-to-relu")
    report = cli("validate", tmp_path / "m.json", "--input", tmp_path / "in.npz", "--json", status=status).json
    assert report["substitution"]["effect"][0]["max_error"] == pytest.approx(max(peak - 6, 0) / 6)
    assert report["substitution"]["numerical"][0]["max_error"] == 0


def test_an_output_that_ignores_its_input_asks_for_real_data(tmp_path, cli):
    model = make_model("(float[4] x) => (float[] y)", "s = Mul(x, tiny) y = Add(s, k)", tiny=1e-9, k=(4,))
    onnx.save(model, tmp_path / "m.onnx")
    assert "--input" in cli("validate", tmp_path / "m.onnx").err


def test_a_model_cut_short_validates_against_the_same_cut(vovnet, tmp_path, cli):
    report = cli("convert", vovnet, "-o", tmp_path / "m.json", "--outputs", "OSA_10-1_BN", "--validate", "--json").json
    assert report["validation"]["references"][0]["outputs"][0]["name"] == "OSA_10-1_BN_out"
