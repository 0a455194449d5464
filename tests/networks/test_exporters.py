"""Both of PyTorch's exporters, with and without BatchNorm."""

import onnx
import pytest
import torch

import netconv
from tests.support.graphs import assert_close, decisions, operators
from tests.support.torch_models import calibrated, export, small_network

EXAMPLE = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))
CORE = ["Conv+Clip", "Conv+Relu", "Concat"]  # the residual is merged into the depthwise filter


def assert_matches(path, module, **options):
    converted = netconv.convert(path, **options)
    session = netconv.Session(converted)
    for batch in (1, 3):
        x = torch.randn(batch, 3, 16, 16)
        (output,) = session.run({"x": x.numpy()}).values()
        assert_close(output, module(x).detach().numpy())
    return converted


@pytest.mark.parametrize("folded", [True, False])
def test_torchscript_exporter(folded, tmp_path):
    module = calibrated(small_network(), EXAMPLE)
    path = export(module, EXAMPLE, tmp_path / "m.onnx", do_constant_folding=folded)
    assert operators(assert_matches(path, module))[:3] == CORE
    assert operators(netconv.convert(path, disable_fusing=["stem.2"]))[:2] == ["Conv", "Clip"]


@pytest.mark.parametrize("optimize", [True, False])
def test_dynamo_exporter(optimize, tmp_path):
    module, path = calibrated(small_network(), EXAMPLE), tmp_path / "m.onnx"
    torch.onnx.export(module, (EXAMPLE,), path, dynamic_shapes=[{0: "batch"}], optimize=optimize, verbose=False)
    converted = assert_matches(path, module)
    assert [each for each in operators(converted) if each.startswith("Conv")] == CORE[:2]
    assert len(decisions(converted, "fold-bn", "applied")) == (0 if optimize else 2)
    assert_matches(path, module, passes=[])
    assert "Conv" in operators(netconv.convert(path, disable_fusing=["stem.0"]))


@pytest.mark.parametrize("opset", range(9, 18))
def test_training_mode(opset, tmp_path, cli):
    module = calibrated(small_network(), EXAMPLE)
    training = torch.onnx.TrainingMode.TRAINING
    path = export(module, EXAMPLE, tmp_path / "m.onnx", opset_version=opset, training=training)
    assert "training mode" in cli("convert", path, "--validate").err
    # The export moves the running statistics, so the reference takes them from the file.
    weights = {each.name: torch.tensor(onnx.numpy_helper.to_array(each)) for each in onnx.load(path).graph.initializer}
    module.load_state_dict(weights, strict=False)
    assert operators(assert_matches(path, module.eval()))[:3] == CORE
