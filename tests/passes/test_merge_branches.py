import numpy as np
import onnx
import pytest

import netconv
from netconv.formats.onnx.message import to_onnx
from netconv.passes.fold import merge_branches
from netconv.workflows.calibration.harm import HarmMeter
from netconv.workflows.optimization import forms, search
from tests.support.graphs import (
    assert_close,
    checked,
    convert,
    decisions,
    make_model,
    norm_weights,
    operators,
    random_feeds,
    run_onnxruntime,
)

WIDE = "a = Conv<pads=[1,1,1,1]>(x, wide, bias)"
DEPTHWISE = "a = Conv<pads=[1,1,1,1], group=4>(x, depthwise)"
NORM = "n = BatchNormalization(x, gamma, beta, mean, variance)"
REPVGG = f"{WIDE} b = Conv(x, point) {NORM} s = Add(b, n) y = Add(s, a)"
WEIGHTS = {
    "wide": (4, 4, 3, 3),
    "point": (4, 4, 1, 1),
    "row": (4, 4, 1, 3),
    "column": (4, 4, 3, 1),
    "large": (4, 2, 5, 5),
    "grouped": (4, 2, 3, 3),
    "depthwise": (4, 1, 3, 3),
    "single": (1, 4, 1, 1),
    "bias": (4,),
    "scale": (4, 1, 1),
    **norm_weights(4),
}


def model(body, outputs="float[] y", **weights):
    return make_model(f"(float[N,4,H,W] x) => ({outputs})", body, **WEIGHTS | weights)


def assert_same_function(source, converted):
    """Compares the graphs in ONNX Runtime, at an odd and an even size."""
    for size in (6, 7):
        feeds = random_feeds(source, H=size, W=size + 2)
        actual, expected = run_onnxruntime(to_onnx(converted), feeds), run_onnxruntime(source, feeds)
        for name in expected:
            assert_close(actual[name], expected[name])


def test_a_repvgg_block_becomes_one_conv():
    converted = checked(model(REPVGG))
    assert operators(converted) == ["Conv"]
    assert sorted(converted.folded["a"]) == ["b", "n", "s", "y"]


def test_only_a_norm_that_stays_is_reported_as_declined():
    assert not decisions(convert(model(REPVGG)), "fold-bn", "declined")
    assert decisions(convert(model(REPVGG), disable_pass=["merge-branches"]), "fold-bn", "declined")


@pytest.mark.parametrize(
    "body",
    [
        f"{DEPTHWISE} y = Add(x, a)",
        f"{DEPTHWISE} {NORM} d = Sub(n, a) m = Mul(d, scale) y = Add(x, m)",
        f"{WIDE} m = Div(x, scale) y = Sub(a, m)",
        f"{WIDE} r = Conv<pads=[0,1,0,1]>(x, row) c = Conv<pads=[1,0,1,0]>(x, column) y = Sum(r, x, c, a)",
        f"{DEPTHWISE} g = Conv<pads=[1,1,1,1], group=2>(x, grouped) y = Add(a, g)",
        'a = Conv<auto_pad="SAME_UPPER">(x, wide) b = Conv(x, point, bias) y = Add(a, b)',
        "a = Conv<pads=[1,1,1,1], strides=[2,2]>(x, wide) b = Conv<strides=[2,2]>(x, point) y = Add(a, b)",
        "a = Conv<pads=[2,0,0,2]>(x, wide) b = Conv(x, point) y = Add(a, b)",
        "a = Conv<pads=[2,2,2,2], dilations=[2,2]>(x, wide) b = Conv(x, point) y = Add(a, b)",
        "a = Conv<pads=[2,2,2,2], group=2>(x, large) b = Conv<pads=[2,2,2,2], dilations=[2,2], group=2>(x, grouped)"
        "y = Add(a, b)",
    ],
)
def test_merges(body):
    source = model(body)
    converted = convert(source)
    assert operators(converted) == ["Conv"]
    assert_same_function(source, converted)


def test_other_operands_and_shared_weights_stay():
    body = f"{WIDE} b = Conv(x, point) r = Relu(x) z = Conv<pads=[1,1,1,1]>(r, wide, bias) y = Sum(a, r, b)"
    source = model(body, "float[] y, float[] z")
    converted = convert(source)
    assert sorted(operators(converted)) == ["Conv", "Conv+Sum", "Relu"]
    assert_same_function(source, converted)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("r = Conv<pads=[0,1,0,1]>(x, row) c = Conv<pads=[1,0,1,0]>(x, column) y = Add(r, c)", "all the taps"),
        (f"{WIDE} b = Conv<pads=[2,2,2,2], dilations=[2,2]>(x, wide) y = Add(a, b)", "all the taps"),
        (f"{DEPTHWISE} b = Conv(x, point) y = Add(a, b)", "channels"),
        (f"{WIDE} b = Conv(x, single) y = Add(a, b)", "shape"),
        ("a = Conv<pads=[1,1,0,0], strides=[2,2]>(x, wide) b = Conv<strides=[2,2]>(x, point) y = Add(a, b)", "shape"),
        (f"{WIDE} b = Conv(x, point) s = Add(a, b) y = Mul(s, b)", "also read by 'y'"),
        (f"{WIDE} b = Conv(x, point, huge) y = Add(a, b)", "rounding"),
        (f"{WIDE} m = Div(x, zero) y = Add(a, m)", "finite"),
    ],
)
def test_declines(body, reason):
    converted = convert(model(body, huge=np.full(4, 2e7, "f"), zero=0.0))
    assert not converted.layers_rewritten_by("merge-branches")
    assert reason in decisions(converted, "merge-branches", "declined")[0].reason


@pytest.mark.parametrize(
    "body",
    [
        f"{WIDE} y = Add(a, x)",
        f"{DEPTHWISE} y = Add(a, a)",
        f"{WIDE} r = Relu(x) b = Conv(r, point) y = Add(a, b)",
        f"{WIDE} m = Div(scale, x) y = Add(a, m)",
        f"{WIDE} w = ReduceMean<axes=[2,3]>(x) t = Mul(point, w) b = Conv(x, t) y = Add(a, b)",
        'a = Conv<auto_pad="SAME_UPPER", strides=[2,2]>(x, wide) b = Conv<strides=[2,2]>(x, point) y = Add(a, b)',
    ],
)
def test_does_not_match(body):
    assert not [made for made in convert(model(body)).decisions if made.pass_name == "merge-branches"]


def test_branches_stay_apart_where_weights_are_rounded_to_integers():
    converted = convert(model(REPVGG), quantize_weights="int8")
    assert "integers" in decisions(converted, "merge-branches", "declined")[0].reason
    assert [node.op for node in converted.graph.nodes].count("Conv") == 2


def test_an_infinite_input_reaches_the_same_outputs():
    source = model(f"{DEPTHWISE} {NORM} y = Add(a, n)")
    feeds = random_feeds(source, H=7, W=7)
    feeds["x"][0, 1, 3, 3] = np.inf
    actual = netconv.Session(convert(source)).run(feeds)["y"]
    np.testing.assert_array_equal(np.isfinite(actual), np.isfinite(run_onnxruntime(source, feeds)["y"]))


def test_validation_finds_and_blames_a_wrong_merge(tmp_path, cli, monkeypatch):
    right = merge_branches._Branch.weights_within
    monkeypatch.setattr(merge_branches._Branch, "weights_within", lambda *branches: right(*branches)[..., ::-1])
    onnx.save(make_model("(float[2,4,6,6] x) => (float[2,4,6,6] y)", REPVGG, **WEIGHTS), tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx")
    report = cli("validate", tmp_path / "m.json", "--per-layer", "--blame", "--json", status=1).json
    assert (report["diagnosis"]["stage"], report["diagnosis"]["layer"]) == ("pass", "a")
    assert report["blame"]["rewrites"] == [{"pass": "merge-branches", "layer": "y"}]


def test_optimize_measures_the_harm_of_each_branch(monkeypatch):
    measured = []
    harm_of = HarmMeter.harm_of
    monkeypatch.setattr(HarmMeter, "harm_of", lambda meter, layers: measured.append(layers) or harm_of(meter, layers))
    monkeypatch.setitem(search._FORMS, "size", (forms.INT4_WEIGHTS,))
    body = "a = Conv<pads=[1,1,1,1]>(x, wide) b = Conv(x, point) y = Add(b, a)"
    source = make_model("(float[N,128,3,3] x) => (y)", body, wide=(128, 128, 3, 3), point=(128, 128, 1, 1))
    netconv.optimize(source, inputs=[random_feeds(source, N=24)["x"]], max_error=1e-3, goal="size")
    assert measured == [["a"], ["b"]]
