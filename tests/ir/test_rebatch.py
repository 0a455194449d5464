import numpy as np
import onnx
import pytest
import torch
from torch import nn

import netconv
from netconv import NetconvError
from tests.support.graphs import assert_close, convert, make_model
from tests.support.torch_models import Detector, calibrated, small_network


class Tokens(nn.Module):
    """A class token, attention that merges the batch with its heads, and a recurrent layer with a constant state."""

    def __init__(self):
        super().__init__()
        self.patches, self.token = nn.Conv2d(3, 8, 8, 8), nn.Parameter(torch.randn(1, 1, 8))
        self.attention, self.lstm = nn.MultiheadAttention(8, 2), nn.LSTM(8, 4)

    def forward(self, x):
        x = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).transpose(1, 2)], 1).transpose(
            0, 1
        )
        return self.lstm(self.attention(x, x, x)[0])[0][-1]


@pytest.mark.parametrize("exported_batch", [1, pytest.param(2, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("network", "dynamo"), [(small_network, True), (Detector, False), (Tokens, False)])
def test_a_fixed_batch_is_changed(network, dynamo, exported_batch, tmp_path, cli):
    x = torch.randn(3, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    module, source = calibrated(network(), x), tmp_path / "m.onnx"
    torch.onnx.export(module, (x[:exported_batch],), source, dynamo=dynamo, input_names=["x"], verbose=False)
    (output,) = netconv.Session(netconv.convert(source, batch=3)).run({"x": x.numpy()}).values()
    assert_close(output, module(x).detach().numpy(), 1e-4)
    cli("convert", source)
    cli("validate", tmp_path / "m.json", "--input-shape", "x=5,3,32,32")


def test_a_peer_is_timed_at_the_same_batch(tmp_path, cli):
    onnx.save(
        make_model("(float[1,2,3] x) => (float[] y)", "r = Reshape(x, t) y = Relu(r)", t=[1, 6]), tmp_path / "m.onnx"
    )
    assert cli("bench", tmp_path / "m.onnx", "--batch", 4, "--vs", "onnxruntime", "--json").json["batch"] == 4


@pytest.mark.parametrize(
    "layer",
    [
        "Softmax<axis=0>(r)",
        "ReduceMean(r)",
        "Add(r, each)",
        "MatMul(each, r)",
        "Concat<axis=0>(r, r)",
        "Gather(r, first)",
    ],
)
def test_a_layer_that_mixes_items_is_named(layer):
    model = make_model("(float[2,2] x) => (float[] y)", f"r = Relu(x) y = {layer}", each=(2, 2), first=np.array([0]))
    with pytest.raises(NetconvError, match=r"Layer 'y'.*from 2 to 4"):
        convert(model, batch=4)


@pytest.mark.parametrize(
    "tail",
    [
        "r = Range(zero, n, one) f = Cast<to=1>(r) u = Unsqueeze(f, second) y = Concat<axis=1>(u, x)",
        "f = Cast<to=1>(n) y = Div(x, f)",
    ],
)
def test_the_batch_size_as_data_is_refused(tail):
    model = make_model(
        "(float[1,2] x) => (float[] y)", f"s = Shape(x) n = Gather(s, zero) {tail}", zero=0, one=1, second=[1]
    )
    with pytest.raises(NetconvError, match="Layer 'y'"):
        convert(model, batch=3)


@pytest.mark.parametrize(
    ("body", "shape"),
    [("y = Unsqueeze(x, first)", [1, 3, 4]), ("m = Mul(x, k) y = Transpose(m)", [4, 3]), ("y = Neg(k)", [4])],
)
def test_an_output_with_its_batch_elsewhere_or_nowhere_validates(body, shape, tmp_path, cli):
    onnx.save(make_model("(float[4] k, float[1,4] x) => (float[] y)", body, first=[0]), tmp_path / "m.onnx")
    assert cli("run", tmp_path / "m.onnx", "--batch", 3, "--json").json["outputs"][0]["shape"] == shape
    cli("validate", tmp_path / "m.onnx", "--batch", 3)
