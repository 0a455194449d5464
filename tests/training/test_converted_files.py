"""A Trainer takes a converted file's own outputs, options and weights."""

import json

import numpy as np
import onnx
import pytest
import torch
from torch.nn import functional

import netconv
from tests.support.graphs import assert_close, edit_weights, make_model

X, V, W = np.random.default_rng(0).standard_normal((3, 4, 4), np.float32)
LABELS = np.arange(4)


@pytest.fixture
def source(tmp_path):
    model = make_model("(float[n,4] x) => (float[n,4] y)", "h = MatMul(x, v) t = Tanh(h) y = MatMul(t, w)", v=V, w=W)
    onnx.save(model, tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def loss_of(scores):
    return pytest.approx(functional.cross_entropy(torch.tensor(scores), torch.tensor(LABELS)).item(), 1e-4)


def test_the_outputs_of_a_cut(source, cli):
    cli("convert", source, "--outputs", "h")
    trainer = netconv.Trainer(source.with_suffix(".json"))
    assert_close(netconv.Session(trainer.model()).run(X)["h"], X @ V)
    assert trainer.step(X, LABELS) == loss_of(X @ V)


def test_the_recorded_options_hold_unless_others_are_given(source, cli):
    cli("convert", source, "--train", "--freeze", "h", "--optimizer", "adam", "--lr", 0.25)
    trainer = netconv.Trainer(step := source.with_suffix(".train.json"))
    trainer.step(X, LABELS)
    weights = trainer.model().constants()
    assert np.array_equal(weights["v"], V)
    assert np.abs(weights["w"] - W) == pytest.approx(0.25, 1e-3)  # Adam's first step is as long as its rate
    trainer = netconv.Trainer(step, optimizer="sgd", lr=0.5)
    gradient = trainer.gradients(X, LABELS)["w"]
    trainer.step(X, LABELS)
    assert_close(trainer.model().constants()["w"], W - 0.5 * gradient)


@pytest.mark.parametrize(("flags", "suffix"), [([], ".json"), (["--train"], ".train.json")])
def test_edited_weights(flags, suffix, source, cli):
    cli("convert", source, *flags)
    edit_weights(source.with_suffix(suffix), "v", np.negative)
    assert netconv.Trainer(source.with_suffix(suffix)).step(X, LABELS) == loss_of(np.tanh(X @ -V) @ W)


@pytest.mark.parametrize("fate", ["removed", "replaced"])
def test_the_file_s_weights_count_when_the_source_has_changed(fate, source, cli):
    cli("convert", source)
    model = onnx.load(source)
    source.unlink()
    if fate == "replaced":
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(2 * V, "v"))
        onnx.save(model, source)
    assert netconv.Trainer(source.with_suffix(".json")).step(X, LABELS) == loss_of(np.tanh(X @ V) @ W)


def test_weights_that_a_description_lacks_are_not_invented_in_silence(tmp_path, caplog):
    layer = {"name": "fc", "type": "InnerProduct", "inputs": ["x"], "outputs": ["y"], "options": {"outputs": 4}}
    description = {"inputs": [{"name": "x", "shape": [4, 4]}], "outputs": ["y"], "operators": [layer]}
    (tmp_path / "m.js").write_text(json.dumps(description))
    netconv.Trainer(tmp_path / "m.js")
    assert "random" in caplog.text


def test_a_description_s_weights_that_have_gone_are_not_invented(source, cli):
    cli("convert", source, "--batch", 4, "--js", source.with_name("d.js"), "--h5", source.with_name("d.h5"))
    cli("convert", source.with_name("d.js"), "-o", converted := source.with_name("again.json"))
    source.with_name("d.h5").unlink()
    assert netconv.Trainer(converted).step(X, LABELS) == loss_of(np.tanh(X @ V) @ W)
