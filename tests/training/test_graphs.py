"""Losses and gradients of graphs with an unusual end, a quantizer or a tie, against autograd."""

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import netconv
from tests.support.graphs import assert_close, make_model

X, W = (
    np.random.default_rng(seed).standard_normal(s, np.float32) for seed, s in enumerate([(2, 3, 4, 4), (4, 3, 1, 1)])
)
SIGNATURE = "(float[n,3,4,4] x) => (y)"
INDICES = {"last": [-1], "beyond": [-99], "one": [1], "two": [2], "three": [3], "order": [2, 0, 3, 1]}


def trainer_of(folder, body, opset=17, options=(), **weights):
    onnx.save(make_model(SIGNATURE, body, opset, w=W, **weights), folder / "m.onnx")
    return netconv.Trainer(folder / "m.onnx", **dict(options))


def assert_trains(trainer, loss_of, labels):
    w = torch.tensor(W, requires_grad=True)
    (loss := loss_of(w)).backward()
    assert_close(trainer.gradients({"x": X}, labels)["w"], w.grad.numpy(), 1e-4)
    assert trainer.step({"x": X}, labels) == pytest.approx(loss.item(), 1e-4)


def convolved(w):
    return torch.conv2d(torch.tensor(X), w)


@pytest.mark.parametrize(
    ("end", "opset", "moved"),
    [
        ("s = Softmax<axis=1>(c) y = Transpose<perm=[0,1,3,2]>(s)", 17, lambda c: c.transpose(2, 3)),
        ("s = Softmax<axis=3>(c) y = Transpose<perm=[0,3,1,2]>(s)", 17, lambda c: c.permute(0, 3, 1, 2)),
        ("s = Softmax<axis=1>(c) y = Slice(s, last, beyond, three, last)", 17, lambda c: c.flip(3)),
        ("s = Softmax<axis=1>(c) y = Slice(s, last, beyond, one, last)", 17, lambda c: c.flip(1)),
        ("s = Softmax<axis=1>(c) y = Slice(s, one, three, two)", 17, lambda c: c[:, :, 1:3]),
        ("s = Softmax<axis=1>(c) y = Gather<axis=1>(s, order)", 17, lambda c: c[:, [2, 0, 3, 1]]),
        ("p = GlobalAveragePool(c) y = Softmax<axis=1>(p)", 11, lambda c: c.mean((2, 3), keepdim=True)),
        ("t = Transpose<perm=[0,2,3,1]>(c) s = Softmax<axis=3>(t) y = Transpose<perm=[0,3,1,2]>(s)", 11, lambda c: c),
    ],
)
def test_cross_entropy_follows_what_comes_after_the_softmax(end, opset, moved, tmp_path):
    trainer = trainer_of(tmp_path, f"c = Conv(x, w) {end}", opset, **INDICES)
    shape = moved(convolved(torch.tensor(W))).shape
    labels = np.random.default_rng(0).integers(0, 4, (shape[0], *shape[2:]))
    assert_trains(trainer, lambda w: functional.cross_entropy(moved(convolved(w)), torch.tensor(labels)), labels)


def fake_quantized(values):
    return torch.fake_quantize_per_tensor_affine(values, 0.0173, 3, -128, 127)


@pytest.mark.parametrize(
    ("body", "forward"),
    [
        (
            "c = Conv(x, w) q = QuantizeLinear(c, step, zero) y = DequantizeLinear(q, step, zero)",
            lambda w: fake_quantized(convolved(w)),
        ),
        (
            "q = QuantizeLinear(w, step, zero) d = DequantizeLinear(q, step, zero) y = Conv(x, d)",
            lambda w: convolved(fake_quantized(w)),
        ),
        (
            "v = Identity(w) a = Conv(x, w) b = Conv(x, v) t = Tanh(b) y = Mul(a, t)",
            lambda w: (c := convolved(w)) * c.tanh(),
        ),
        ("c = Conv(x, w) r = Relu(c) p = Pow(r, nought) y = Add(p, c)", lambda w: (c := convolved(w)).relu() ** 0 + c),
        ("c = Conv(x, w) r = Relu(c) y = Pow(r, r)", lambda w: (r := convolved(w).relu()) ** r),
    ],
    ids=["quantized values", "quantized weights", "tied weights", "zero to the zero", "both computed"],
)
def test_the_gradient_gets_through(body, forward, tmp_path):
    trainer = trainer_of(tmp_path, body, options={"loss": "mse"}, step=0.0173, zero=np.array(3, np.int8), nought=0.0)
    labels = np.ones((2, 4, 4, 4), np.float32)
    assert_trains(trainer, lambda w: functional.mse_loss(forward(w), torch.tensor(labels)), labels)


@pytest.mark.parametrize(("items", "labelled"), [(2, 1), (1, 2), (2, 3)])
@pytest.mark.parametrize("loss", ["mse", "cross-entropy"])
def test_the_labels_of_another_batch_are_refused(loss, items, labelled, tmp_path):
    trainer = trainer_of(tmp_path, "y = Conv(x, w)", options={"loss": loss})
    shape, dtype = ((4, 4, 4), np.float32) if loss == "mse" else ((4, 4), int)
    trainer.step({"x": X}, np.zeros((2, *shape), dtype))
    with pytest.raises(netconv.NetconvError):
        trainer.step({"x": X[:items]}, np.zeros((labelled, *shape), dtype))


def test_the_trained_model_keeps_the_switches(tmp_path):
    def layers(**options):
        return len([*trainer_of(tmp_path, "c = Conv(x, w) y = Relu(c)", options=options).model().layers()])

    assert layers() == 1
    assert layers(disable_fusing=["c"]) == layers(disable_pass=["fuse-activation"]) == 2
    assert layers(disable_pass=["fuse-activation=c"]) == 2
