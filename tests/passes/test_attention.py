"""Attention, RMSNorm and rotary embeddings as exporters write them."""

import json
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import netconv
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    checked,
    convert,
    decisions,
    make_model,
    plan_facts,
    random_feeds,
    scheduled,
)

PASSES = ("fuse-attention", "fuse-rms-norm", "fuse-rotary")


class Block(nn.Module):
    def __init__(self, form):
        super().__init__()
        self.form, self.gain, self.qkv = form, nn.Parameter(torch.rand(32)), nn.Linear(32, 64)
        self.heads = nn.MultiheadAttention(32, 4, batch_first=True)

    def forward(self, x):
        batch, length, _ = x.shape
        x = self.gain * (x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6))
        positions = torch.arange(length)
        seen, angles = positions <= positions[:, None], positions[:, None] * torch.linspace(0.1, 1, 8)
        q, k, v = (part.view(batch, length, -1, 8).transpose(1, 2) for part in self.qkv(x).split([32, 16, 16], -1))
        q = q * angles.cos() + torch.cat([-q[..., 4:], q[..., :4]], -1) * angles.sin()
        k, v = (t[:, :, None].expand(batch, 2, 2, length, 8).reshape(batch, 4, length, 8) for t in (k, v))
        if self.form == "function":
            return nn.functional.scaled_dot_product_attention(q, k, v, seen)
        if self.form == "decomposed":
            return (q @ k.transpose(2, 3) / 8**0.5).masked_fill(~seen, -torch.inf).softmax(-1) @ v
        y = q.transpose(1, 2).flatten(2)
        return self.heads(y, x, x, attn_mask=~seen)[0]


def is_whole(session, feeds):
    layers = plan_facts(session, feeds).schedule.layers
    assert [layer.reason for layer in layers if "not fused" in layer.reason] == []
    return any("attention_" in layer.kernel for layer in layers)


@pytest.mark.parametrize("exporter", ["torchscript", pytest.param("dynamo", marks=pytest.mark.slow)])
@pytest.mark.parametrize("form", ["function", "decomposed", "module"])
def test_both_exporters(form, exporter, tmp_path):
    torch.manual_seed(0)
    module, axes, path = Block(form).eval(), {0: "batch", 1: "length"}, tmp_path / "m.onnx"
    options = {"dynamic_shapes": [axes]} if exporter == "dynamo" else {"dynamo": False, "dynamic_axes": {"x": axes}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(module, (torch.randn(2, 5, 32),), path, input_names=["x"], verbose=False, **options)
    model = netconv.convert(path)
    assert [len(decisions(model, name, "applied")) for name in PASSES] == [1, 1, 1]
    session = netconv.Session(model)
    is_length_baked_in = (form, exporter) == ("module", "torchscript")
    for shape in [(2, 5, 32)] if is_length_baked_in else [(2, 19, 32), (2, 70, 32), (1, 1, 32)]:
        x = torch.randn(shape)
        assert_close(*session.run({"x": x.numpy()}).values(), module(x).detach().numpy())
        assert is_whole(session, {"x": x.numpy()})
    off = netconv.convert(path, disable_pass=PASSES)
    assert not any(decisions(off, name, "applied") for name in PASSES)


SIGNATURE = "(float[2,Q,5] q, float[2,5,K] k, float[2,K,7] v, float[Q,K] mask)"
BODY = "s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)"
PLAIN = make_model(f"{SIGNATURE} => (y)", BODY)


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("queries", [1, 20])
def test_hidden_rows_infinities_and_nan(queries, family, device):
    session = netconv.Session(convert(PLAIN), device=device.index, kernel_family=family)
    for spoil in ("all hidden", "first hidden", "nan", "infinite", "hidden nan value"):
        feeds = random_feeds(PLAIN, Q=queries, K=150)
        feeds["mask"][0, : 150 if spoil == "all hidden" else 140] = -np.inf
        feeds["mask"][0, -1] = {"nan": np.nan, "infinite": np.inf}.get(spoil, feeds["mask"][0, -1])
        feeds["v"][1, 3, 2] = np.nan if spoil == "hidden nan value" else 0
        q, k, v, mask = map(torch.from_numpy, feeds.values())
        assert_close(session.run(feeds)["y"], ((q @ k + mask).softmax(-1) @ v).numpy())


def test_the_scores_are_never_stored():
    feeds = random_feeds(PLAIN, Q=1000, K=1000)
    given = sum(array.nbytes for array in feeds.values())
    assert plan_facts(netconv.Session(convert(PLAIN)), feeds).activation_bytes - given < 4 * 1000 * 1000


def test_one_layer_keeps_it_apart():
    (decision,) = decisions(checked(PLAIN, disable_fusing=["p"]), "fuse-attention", "disabled")
    assert decision.layers == ("s", "m", "p", "y")


def test_weights_that_are_an_output():
    (decision,) = decisions(checked(make_model(f"{SIGNATURE} => (y, p)", BODY)), "fuse-attention", "declined")
    assert "'p' is an output" in decision.reason


def test_a_size_that_the_kernel_does_not_take():
    model = make_model("(float[2,3,5] q, float[2,5,4] k, float[2,4,7] v, float[N,1,3,4] mask) => (y)", BODY)
    layers = scheduled(checked(model), random_feeds(model))
    assert "not fused at this size" in layers["p"].reason


def branching(outputs):
    branch = f"then_branch = a () => ({outputs}) {{ [s] {BODY.replace(' p =', ' [p] p =')} r = Relu(y) }}"
    other = "else_branch = b () => (n, o) { n = Neg(q) o = Neg(k) }"
    return make_model(f"{SIGNATURE[:-1]}, bool use) => (first, second)", f"first, second = If<{branch}, {other}>(use)")


def test_inside_a_branch():
    model = branching("r, y")
    session, feeds = netconv.Session(convert(model)), random_feeds(model, Q=9, K=11)
    for use in (False, True):
        assert_agrees(session, model, feeds | {"use": np.array(use)})
        assert is_whole(session, feeds | {"use": np.array(use)}) == use
    for layer in ("p", "first"):
        assert not is_whole(netconv.Session(convert(model, disable_fusing=[layer])), feeds | {"use": np.array(True)})


def test_tuning_a_model_with_groups_in_a_branch(tmp_path, cli, monkeypatch):
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path))
    onnx.save(branching("r, y"), tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx")
    assert cli("tune", tmp_path / "m.json", "--budget", 0.2, "--json").json


def test_a_group_that_is_wrongly_written_into_a_branch(tmp_path):
    onnx.save(model := branching("r, m"), tmp_path / "m.onnx")
    netconv.save(netconv.convert(tmp_path / "m.onnx", passes=[]), path := tmp_path / "m.json")
    document = json.loads(path.read_text())
    layers = document["layers"][0]["options"]["then_branch"]["layers"]
    for count in (3, 4):
        document["layers"][0]["options"]["then_branch"]["layers"] = [
            layers[0] | {"fused": layers[1:count]},
            *layers[count:],
        ]
        path.write_text(json.dumps(document))
        assert_agrees(netconv.Session(netconv.load(path)), model, random_feeds(model) | {"use": np.array(True)})
