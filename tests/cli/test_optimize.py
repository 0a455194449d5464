"""`netconv optimize`. The searches are for size, or have their times replaced, since no test may depend on a clock."""

import shlex

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netconv
from netconv import NetconvError
from netconv.formats.onnx.message import to_onnx
from netconv.workflows.benchmark import rounds
from netconv.workflows.optimization import forms, judging, measuring, search
from netconv.workflows.optimization.expected_drop import Rivals, cautious_drop
from netconv.workflows.optimization.ladder import Move, ladder
from tests.support.graphs import decisions, make_model, run_onnxruntime

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return np.float32(RANDOM.standard_normal(shape))


# The large layers add little to the scores, and the two small ones decide them.
MODEL = make_model(
    "(float[N,64] x) => (float[N,32] y)",
    "a = MatMul(x, wa) r = Relu(a) b = MatMul(r, wb) c = MatMul(x, wc) s = Add(b, c) y = MatMul(s, wy)",
    wa=normal(64, 1024) / 8,
    wb=normal(1024, 64) / 3000,
    wc=normal(64, 64) / 8,
    wy=normal(64, 32) / 3,
)
X, OTHERS = normal(600, 64), normal(5000, 64)


def scores(model, x):
    return run_onnxruntime(model if isinstance(model, onnx.ModelProto) else to_onnx(model), {"x": x})["y"]


def disagreement(model):
    return 100 * np.mean(scores(model, OTHERS).argmax(1) != scores(MODEL, OTHERS).argmax(1))


CLASSES = scores(MODEL, X).argmax(1)


@pytest.fixture(autouse=True)
def _few_rounds(monkeypatch):
    monkeypatch.setattr(rounds, "_MOST_ROUNDS", 1)


@pytest.fixture
def files(tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    for label in set(CLASSES):
        (tmp_path / "d" / str(label)).mkdir(parents=True)
        np.save(tmp_path / "d" / str(label) / "items.npy", X[label == CLASSES])
    return tmp_path / "m.onnx", "--input", tmp_path / "d"


def test_only_the_harmless_layers_take_four_bits_and_the_command_makes_the_same_file(files, tmp_path, cli):
    report = cli("optimize", *files, "--max-drop", 3, "--for", "size", "--json").json
    winner = netconv.load(tmp_path / "m.optimized.json")
    narrowest = [
        made.layers[0] for made in decisions(winner, "quantize-weights", "applied") if "int4" in made.reason[-4:]
    ]
    assert narrowest == ["a", "b"]
    assert 0 < disagreement(winner) <= 3
    assert report["winner"]["bytes"] < 0.22 * report["candidates"][0]["bytes"]
    assert report["calibration_items"] + report["winner"]["loss"]["items"] + report["held_out"]["items"] == len(X)
    assert report["held_out"]["drop"]["low"] < report["held_out"]["drop"]["mean"] < report["held_out"]["drop"]["high"]
    page = (tmp_path / "m.optimized.candidates.html").read_text()
    assert all(candidate["name"] in page for candidate in report["candidates"])
    weights = (tmp_path / "m.optimized.h5").read_bytes()
    (tmp_path / "m.optimized.h5").unlink()
    cli(*shlex.split(report["command"])[1:])
    assert (tmp_path / "m.optimized.h5").read_bytes() == weights
    cli("validate", tmp_path / "m.optimized.json", *files[1:], "--max-drop", 3)


def test_an_error_budget_needs_no_labels_and_a_converted_model_stands_for_its_source(files, tmp_path, cli):
    cli("convert", files[0], "--quantize-weights", "int4", "--disable-pass", "fuse-activation")
    printed = cli(
        "optimize", tmp_path / "m.json", *files[1:], "--max-error", 0.03, "--for", "size", "-o", tmp_path / "o.onnx"
    ).out
    assert "--disable-pass fuse-activation" in printed
    found, expected = scores(onnx.load(tmp_path / "o.onnx"), OTHERS), scores(MODEL, OTHERS)
    assert 1e-3 < np.abs(found - expected).max() / np.abs(expected).max() <= 0.03


def test_if_nothing_helps_the_float_model_stays(files, tmp_path, cli):
    assert "stays in float" in cli("optimize", *files, "--max-error", 0, "--for", "size").out
    np.testing.assert_array_equal(scores(netconv.load(tmp_path / "m.optimized.json"), X), scores(MODEL, X))


@pytest.mark.parametrize(("speedup", "layers"), [(2.0, {"int8": 4}), (1.01, {})])
def test_the_measured_time_decides(speedup, layers, monkeypatch):
    def speed(bench, session):
        is_integer = decisions(session._engine.model, "quantize", "applied")
        return 1.0, speedup if is_integer else 1.0

    def layer_times(bench, session, names):
        return dict.fromkeys(names, 1.0), dict.fromkeys(names, 1 / speed(bench, session)[1]), 4.0

    monkeypatch.setattr(measuring.Bench, "speed", speed)
    monkeypatch.setattr(measuring.Bench, "layer_times", layer_times)
    result = netconv.optimize(MODEL, inputs=iter([X[:100]]), max_error=0.2)
    assert (result.winner.layers, result.command) == (layers, None)
    assert len(decisions(result.model, "quantize", "applied")) == sum(layers.values())


def test_a_relu6_and_a_separable_pair_change_only_where_they_gain_and_do_no_harm(monkeypatch):
    """Only the first Clip is ever reached. Here a layer gains just by no longer being what it was."""

    def changed(session):
        made = session._engine.model.decisions
        passes = ("relu6-to-relu", "merge-separable")
        return {name for each in made if each.pass_name in passes and each.outcome == "applied" for name in each.layers}

    def layer_times(bench, session, names):
        return dict.fromkeys(names, 1.0), {name: 1 - 0.5 * (name in changed(session)) for name in names}, 4.0

    monkeypatch.setattr(measuring.Bench, "speed", lambda bench, session: (1.0, 8 / (8 - len(changed(session)))))
    monkeypatch.setattr(measuring.Bench, "layer_times", layer_times)
    monkeypatch.setitem(search._FORMS, "speed", (forms.MERGED, forms.RELU))
    body = "a = Clip(x, zero, six) d = Conv<group=4>(a, wd) p = Conv(d, wp) b = Clip(p, zero, six) y = Conv(b, wy)"
    weights = {"wd": normal(4, 1, 3, 3) / 50, "wp": normal(4, 4, 1, 1), "wy": normal(4, 4, 1, 1)}
    model = make_model("(float[N,4,5,5] x) => (y)", body, zero=0.0, six=6.0, **weights)
    result = netconv.optimize(model, inputs=[5 * normal(24, 4, 5, 5)], max_error=1e-3)
    assert changed(netconv.Session(result.model)) == {"d", "p", "b"}


def test_the_device_times_each_layer():
    result = netconv.optimize(MODEL, inputs=[X[:40]], max_error=1, budget=1e-3)
    assert [each.name for each in result.candidates] == ["float", "int8"]
    assert all(each.ms > 0 for each in result.candidates)
    assert "A larger --budget" in repr(result)


def test_a_metric_of_ones_own_sets_the_unit():
    pairs = [(part, scores(MODEL, part)) for part in np.split(X, 60)]
    result = netconv.optimize(
        MODEL,
        inputs=(pair for pair in pairs),
        metric=lambda outputs, y: -np.abs(outputs["y"] - y),
        max_drop=0.05,
        goal="size",
    )
    measured = np.abs(scores(result.model, OTHERS) - scores(MODEL, OTHERS)).mean()
    assert 0.005 < measured <= 0.05
    assert result.held_out.drop.mean == pytest.approx(measured, rel=0.2)


def test_a_winner_that_fails_on_the_other_items_is_set_aside(monkeypatch):
    monkeypatch.setattr(judging, "cautious_drop", lambda rivals, sample: 0.0)  # the search is blind
    monkeypatch.setattr(judging.Drop, "interval", (0.0, 1.0))
    result = netconv.optimize(MODEL, inputs=[(X, CLASSES)], max_drop=2, goal="size")
    assert "'int4 weights' lost too much" in result.notes[0]
    assert disagreement(result.model) <= 2


@pytest.mark.parametrize("are_labels_drawn", [True, False])
@pytest.mark.parametrize("noise", [0.1, 0.5])
def test_the_expected_drop_is_near_the_true_one(noise, are_labels_drawn):
    random = np.random.default_rng(1)
    logits = -np.sort(-3 * random.standard_normal((100_000, 5)))
    found = logits + noise * random.standard_normal(logits.shape)
    true = (logits + random.gumbel(size=logits.shape) * are_labels_drawn).argmax(1)
    drop = np.mean(true == 0) - np.mean(found.argmax(1) == true)
    expected = cautious_drop(Rivals(logits[:1000], found[:1000], true[:1000, None] == np.arange(5)), 10**12)
    assert expected == pytest.approx(drop, rel=0.3, abs=5e-4)


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.integers(1, 20)] * 4), min_size=1, max_size=5))
def test_no_choice_gains_more_than_a_rung_for_less_harm(figures):
    moves = [
        Move((str(layer),), form, own[2 * n], own[2 * n + 1])
        for layer, own in enumerate(figures)
        for n, form in enumerate((forms.INT8_WEIGHTS, forms.INT4_WEIGHTS))
    ]
    sums = {(0, 0)}
    for first_gain, first_harm, second_gain, second_harm in figures:
        steps = [(0, 0), (first_gain, first_harm), (second_gain, second_harm)]
        sums = {(gain + more, harm + worse) for gain, harm in sums for more, worse in steps}
    rungs = ladder(moves)
    assert rungs[-1].gain == max(sums)[0]
    assert not any(gain > rung.gain and harm <= rung.harm for rung in rungs for gain, harm in sums)


def test_a_choice_gives_each_layer_its_form_whatever_its_name():
    model = onnx.ModelProto.FromString(MODEL.SerializeToString())
    for node in model.graph.node:
        node.name = {"a": "re:(", "b": "b, or c", "c": "*"}.get(node.name, node.name)
    units = [("re:(",), ("b, or c",), ("*",), ("y",)]
    choice = dict(zip(units, [forms.HALF, forms.INT8_WEIGHTS, forms.INT4_WEIGHTS, forms.INT8], strict=True))
    options = forms.options_of(choice, dict.fromkeys(forms.FORMS, units)).model_dump(exclude_defaults=True)
    converted = netconv.convert(model, calibration=[X], **options)
    applied = {
        made.layers: made.reason
        for made in converted.decisions
        if made.pass_name in ("quantize", "quantize-weights", "half-weights") and made.outcome == "applied"
    }
    for unit, words in zip(units, ["to half", "to int8", "to int4", "the scale"], strict=True):
        assert words in applied[unit]


def test_a_mixture_rounds_nothing_but_its_chosen_layers():
    body = "a = Conv(x, wa) b = Conv(a, wb) y = Add(a, b)"
    model = make_model("(float[N,8,5,5] x) => (y)", body, wa=(8, 8, 1, 1), wb=(8, 8, 1, 1))
    options = forms.options_of({("b",): forms.INT8}, {forms.INT8: [("a",), ("b",)]})
    calibration = [normal(16, 8, 5, 5)]
    mixture = netconv.convert(model, calibration=calibration, **options.model_dump(exclude_defaults=True))
    assert (mixture.layers_rewritten_by("quantize"), mixture.layers_rewritten_by("share-quantized")) == (["b"], [])
    assert netconv.convert(model, calibration=calibration, quantize="int8").layers_rewritten_by("share-quantized")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"inputs": [X]}, "Say what you accept"),
        ({"inputs": [X], "max_drop": -1}, "from 0 up"),
        ({"inputs": [X], "max_error": float("nan")}, "finite"),
        ({"inputs": [X], "max_error": 1, "metric": len}, "goes with max_drop"),
        ({"inputs": [X], "max_error": 1, "budget": 0}, "--budget"),
        ({"inputs": [X], "max_drop": 1}, "must be a pair"),
        ({"inputs": [X[:3]], "max_error": 1}, "only 3 inputs"),
        ({"inputs": "no such folder", "max_error": 1}, "is none"),
        ({"inputs": [(X, CLASSES + 40)], "max_drop": 1}, "class from 0 to 31"),
        ({"inputs": [(X, (CLASSES + 1) % 32)], "max_drop": 1}, "no better than guessing"),
        ({"inputs": [(X[:1], 0)] * 9, "max_drop": 1, "metric": lambda *_: "good"}, "must return a number"),
    ],
)
def test_bad_requests_get_one_clear_error(options, message):
    with pytest.raises(NetconvError, match=message):
        netconv.optimize(MODEL, **options)


def test_no_file_of_the_user_is_replaced(files, tmp_path, cli):
    (tmp_path / "m.optimized.candidates.html").write_text("mine")
    assert "--force" in cli("optimize", *files, "--max-drop", 1, status=2).err
    assert "is read" in cli("optimize", *files, "--max-drop", 1, "-o", files[0], status=2).err
    assert (
        "subfolder per class" in cli("optimize", *files[:2], files[2] / "0", "--max-drop", 1, "--force", status=2).err
    )
    assert (tmp_path / "m.optimized.candidates.html").read_text() == "mine"
