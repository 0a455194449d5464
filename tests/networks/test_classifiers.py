"""Whole networks against PyTorch, through the command line."""

import onnx
import pytest
import timm
import torch
import torchvision

from examples.vovnet import build_vovnet
from tests.support.torch_models import calibrated, export

EXAMPLE = torch.randn(2, 3, 224, 224, generator=torch.Generator().manual_seed(0))
SLOW = ("alexnet", "densenet121", "mobilenet_v2", "resnet50", "vgg16")


def validate_on_and_off(cli, source, module):
    torch.jit.trace(module, EXAMPLE, check_trace=False).save(source.with_suffix(".pt"))
    for flags in (["--passes", "none"], []):
        cli("convert", source, *flags)
        for batch in (1, 3):
            arguments = ["--torch", source.with_suffix(".pt"), "--batch", batch, "--tolerance", 1e-4, "--json"]
            report = cli("validate", source.with_suffix(".json"), *arguments).json
            assert not report["notices"]
    return source.with_suffix(".json")


@pytest.mark.parametrize(
    "name", ["squeezenet1_1", *(pytest.param(name, marks=pytest.mark.slow) for name in ("resnet18", *SLOW))]
)
def test_torchvision(name, tmp_path, cli):
    module = calibrated(torchvision.models.get_model(name), EXAMPLE)
    converted = validate_on_and_off(cli, export(module, EXAMPLE, tmp_path / f"{name}.onnx"), module)
    for batch in (1, 8):
        flags = ["--batch", batch, "--per-layer", "--warmup", 0, "--iters", 1, "--kernel-family", "cpu", "--json"]
        for layer in cli("bench", converted, *flags).json["layers"]:
            assert layer["type"] != "Concat" or layer["status"] == "OPTIMIZED_OUT"
            assert "plain" not in layer["kernel"]


@pytest.mark.slow
def test_pretrained_resnet18(tmp_path, cli):
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    converted = validate_on_and_off(cli, export(module, EXAMPLE, tmp_path / "timm.onnx"), module)
    for layer in (module.bn1, module.layer3[0].bn1, module.fc):
        layer.bias.data += 0.05
        torch.jit.trace(module, EXAMPLE).save(tmp_path / "shifted.pt")
        cli("validate", converted, "--torch", tmp_path / "shifted.pt", status=1)
        layer.bias.data -= 0.05


class VoVNet(torch.nn.Module):
    """The demo's network, written again in PyTorch."""

    def __init__(self, proto):
        super().__init__()
        self.weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in proto.graph.initializer}

    def unit(self, x, conv, stride=1):
        filters, prefix = self.weights[f"{conv}.weight"], conv.removesuffix("_Conv")
        statistics = [self.weights[f"{prefix}_BN.{name}"] for name in ("mean", "variance", "weight", "bias")]
        x = torch.conv2d(x, filters, None, stride, filters.shape[-1] // 2)
        return torch.nn.functional.batch_norm(x, *statistics).relu()

    def forward(self, x):
        for index, stride in enumerate((2, 1, 2)):
            x = self.unit(x, f"Stem-{index}_Conv", stride)
        for stage in (10, 20, 30, 40):
            features = [torch.max_pool2d(x, 3, 2, 1) if stage > 10 else x]
            for index in range(5):
                features.append(self.unit(features[-1], f"OSA_{stage}-{index}_Conv"))
            x = self.unit(torch.cat(features, 1), f"OSA_{stage}_Projection")
        return x.mean((2, 3)) @ self.weights["Head_Linear.weight"].T + self.weights["Head_Linear.bias"]


@pytest.mark.parametrize("size", [64, pytest.param(224, marks=pytest.mark.slow)])
def test_vovnet(size, tmp_path, cli):
    proto = build_vovnet(size)
    onnx.save(proto, tmp_path / "vovnet.onnx")
    validate_on_and_off(cli, tmp_path / "vovnet.onnx", VoVNet(proto))
