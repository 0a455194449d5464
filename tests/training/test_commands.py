"""`convert`, `validate` and `bench` with `--train`."""

import json

import numpy as np
import pytest

import netconv
from netconv.workflows.training import backward
from tests.support import trained_models

FACTORY = "tests.support.trained_models:network"


@pytest.fixture
def source(tmp_path):
    return trained_models.exported(trained_models.network, tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("network", "gpu"),
        ("transformer", "cpu"),
        pytest.param("network", "cpu", marks=pytest.mark.slow),
        pytest.param("transformer", "gpu", marks=pytest.mark.slow),
    ],
)
def test_validate(name, family, tmp_path, cli):
    source = trained_models.exported(getattr(trained_models, name), tmp_path / "m.onnx")
    flags = ["--torch", f"tests.support.trained_models:{name}", "--batch", 4, "--kernel-family", family]
    result = cli("validate", source, "--train", *flags, "--json").json
    assert len(result["gradients"]) == len(list(getattr(trained_models, name)().parameters()))
    assert max(each["error"] for each in result["gradients"] if each["torch_error"] < 1e-3) < 1e-3


def test_validate_names_the_first_layer_with_a_fault_of_a_fifth(source, cli, monkeypatch):
    def faulty(layer, correct=backward.RULES["Conv"]):
        dx, dw, db = correct(layer)
        return [dx, dw * 1.2 if "branch" in layer.operation.name else dw, db]

    monkeypatch.setitem(backward.RULES, "Conv", faulty)
    flags = ["--train", "--torch", FACTORY, "--batch", 4]
    result = cli("validate", source, *flags, "--json", status=1).json
    assert [each["name"] for each in result["gradients"] if not each["passed"]] == ["branch.0.weight"]
    assert "'/branch/branch.0/Conv' is the first" in cli("validate", source, *flags, status=1).out


def test_a_saved_step_is_a_model_like_any_other(source, cli):
    settings = ["--optimizer", "adam", "--lr", 0.01]
    assert cli("convert", source, "--train", *settings, "--json").json["unsupported"] == []
    step = source.with_suffix(".train.json")
    assert json.loads(step.read_text())["version"] == 2
    inputs, labels = {"x": np.random.default_rng(0).random((4, 3, 10, 10), np.float32)}, np.arange(4)
    session, trainer = netconv.Session(netconv.load(step)), netconv.Trainer(source, optimizer="adam", lr=0.01)
    losses = [session.run(inputs | {"labels": labels})["loss"] for _ in range(3)]
    assert losses == [trainer.step(inputs, labels) for _ in range(3)]
    session.reset()
    assert session.run(inputs | {"labels": labels}) == {"loss": losses[0]}
    assert "ConvWeightGradient" in cli("inspect", step, "--batch", 2).out
    cli("validate", step, "--torch", FACTORY, "--batch", 2)
    for command in (["run"], ["bench", "--iters", 1], ["tune", "--budget", 1], ["report"]):
        cli(*command, step, "--batch", 2)


def test_fusions_in_the_backward_pass_follow_the_layer_s_switch(source, cli):
    def fused(*flags):
        cli("convert", source, "--train", *flags)
        layers = cli("inspect", source.with_suffix(".train.json"), "--json").json["layers"]
        return [layer["fused"] for layer in layers if layer["name"].startswith("/stem/stem.0/Conv (backward)/ConvW")]

    assert fused()[0]
    assert fused("--disable-fusing", "stem.0") == [[]]


@pytest.mark.parametrize("feed", ["resident", "host", "files"])
def test_bench_splits_the_step(feed, source, cli, tmp_path):
    (folder := tmp_path / "data").mkdir()
    np.save(folder / "a.npy", np.ones((4, 3, 10, 10), np.float32))
    flags = ["--input", folder, "--feed", feed, "--warmup", 0, "--iters", 2, "--momentum", 0.9, "--per-layer", "--json"]
    peer = ["--vs", "torch", "--torch", FACTORY] * (feed == "host")
    report = cli("bench", source, "--train", *flags, *peer).json
    assert min(report["phases_ms"].values()) > 0
    assert {row["phase"] for row in report["layers"] if row["kernel"]} == {"forward", "backward", "update"}
    assert len(report["peers"]) == bool(peer)


def test_a_description_without_weights_trains(source, cli):
    cli("convert", source, "--passes", "simplify", "--batch", 4, "--js", source.with_suffix(".js"))
    trainer = netconv.Trainer(source.with_suffix(".js"), lr=0.1)
    inputs = {"x": np.random.default_rng(0).random((4, 3, 10, 10), np.float32)}
    first, *_, last = (trainer.step(inputs, np.arange(4)) for _ in range(20))
    assert last < first


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--lr", 1], "--lr goes with --train"),
        (["convert", "--loss", "mse"], "--loss goes with --train"),
        (["convert", "--train", "--lr", -1], "lr"),
        (["convert", "--train", "--format", "onnx"], "own format"),
        (["convert", "--train", "--optimizer", "adam", "--momentum", 0.9], "--momentum"),
        (["validate", "--train"], "Give --torch"),
        (["bench", "--train", "--vs", "onnxruntime"], "does not train"),
        (["bench", "--train", "--precision", "fp16"], "float32 only"),
    ],
)
def test_flags_that_do_not_go_together(arguments, message, source, cli):
    assert message in cli(*arguments, source, status=2).err
