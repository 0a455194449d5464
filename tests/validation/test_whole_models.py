"""Random draws, equal scores, and layers inside branches and loops."""

import json

import numpy as np
import onnx
import pytest

from netconv.kernels.core import expressions
from netconv.passes import Pass, Patch, Stage, registry
from tests.runtime.test_segments import MODELS, feeds_of, segmented_model
from tests.support.graphs import make_model

X = "(float[3,4] x) => (y)"
LOOP = """y = Loop(three, yes, x) <body = b (int64 i, bool go, float[3,4] v) => (bool on, float[3,4] u) {{
    on = Identity(go)  {} }}>"""
NOISY = {
    "normal": "r = RandomNormalLike(x)  y = Add(x, r)",
    "uniform in a branch": """s = ReduceMax<keepdims=0>(x)  c = Greater(s, low)
        y = If(c) <then_branch = t () => (float[] a) { r = RandomUniformLike(x)  a = Mul(x, r) },
                   else_branch = e () => (float[] a) { r = RandomNormalLike(x)  a = Add(x, r) }>""",
    "classes": "k = Multinomial<sample_size=5>(x)  y = Cast<to=1>(k)",
    "sizes": "p = Sigmoid(x)  m = Bernoulli(p)  k = NonZero(m)  r = RandomNormalLike<dtype=1>(k)  y = Neg(r)",
    "loop": LOOP.format("r = RandomNormalLike(v)  t = Tanh(v)  u = Add(t, r)"),
    "loop in a scan": """y = Scan(x, x) <num_scan_inputs=1, body = s (float[3,4] h, float[4] row) => (float[3,4] next) {
        q = RandomUniformLike(row)  g = Mul(h, q)
        next = Loop(three, yes, g) <body = b (int64 i, bool go, float[3,4] v) => (bool on, float[3,4] u) {
            on = Identity(go)  r = RandomNormalLike(v)  u = Add(v, r) }> }>""",
}


@pytest.fixture
def saved(tmp_path):
    def save(model, **inputs):
        onnx.save(model, tmp_path / "m.onnx")
        np.savez(tmp_path / "x.npz", **inputs)
        return [tmp_path / "m.onnx", *["--input", tmp_path / "x.npz"] * bool(inputs), "--json"]

    return save


def model_of(body, signature=X, **weights):
    return make_model(signature, body, three=3, yes=True, low=-9.0, **weights)


@pytest.fixture
def wrong_tanh(monkeypatch):
    monkeypatch.setitem(expressions.EXPRESSIONS, "Tanh", expressions.EXPRESSIONS["Sin"])


@pytest.mark.parametrize("name", NOISY)
def test_both_sides_get_the_same_draws(name, saved, cli):
    result = cli("validate", *saved(model_of(NOISY[name])), "--per-layer", "--seed", 5).json
    assert result["references"][0]["outputs"][0]["max_error"] < 1e-5
    assert all(layer["isolated"]["passed"] and layer["cumulative"]["passed"] for layer in result["layers"])


def test_the_same_draws_hide_no_fault(saved, cli, wrong_tanh):
    result = cli("validate", *saved(model_of(NOISY["loop"])), "--per-layer", status=1).json
    assert (result["diagnosis"]["stage"], result["diagnosis"]["layer"]) == ("kernel", result["first_divergent"])
    assert "Tanh" in result["first_divergent"]


@pytest.mark.parametrize("sampler", ["y = Multinomial<sample_size=3>(t)", "p = Abs(t)  y = Bernoulli(p)"])
def test_a_sampler_hides_no_fault_before_it(sampler, saved, cli, request):
    arguments = saved(model_of(f"t = Tanh(x)  {sampler}"))
    cli("validate", *arguments)
    request.getfixturevalue("wrong_tanh")
    cli("validate", *arguments, status=1)


@pytest.mark.parametrize("other", ["RandomUniformLike(x)", "RandomNormalLike<scale=2.0>(x)"])
def test_draws_from_another_distribution_are_not_taken(other, saved, cli, tmp_path):
    onnx.save(model_of(f"y = {other}"), tmp_path / "other.onnx")
    cli("validate", *saved(model_of("y = RandomNormalLike(x)")), "--onnx", tmp_path / "other.onnx", status=1)


def test_a_row_of_large_scores_excuses_nothing_in_the_others(saved, cli, tmp_path):
    body, factors = "s = Mul(x, f)  y = ArgMax<axis=1>(s)", np.float32([[1e5], [1], [1]])
    onnx.save(model_of(body, f=factors * np.float32([[1], [-1], [-1]])), tmp_path / "other.onnx")
    cli("validate", *saved(model_of(body, f=factors)), "--onnx", tmp_path / "other.onnx", status=1)


def test_the_seed_reaches_the_operators(saved, cli, tmp_path):
    arguments, drawn = saved(model_of(NOISY["normal"]), x=np.zeros((3, 4), np.float32)), []
    for seed in (1, 2, 1):
        cli("run", *arguments, "--seed", seed, "-o", tmp_path / "y.npy", "--force")
        drawn.append(np.load(tmp_path / "y.npy").tolist())
    assert drawn[0] == drawn[2] != drawn[1]


@pytest.mark.parametrize("name", MODELS)
def test_each_layer_of_each_segment_and_body_is_compared(name, saved, cli):
    model = segmented_model(name)
    result = cli("validate", *saved(model, **feeds_of(model, 5, 1)), "--per-layer").json
    assert all(layer["isolated"]["passed"] and layer["cumulative"]["passed"] for layer in result["layers"])
    inside = {"branch": "a", "loop that stops": "next", "nested loops": "row", "scan": "out", "split and map": "y"}
    assert inside.get(name, model.graph.output[0].name) in [layer["isolated"]["name"] for layer in result["layers"]]


def test_blame_finds_a_rewrite_inside_a_loop(saved, cli, monkeypatch):
    def dropping(model, node):
        if node.op == "Tanh":
            (patch := Patch([node])).replace(node.outputs[0], patch.add("Sin", node.inputs))
            return patch

    monkeypatch.setattr(registry, "_OWN", (*registry._OWN, Pass("dropping", "", Stage.FOLD, dropping)))
    registry.all_passes.cache_clear()
    try:
        result = cli("validate", *saved(model_of(LOOP.format("[bent] u = Tanh(v)"))), "--blame", status=1).json
    finally:
        registry.all_passes.cache_clear()
    assert (result["diagnosis"]["stage"], result["diagnosis"]["layer"]) == ("pass", "bent")
    assert result["blame"]["rewrites"] == [{"pass": "dropping", "layer": "bent"}]


# Each row of x is the same numbers in another order, so the sums differ by rounding alone.
SUMS = "t = Tanh(x)  s = MatMul(t, ones)"
RANKED = {
    "top k": f"{SUMS}  v, i = TopK(s, k)  y = Gather(x, i)",
    "arg max": "t = Tanh(x)  r = Reshape(t, groups)  s = MatMul(r, ones)  i = ArgMax<axis=1>(s)  y = Cast<to=1>(i)",
    "suppression": f"{SUMS}  r = Reshape(s, one_class)  i = NonMaxSuppression(boxes, r, k, half)  y = Cast<to=1>(i)",
}


def nearly_equal(saved, name):
    random = np.random.default_rng(0)
    x = random.permuted(np.tile(random.random(300, np.float32), (40, 1)), axis=1)
    weights = {"ones": np.ones(300, np.float32), "k": [10], "groups": [10, 4, 300], "one_class": [1, 1, 40]}
    model = model_of(RANKED[name], "(float[40,300] x) => (y)", **weights, boxes=(1, 40, 4), half=[0.5])
    return saved(model, x=x)


@pytest.mark.parametrize("name", RANKED)
def test_equal_scores_may_come_in_another_order(name, saved, cli):
    result = cli("validate", *nearly_equal(saved, name), "--per-layer").json
    assert "netconv's order" in str(result["notices"])
    assert result["first_divergent"] is None


@pytest.mark.parametrize("name", RANKED)
def test_wrong_scores_are_not_taken_for_equal(name, saved, cli, wrong_tanh):
    result = cli("validate", *nearly_equal(saved, name), "--per-layer", status=1).json
    assert result["first_divergent"] == "t"


def test_a_wrong_order_is_not_excused(saved, cli, tmp_path):
    cli("convert", *saved(model_of("t = Tanh(x)  v, i = TopK(t, k)  y = Cast<to=1>(i)", k=[3])))
    document = json.loads((tmp_path / "m.json").read_text())
    next(layer for layer in document["layers"] if layer["type"] == "TopK")["options"] = {"largest": 0}
    (tmp_path / "m.json").write_text(json.dumps(document))
    cli("validate", tmp_path / "m.json", status=1)


CHAOTIC = "t = Tanh(x)  s = MatMul(t, w)  p = Mul(s, huge)  q = Softmax(p)  r = Max(p, q)  y = Sin(r)"


def test_a_model_that_rounding_alone_moves_is_compared_by_its_layers(saved, cli):
    model = model_of(CHAOTIC, "(float[8,500] x) => (y)", w=(500, 16), huge=1e7)
    result = cli("validate", *saved(model)).json
    assert not result["references"][0]["outputs"][0]["passed"]
    assert not result["sensitivity"]["outputs"][0]["passed"]
    assert result["sensitivity"]["worst_layer"]["isolated"]["max_error"] < 1e-5


def test_such_a_model_still_fails_with_a_wrong_layer(saved, cli, wrong_tanh):
    model = model_of(CHAOTIC, "(float[8,500] x) => (y)", w=(500, 16), huge=1e7)
    result = cli("validate", *saved(model), status=1).json
    assert (result["sensitivity"], result["first_divergent"]) == (None, "t")
