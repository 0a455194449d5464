"""A stand-in for the clock decides what is slow, so that the tests do not depend on the machine."""

import tomllib

import numpy as np
import onnx
import pytest

import netconv
from netconv.runtime.inspection import profiling
from netconv.runtime.inspection.profiling import LaunchTime
from netconv.workflows.tuning import search
from tests.support.graphs import make_model, operators

BODY = """a = Conv(x, w) r = Relu(a) b = Conv(r, w) first = Concat<axis=1>(r, b)
          d = Conv<group=16, pads=[1,1,1,1]>(first, depth) p = Conv(d, point)
          e = Conv<group=8, pads=[1,1,1,1]>(p, thin) q = Conv(e, w) y = Concat<axis=1>(p, q)"""


@pytest.fixture
def tuned(tmp_path, cli, monkeypatch):
    weights = {"w": (8, 8, 1, 1), "depth": (16, 1, 3, 3), "point": (8, 16, 1, 1), "thin": (8, 1, 3, 3)}
    onnx.save(make_model("(float[1,8,6,6] x) => (float[1,16,6,6] y)", BODY, **weights), tmp_path / "m.onnx")
    monkeypatch.setattr(search._Tuner, "_trials", lambda self, task: [])
    random = np.random.default_rng(0)

    def run(cost, *convert_flags):
        def profile(plan):
            layers = {layer.work.name: layer for layer in plan.schedule.layers}
            shares = [cost(task, layers) / len(layers[task.layer.name].launches) for task in plan.tasks]
            return [LaunchTime(share * random.normal(1, 0.01), 0) for share in shares]

        monkeypatch.setattr(profiling, "time_launches", profile)
        cli("convert", tmp_path / "m.onnx", *convert_flags)
        report = cli("tune", tmp_path / "m.json", "-o", tmp_path / "best.toml", "--kernel-family", "cpu", "--json").json
        cli("convert", tmp_path / "m.onnx", "--config", tmp_path / "best.toml", "--validate")
        verdicts = {(each["pass"], each["layers"][-1]): each["verdict"] for each in report["rewrites"]}
        return verdicts, tomllib.loads((tmp_path / "best.toml").read_text()), netconv.load(tmp_path / "m.json")

    return run


def is_merged(task):
    return task.layer.name in "pq" and task.problem.window.size[-1] == 3


def usual(task, layers):
    return 3 if is_merged(task) else 1


def test_gains_leave_the_recorded_options_as_they_are(tuned):
    verdicts, config, _ = tuned(usual, "--disable-pass", "fold-bn")
    assert verdicts == {
        ("merge-separable", "d"): "loss",
        ("merge-separable", "e"): "loss",
        ("fuse-activation", "r"): "gain",
        ("fuse-separable", "p"): "gain",
        ("fuse-separable", "q"): "gain",
        ("concat-in-place", "first"): "gain",
        ("concat-in-place", "y"): "gain",
    }
    assert config == {"disable_pass": ["fold-bn"]}


def test_a_concat_that_slows_its_producer_is_switched_off(tuned):
    def cost(task, layers):
        return 9 if task.layer.name == "b" and not layers["first"].tasks else usual(task, layers)

    verdicts, config, model = tuned(cost)
    assert verdicts["concat-in-place", "first"] == "loss"
    assert config == {"disable_pass": ["concat-in-place=first"]}
    assert list(model.placement.copied) == ["y"]


@pytest.mark.parametrize("flags", [[], ["--enable-pass", "merge-separable"]])
def test_only_the_merge_that_pays_is_on(flags, tuned):
    _, config, model = tuned(lambda task, _: (0.2 if task.layer.name == "q" else 3) if is_merged(task) else 1, *flags)
    assert config == {"enable_pass": ["merge-separable"], "disable_pass": ["merge-separable=d"]}
    assert operators(model)[-3:] == ["Conv+Conv", "Conv", "Concat"]


def test_a_difference_within_the_noise_changes_nothing(tuned):
    verdicts, config, _ = tuned(lambda task, layers: 0 if task.layer.type == "Concat" else usual(task, layers))
    assert (verdicts["concat-in-place", "first"], config) == ("unclear", {})
