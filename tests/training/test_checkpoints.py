"""A training that is saved and resumed gives the bits of one that is not, and no save destroys an earlier one."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from torch import nn

import netconv
from tests.support.graphs import make_model, norm_weights

OPTIMIZERS = [
    {"optimizer": "adamw", "lr": 0.01},
    pytest.param({"optimizer": "sgd", "lr": 0.05, "momentum": 0.9, "weight_decay": 0.01}, marks=pytest.mark.slow),
    pytest.param({"optimizer": "sgd"}, marks=pytest.mark.slow),
    pytest.param({"optimizer": "adam", "weight_decay": 0.1}, marks=pytest.mark.slow),
    pytest.param({"optimizer": "rmsprop", "momentum": 0.5}, marks=pytest.mark.slow),
]


@pytest.fixture
def source(tmp_path):
    body = """c = Conv(x, w) b = BatchNormalization(c, gamma, beta, mean, variance) f = Flatten(b)
        d = Dropout(f, ratio, on) y = MatMul(d, v)"""
    weights = norm_weights(4) | {"w": (4, 3, 2, 2), "v": (16, 5), "ratio": 0.3, "on": True}
    onnx.save(make_model("(float[n,3,3,3] x) => (y)", body, **weights), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def train(trainer, until, sizes=(6,), side=3):
    """Each batch follows from the step's number, and the rate halves after five steps."""
    losses = []
    while (number := trainer.steps) < until:
        random, size = np.random.default_rng(number), sizes[number % len(sizes)]
        trainer.lr /= 2 if number == 5 else 1
        x = random.standard_normal((size, 3, side, side), np.float32)
        losses.append(trainer.step(x, random.integers(0, 5, size)))
    return losses


def bits(trainer):
    return {name: values.tobytes() for name, values in trainer.weights().items()}


@pytest.mark.parametrize("options", OPTIMIZERS, ids=lambda options: "-".join(map(str, options.values())))
def test_twenty_steps_with_two_stops(options, source, tmp_path):
    whole, stopping = (netconv.Trainer(source, seed=7, **options) for _ in "ab")
    source.unlink()
    losses = []
    for until in (0, 9, 20):
        losses += train(stopping, until)
        stopping.save(tmp_path / "run.json")
        stopping = netconv.Trainer(tmp_path / "run.json")
    assert losses == train(whole, 20)
    assert bits(stopping) == bits(whole)
    assert {"mean", "variance"} < bits(whole).keys()
    assert sorted(os.listdir(tmp_path)) == ["run.h5", "run.json"]


RESUME = """import sys, netconv
from tests.training.test_checkpoints import train
trainer = netconv.Trainer(sys.argv[1])
train(trainer, 20, eval(sys.argv[2]), 16)
trainer.save(sys.argv[1])"""


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(8,), (32, 32, 32, 7, 1, 64, 20)], ids=["one size", "changing sizes"])
@pytest.mark.parametrize("optimizer", ["sgd", "adam", "adamw", "rmsprop"])
def test_a_module_resumes_in_a_new_process(optimizer, sizes, tmp_path):
    layers = [nn.Conv2d(3, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.Dropout2d(0.2), nn.Conv2d(32, 32, 3, 2), nn.GELU()]
    module = nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(32 * 36, 5))
    example = np.zeros((1, 3, 16, 16), np.float32)
    whole, stopping = (netconv.Trainer(module, example_inputs=example, optimizer=optimizer) for _ in "ab")
    train(whole, 20, sizes, 16)
    whole.save(tmp_path / "whole.json")
    train(stopping, 11, sizes, 16)
    stopping.save(tmp_path / "run.json")
    subprocess.run([sys.executable, "-c", RESUME, tmp_path / "run.json", repr(sizes)], check=True)
    assert (tmp_path / "run.h5").read_bytes() == (tmp_path / "whole.h5").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize(("key", "value"), [("steps", 4), ("seed", 1), ("moments", [])])
def test_each_part_of_a_checkpoint_matters(key, value, source, tmp_path):
    trainer, path = netconv.Trainer(source, optimizer="adamw", lr=0.01), tmp_path / "run.json"
    train(trainer, 3)
    trainer.save(path)
    document = json.loads(path.read_text())
    assert document["version"] == 3
    document["training"][key] = value
    path.write_text(json.dumps(document))
    x, labels = np.random.default_rng(0).standard_normal((6, 3, 3, 3), np.float32), np.arange(6) % 5
    other = netconv.Trainer(path)
    assert [other.step(x, labels) for _ in "ab"] != [trainer.step(x, labels) for _ in "ab"]


def test_given_options_replace_the_checkpoint_s(source, tmp_path, caplog):
    trainer, path = netconv.Trainer(source, optimizer="adamw", lr=0.01), tmp_path / "run.json"
    train(trainer, 3)
    trainer.save(path)
    slower = netconv.Trainer(path, lr=0.5, freeze="y")
    assert (slower.lr, slower.steps, "v" in slower.weights(), caplog.text) == (0.5, 3, False, "")
    netconv.Trainer(path, optimizer="rmsprop", loss="mse")
    assert "all moments start from zero" in caplog.text


def test_a_training_goes_on_with_another_optimizer_and_its_frozen_layers(source, tmp_path, caplog):
    trainer, path = netconv.Trainer(source, momentum=0.9, freeze="c", seed=np.int64(1)), tmp_path / "run.json"
    train(trainer, 2)
    trainer.save(path)
    assert "w" not in netconv.Trainer(path, unfreeze="c").weights()
    assert "--unfreeze changes nothing" in caplog.text
    thawed = netconv.Trainer(path, optimizer="adamw", freeze=[])
    thawed.save(path)  # before it has any moments
    resumed = netconv.Trainer(path)
    assert train(resumed, 4) == train(thawed, 4)
    assert bits(resumed) == bits(thawed)
    assert "w" in resumed.weights()


def test_sizes_that_no_host_holds_do_not_stop_a_resume(source, tmp_path):
    netconv.Trainer(source).save(path := tmp_path / "run.json")
    document = json.loads(path.read_text())
    document["training"]["compiled_for"] = [{"x": [2**31 - 1] * 4, "labels": [1]}]
    path.write_text(json.dumps(document))
    assert netconv.Trainer(path).steps == 0


def test_converting_the_trained_model_keeps_the_checkpoint_of_its_name(source, tmp_path, cli):
    trainer = netconv.Trainer(source)
    trainer.save(path := tmp_path / "run.json")
    netconv.save(trainer.model(), tmp_path / "run.onnx")
    assert "is a checkpoint" in cli("convert", tmp_path / "run.onnx", status=2).err
    with pytest.raises(netconv.NetconvError, match="is a checkpoint"):
        netconv.save(trainer.model(), path)
    assert bits(netconv.Trainer(path)) == bits(trainer)
    cli("convert", tmp_path / "run.onnx", "--force")
    netconv.load(path)


def test_a_checkpoint_is_no_model_and_replaces_none(source, tmp_path, cli):
    cli("convert", source)
    trainer = netconv.Trainer(converted := source.with_suffix(".json"))
    for name, message in (("m.json", "is read"), ("m.onnx", "cannot be the output"), (".", "cannot be a checkpoint")):
        with pytest.raises(netconv.NetconvError, match=message):
            trainer.save(tmp_path / name)
    (tmp_path / "run.h5").write_text("someone else's")
    with pytest.raises(netconv.NetconvError, match="netconv did not write it"):
        trainer.save(tmp_path / "run.json")
    trainer.save(tmp_path / "run.json", force=True)
    assert "is a checkpoint" in cli("run", tmp_path / "run.json", status=2).err
    netconv.load(converted)


@pytest.mark.parametrize("has_links", [True, pytest.param(False, marks=pytest.mark.slow)])
@pytest.mark.parametrize("target", ["run.h5", "run.json"])
def test_a_save_that_fails_or_is_killed_leaves_the_earlier_one(target, has_links, source, tmp_path, monkeypatch):
    trainer, path = netconv.Trainer(source, optimizer="adamw", lr=0.01), tmp_path / "saved" / "run.json"
    train(trainer, 2)
    trainer.save(path)
    earlier = bits(trainer)
    train(trainer, 4)
    killed = tmp_path / "killed"

    def replace(old, new, real=os.replace):
        if os.path.basename(new) == target and not killed.exists():
            killed.mkdir()  # it gets the files as a kill would leave them
            for file in path.parent.iterdir():
                (killed / file.name).write_bytes(file.read_bytes())
            raise OSError(28, "No space left on device")
        real(old, new)

    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(os, "link", os.link if has_links else refuse)
    with pytest.raises(netconv.NetconvError, match="No space"):
        trainer.save(path)
    assert sorted(os.listdir(path.parent)) == ["run.h5", "run.json"]
    assert bits(netconv.Trainer(path)) == bits(netconv.Trainer(killed / "run.json")) == earlier
    trainer.save(killed / "run.json")
    assert bits(netconv.Trainer(killed / "run.json")) == bits(trainer)
    assert not list(killed.glob("*.earlier"))
