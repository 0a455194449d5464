"""`validate --max-drop`, the report on a lossy model, and `--blame` by accuracy."""

import math
import shlex
from dataclasses import replace

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

import netconv
from netconv.passes import registry
from netconv.workflows.validation import blame, comparator, subject
from tests.support.graphs import make_model, run_onnxruntime

LIMITS = {"low": 0.0, "high": 6.0}
# Scores for the true class 0. Clipping at 6 ties two classes, and then the first one wins.
SAME, LOST = [3, 1], [7, 9]


def folder_of(root, **counts):
    """Writes so many items of each kind, one file for each. An item is `same`, `lost` or `gained` without ReLU6."""
    kinds = {"same": (0, SAME), "lost": (0, LOST), "gained": (1, LOST), "wrong": (2, SAME)}
    for kind, count in counts.items():
        label, scores = kinds[kind]
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        np.save(root / str(label) / f"{kind}.npy", np.float32([np.pad(scores, (0, 5))] * count))
    return root


@pytest.fixture
def lossy(tmp_path, cli):
    onnx.save(make_model("(float[N,7] x) => (float[N,7] y)", "y = Clip(x, low, high)", **LIMITS), tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx", "--relu6-to-relu")
    return tmp_path / "m.json"


@pytest.fixture
def no_trials(monkeypatch):
    monkeypatch.setattr(blame, "reconvert_quietly", lambda *_: pytest.fail("a trial ran"))


def test_the_verdict_is_on_the_drop(lossy, tmp_path, cli):
    command = ["validate", lossy, "--input", folder_of(tmp_path / "d", same=989, lost=9, gained=2)]
    report = cli(*command, "--max-drop", 0.7, "--json").json
    margin = 196 * math.sqrt(13 - 7**2 / 1002) / 1002
    assert report["drop"] == {
        **{"points": 0.7, "lost": 9, "gained": 2, "is_noise": True, "max_drop": 0.7},
        **{"low": pytest.approx(700 / 1002 - margin, abs=1e-3), "high": pytest.approx(700 / 1002 + margin, abs=1e-3)},
    }
    p, q = (np.exp(x) / np.exp(x).sum() for x in (np.pad([6.0, 6], (0, 5)), np.pad(LOST, (0, 5))))
    assert report["folder"]["divergence"] == pytest.approx(11 / 1000 * (p * np.log(p / q)).sum())
    assert (report["lossy"], report["folder"]["top1_agreement"]) == (["relu6-to-relu"], 0.989)
    printed = cli(*command, "--max-drop", 0.69, status=1).out
    assert "too small to tell" in printed
    assert printed.endswith("FAIL at a largest drop of 0.69 points.\n")
    assert "too small" not in cli(*command, "--max-drop", 2).out


def test_a_tolerance_must_hold_too(lossy, tmp_path):
    options = {"inputs": folder_of(tmp_path / "d", same=99, lost=1), "max_drop": 5}
    assert netconv.validate(lossy, per_layer=True, **options).layers[0].name == "y"
    assert netconv.validate(lossy, per_layer=True, **options).passed
    assert netconv.validate(lossy, tolerance=0.6, strict=True, **options).passed
    assert not netconv.validate(lossy, tolerance=0.6, **options | {"max_drop": 0.5}).passed
    result = netconv.validate(lossy, tolerance=0.1, blame=True, **options)
    assert (result.passed, result.blame.rewrites) == (False, [{"pass": "relu6-to-relu", "layer": "y"}])


def test_accuracy_alone_examines_no_mismatch(lossy, tmp_path, monkeypatch):
    monkeypatch.setattr(comparator.Comparator, "_retried", lambda *_: pytest.fail("a mismatch was examined"))
    result = netconv.validate(lossy, inputs=folder_of(tmp_path / "d", same=96, lost=2, gained=2), max_drop=0)
    assert (result.passed, result.folder.failed, result.explanations) == (True, 0, [])


@pytest.mark.parametrize(("output", "value"), [("y", np.nan), ("y", -np.inf), ("z", np.nan)])
def test_no_budget_hides_nan(output, value, tmp_path, monkeypatch, cli):
    signature = "(float[N,7] x) => (float[N,7] y, float[N,7] z)"
    onnx.save(make_model(signature, "y = Relu(x) z = Neg(x)"), tmp_path / "m.onnx")
    command = ["validate", tmp_path / "m.onnx", "--input", folder_of(tmp_path / "d", same=99, gained=1), "--batch", 50]
    assert "'y' alone" in cli(*command, "--max-drop", 50).err
    all_outputs = subject.all_outputs

    def faulty(session, inputs):
        outputs = all_outputs(session, inputs)
        return outputs | {output: np.where(inputs["x"] == 7, np.float32(value), outputs[output])}

    monkeypatch.setattr(subject, "all_outputs", faulty)
    folder = cli(*command, "--max-drop", 50, "--json", status=1).json["folder"]
    assert (folder["not_finite"], folder["worst_file"]) == (1, str(tmp_path / "d/1/gained.npy"))
    assert "NaN or infinity" in cli(*command, "--max-drop", 50, status=1).out


def test_a_reference_that_only_guesses_proves_nothing(lossy, tmp_path):
    folder = folder_of(tmp_path / "d", wrong=180, gained=20)
    result = netconv.validate(lossy, inputs=folder, max_drop=1)
    assert (result.passed, "no better than guessing" in result.missing_evidence) == (False, True)
    assert netconv.validate(lossy, inputs=folder, max_drop=10).passed  # too few items change to lose more


@pytest.mark.parametrize(
    ("flags", "problem"),
    [
        ("--max-drop 1", "needs labelled data"),
        ("--max-drop 1 --input d/0/same.npy", "needs labelled data"),
        ("--max-drop 1 --input d/0", "d/0 has none"),
        ("--max-drop 1 --input named", "give --labels"),
        ("--max-drop -1 --input d", "from 0 to 100"),
        ("--max-drop nan --input d", "from 0 to 100"),
        ("--max-drop inf --input d", "from 0 to 100"),
        ("--max-drop 1 --input d --strict", "Add --tolerance"),
        ("--max-drop 1 --input d --train", "training step"),
    ],
)
def test_what_cannot_be_judged_is_one_error(flags, problem, lossy, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folder_of(tmp_path / "d", same=1)
    (folder_of(tmp_path / "named", same=1) / "0").rename("named/cats")
    (error,) = cli("validate", lossy, *flags.split(), status=2).err.splitlines()
    assert problem in error


def test_an_output_without_classes_ends_at_the_first_batch(tmp_path):
    model = make_model("(float[N,7] x) => (float[N] y)", "y = ReduceMax<keepdims=0, axes=[1]>(x)")
    (folder_of(tmp_path, same=2) / "0/unread.npy").write_text("damaged")
    with pytest.raises(netconv.NetconvError, match=r"\[batch, classes\], and the output 'y'"):
        netconv.validate(model, inputs=tmp_path, max_drop=1)


def test_a_plan_is_judged_too(lossy, tmp_path):
    netconv.compile(lossy, tmp_path / "m.plan", batch=8)
    folder = folder_of(tmp_path / "d", same=48, lost=2)
    assert [netconv.validate(tmp_path / "m.plan", inputs=folder, max_drop=d).passed for d in (3, 4)] == [False, True]


def test_without_a_budget_a_lossy_model_fails_and_says_why(lossy, tmp_path, cli, no_trials):
    folder = folder_of(tmp_path / "d", same=979, lost=15, gained=6)
    printed = cli("validate", lossy, "--input", folder, "--blame", status=1).out
    assert printed.startswith("The top class is the reference's for 979 of 1,000 items")
    assert all(words in printed for words in ("on purpose", "--max-drop", "--tolerance", "ran no trial"))
    assert "files agree" not in printed
    result = netconv.validate(lossy, inputs=folder, max_drop=0.5, blame=True)
    assert (result.passed, result.blame, "noise" in result.blame_note) == (False, None, True)


def chain(tmp_path, ruined, layers=8, items=400):
    """A classifier of many products, and items that it gets right. Rounding ruins the layers `ruined`."""
    random = np.random.default_rng(0)
    weights = {f"w{n}": np.float32(np.linalg.qr(random.normal(size=(40, 40)))[0]) for n in range(layers)}
    for n in ruined:  # each column's scale is set by a weight that is never used
        weights[f"w{n - 1}"][:, 0], weights[f"w{n}"][0] = 0, 100
    body = " ".join(f"t{n + 1} = MatMul(t{n}, w{n})" for n in range(layers))
    source = make_model(f"(float[N,40] t0) => (float[N,40] t{layers})", body, **weights)
    onnx.save(source, tmp_path / "m.onnx")
    inputs = np.float32(random.normal(0, 3, (items, 40)))
    labels = run_onnxruntime(source, {"t0": inputs})[f"t{layers}"].argmax(1)
    for label in set(labels):
        (tmp_path / "d" / str(label)).mkdir(parents=True)
        np.save(tmp_path / "d" / str(label) / "items.npy", inputs[labels == label])
    return tmp_path / "m.onnx", ["--input", tmp_path / "d", "--batch", 100]


def test_blame_meets_the_budget_by_switching_only_lossy_rewrites(tmp_path, cli, monkeypatch):
    source, data = chain(tmp_path, ruined=(2, 6))
    cli("convert", source, "--quantize-weights", "int8")
    reconvert, tried = blame.reconvert_quietly, []
    monkeypatch.setattr(
        blame, "reconvert_quietly", lambda *given: tried.extend(given[1].disable_pass) or reconvert(*given)
    )
    command = ["validate", tmp_path / "m.json", *data, "--max-drop", 5]
    finished = cli(*command, "--blame", "--json", status=1)
    found = finished.json["blame"]
    assert "changed no layer" not in finished.err
    assert found["rewrites"] == [{"pass": "quantize-weights", "layer": name} for name in ("t3", "t7")]
    assert {switch.partition("=")[0] for switch in tried} == {"quantize-weights"}
    cli(*shlex.split(found["command"])[1:])
    cli(*command)


def test_a_quantized_file_against_a_float_one(tmp_path, cli, no_trials):
    source, data = chain(tmp_path, ruined=[1], layers=2)
    cli("convert", source, "--quantize-weights", "int8", "-o", quantized := tmp_path / "q.onnx")
    printed = cli("validate", quantized, "--onnx", source, *data, "--blame", status=1).out
    assert all(words in printed for words in ("rounded on purpose", "quantized before netconv read it"))
    assert "rounded on purpose" in cli("validate", quantized, "--onnx", source, status=1).err
    cli("validate", quantized, "--onnx", source, *data, "--max-drop", 100)
    (copy := tmp_path / "copy.onnx").write_bytes(quantized.read_bytes())
    assert cli("validate", quantized, "--onnx", copy, *data, "--json").json["lossy"] == []


def two_limits(tmp_path, first, second):
    """A model with two ReLU6, of which each alone costs so many of 1,000 items when it is replaced."""
    body = "a = Clip(x, low, high) n = Neg(x) b = Clip(n, low, high) y = Add(a, b)"
    source = make_model("(float[N,7] x) => (float[N,7] y)", body, **LIMITS)
    folder = folder_of(tmp_path, same=1000 - first - second, lost=first)
    np.save(folder / "0/negative.npy", np.float32([np.pad([-7, -9], (0, 5))] * second))
    return netconv.convert(source, relu6_to_relu=True), folder


@pytest.mark.parametrize(
    ("first", "second", "max_drop", "layers"),
    [(30, 3, None, "a"), (30, 3, 1, "a"), (30, 3, 0.1, "ab"), (3, 30, None, "b"), (4, 4, 0.5, "ab")],
    ids=["the rest is noise", "budget", "tight budget", "the other", "the gain of one is noise"],
)
def test_blame_advises_no_more_and_no_less_than_the_sample_shows(first, second, max_drop, layers, tmp_path):
    model, folder = two_limits(tmp_path, first, second)
    result = netconv.validate(model, inputs=folder, max_drop=max_drop, blame=True)
    assert "".join(sorted(rewrite["layer"] for rewrite in result.blame.rewrites)) == layers


@pytest.mark.parametrize("max_drop", [None, 50])
def test_blame_finds_the_rewrite_that_gives_nan(max_drop, tmp_path):
    body = "y = Clip(x, low, high) n = Neg(x) c = Clip(n, low, high) d = Sub(high, c) z = Sqrt(d)"
    source = make_model("(float[N,7] x) => (float[N,7] y, float[N,7] z)", body, **LIMITS)
    np.save(folder_of(tmp_path, same=98, lost=1) / "0/negative.npy", np.float32([3, -9, 0, 0, 0, 0, 0]))
    model = netconv.convert(source, relu6_to_relu=True)
    result = netconv.validate(model, inputs=tmp_path, max_drop=max_drop, blame=True)
    assert (result.folder.not_finite, result.blame.rewrites) == (1, [{"pass": "relu6-to-relu", "layer": "c"}])


def test_blame_finds_a_faulty_exact_pass_in_a_lossy_model(tmp_path, monkeypatch):
    def drops_negation(model, node):
        if node.op != "Neg":
            return None
        patch = netconv.passes.Patch([node])
        return patch.replace(node.outputs[0], patch.add("Relu", node.inputs))

    faulty = replace(registry.FOLD_PAD, match=drops_negation)
    passes = tuple(faulty if rule is registry.FOLD_PAD else rule for rule in registry._OWN)
    monkeypatch.setattr(registry, "_OWN", passes)
    registry.all_passes.cache_clear()
    try:
        model, folder = two_limits(tmp_path, 2, 50)
        np.save(folder / "0/negative.npy", np.float32([np.pad([-3, 1], (0, 5))] * 50))
        result = netconv.validate(model, inputs=folder, max_drop=1, blame=True)
    finally:
        registry.all_passes.cache_clear()
    assert result.blame.rewrites == [{"pass": "fold-pad", "layer": "n"}]


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=40), st.data())
def test_the_search_takes_the_most_harmful_first_and_no_more_than_suffice(harms, data):
    needed = data.draw(st.integers(1, len(harms)))
    ranked = blame.by_harm(range(len(harms)), lambda items: sum(harms[item] for item in items))
    chosen = blame.shortest_prefix(ranked, lambda items: len(items) >= needed)
    assert [harms[item] for item in chosen] == sorted(harms, reverse=True)[:needed]
