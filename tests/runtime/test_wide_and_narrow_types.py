"""float64 and bfloat16."""

import ml_dtypes
import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import netconv
from netconv.runtime.device.devices import find_device
from tests.support.graphs import assert_close, convert, decisions, make_model

RANDOM = np.random.default_rng(0)
X, W, F = RANDOM.standard_normal((2, 3, 5, 37)), RANDOM.standard_normal((37, 6)), RANDOM.standard_normal((4, 3, 3, 3))
WEIGHTS = {"w": W, "f": F, "third": np.array(1 / 3), "g": W[:, 0].copy(), "axis": np.array(3), "k": np.array([5])}
LAYERS = {
    "y = MatMul(x, w)": lambda x: x @ torch.tensor(W),
    'y = Einsum<equation="abcd,de->bea">(x, w)': lambda x: torch.einsum("abcd,de->bea", x, torch.tensor(W)),
    "c = Conv<pads=[1,1,1,1]>(x, f)  y = Tanh(c)": lambda x: torch.conv2d(x, torch.tensor(F), padding=1).tanh(),
    "m = Mul(x, third)  e = Erf(m)  y = Sigmoid(e)": lambda x: (x / 3).erf().sigmoid(),
    "y = Gelu(x)": functional.gelu,
    "y = Softplus(x)": functional.softplus,
    "y = Softmax(x)": lambda x: x.softmax(-1),
    "y = LayerNormalization<stash_type=11, epsilon=0.25>(x, g)": lambda x: functional.layer_norm(
        x, [37], torch.tensor(W[:, 0]), eps=0.25
    ),
    "y = AveragePool<kernel_shape=[3,3]>(x)": lambda x: functional.avg_pool2d(x, 3, 1),
    "y = ReduceLogSumExp(x)": lambda x: x.logsumexp([0, 1, 2, 3], True),
    "y = GlobalAveragePool(x)": lambda x: x.mean([2, 3], True),
    "y = CumSum(x, axis)": lambda x: x.cumsum(3),
    "y, i = TopK(x, k)": lambda x: x.topk(5).values,
}


def double_model(body):
    used = {name: value for name, value in WEIGHTS.items() if f" {name})" in body}
    return make_model("(double[2,3,5,37] x) => (y)", body, 21, **used)


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("body", LAYERS)
def test_float64_keeps_its_digits(body, family):
    session = netconv.Session(convert(double_model(body)), kernel_family=family)
    assert_close(session.run({"x": X})["y"], LAYERS[body](torch.tensor(X)).numpy(), 1e-13)


def test_a_device_without_float64_names_the_pass_that_narrows_it(monkeypatch):
    monkeypatch.setitem(vars(find_device()), "has_float64", False)
    model = double_model(body := "c = Conv<pads=[1,1,1,1]>(x, f)  y = Tanh(c)")
    with pytest.raises(netconv.NetconvError, match=r"has no float64, which 'c'.*--enable-pass narrow-float64"):
        netconv.Session(convert(model)).run({"x": X})
    narrowed = convert(model, enable_pass=["narrow-float64"])
    assert len(decisions(narrowed, "narrow-float64", "applied")) >= 2
    assert_close(netconv.Session(narrowed).run({"x": X})["y"], LAYERS[body](torch.tensor(X)).numpy())


@pytest.mark.parametrize("passes", [[], ["narrow-float64"]])
def test_layers_on_both_sides_of_a_narrowing_cast(passes):
    converted = convert(double_model("a = Abs(x)  s = Sqrt(a)  c = Cast<to=1>(s)  y = Neg(c)"), enable_pass=passes)
    assert_close(netconv.Session(converted).run({"x": X})["y"], np.float32(-np.sqrt(abs(X))))


def test_bfloat16_goes_through_files(tmp_path, cli):
    onnx.save(make_model("(bfloat16[37,6] x) => (y)", "y = Neg(x)", 21), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x := W.astype(ml_dtypes.bfloat16))
    cli("run", tmp_path / "m.onnx", "--input", tmp_path / "x.npy", "-o", tmp_path / "y.npy")
    assert np.array_equal(np.load(tmp_path / "y.npy").view(x.dtype), -x)
    cli("validate", tmp_path / "m.onnx", "--input", tmp_path / "x.npy")


def test_bfloat16_rounds_after_each_layer():
    x, w = (np.asarray(array, ml_dtypes.bfloat16) for array in (X, W))
    model = make_model("(bfloat16[2,3,5,37] x) => (y)", "m = MatMul(x, w)  t = Transpose(m)  y = Exp(t)", 21, w=w)
    a, b = (torch.tensor(array.astype(np.float64)) for array in (x, w))
    expected = (a @ b).bfloat16().permute(3, 2, 1, 0).exp().float().numpy()
    y = netconv.Session(convert(model)).run({"x": x})["y"]
    assert y.dtype == ml_dtypes.bfloat16
    assert np.mean(y.astype(np.float32) == expected) > 0.99  # the rest lie at a tie
