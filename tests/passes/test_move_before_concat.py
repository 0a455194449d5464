"""What `fold-bn` and `move-before-concat` take from after a Concat of convolutions."""

import onnx
import pytest

import netconv
from netconv.formats.onnx.message import to_onnx
from netconv.passes.fold import fold_bn
from tests.support.graphs import (
    assert_agrees,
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

CONVS = "a = Conv(x, wa) b = Conv<pads=[1,1,1,1]>(x, wb, bias)"
JOINED = f"{CONVS} c = Concat<axis=1>(a, b)"
NORM = "n = BatchNormalization(c, gamma, beta, mean, variance)"
WEIGHTS = {
    "wa": (2, 6, 1, 1),
    "wb": (4, 6, 3, 3),
    "up": (6, 2, 2, 2),
    "bias": (4,),
    "each": (6, 1, 1),
    "low": -0.5,
    **norm_weights(6),
}


def model(body, outputs="float[] y"):
    return make_model(f"(float[N,6,5,5] x) => ({outputs})", body, **WEIGHTS)


def test_all_work_after_the_concat_runs_in_the_convolutions():
    converted = checked(model(f"{JOINED} {NORM} s = Add(x, n) g = Sigmoid(s) y = Mul(s, g)"))
    assert sorted(operators(converted)) == ["Concat", *["Conv+Add+Sigmoid+Mul"] * 2, "Slice", "Slice"]
    assert converted.placement.copied == {"c": []}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{JOINED} y = Sub(each, c)", ["Conv", "Conv", "Concat"]),
        (f"{JOINED} y = Clip(c, low)", ["Conv+Clip", "Conv+Clip", "Concat"]),
        (f"{CONVS} c = Concat<axis=-3>(b, a) {NORM} y = Relu(n)", ["Conv+Relu", "Conv+Relu", "Concat"]),
        (
            "a = ConvTranspose<strides=[2,2]>(x, up) b = ConvTranspose<strides=[2,2], group=2>(x, up)"
            f"c = Concat<axis=1>(a, b) {NORM} y = Tanh(n)",
            ["ConvTranspose+Tanh", "ConvTranspose+Tanh", "Concat"],
        ),
        (f"{JOINED} y = PRelu(c, each)", ["Conv", "Conv", "Concat", "PRelu"]),
        (f"{JOINED} y = Add(c, c)", ["Conv", "Conv", "Concat", "Add"]),
        (f"{JOINED} r = Relu(c) y = Max(r, c)", ["Conv", "Conv", "Concat", "Relu+Max"]),
        (f"{JOINED} m = ReduceMax<axes=[1]>(x) y = Add(c, m)", ["Conv", "Conv", "Concat", "ReduceMax", "Add"]),
        ("a = Conv(x, wa) c = Concat<axis=1>(a, x) y = Relu(c)", ["Conv", "Concat", "Relu"]),
        (
            f"a = Conv(x, wa) c = Concat<axis=1>(a, a, a) {NORM} y = Relu(n)",
            ["Conv", "Concat", "BatchNormalization+Relu"],
        ),
    ],
)
def test_what_moves(body, expected):
    source = model(body)
    converted, feeds = convert(source), random_feeds(source)
    assert sorted(operators(converted)) == sorted(expected)
    assert_close(run_onnxruntime(to_onnx(converted), feeds)["y"], run_onnxruntime(source, feeds)["y"])


@pytest.mark.parametrize(("op", "shape"), [("Conv", (0, 6, 1, 1)), ("ConvTranspose", (6, 0, 1, 1))])
def test_a_convolution_without_channels_takes_an_empty_part(op, shape):
    body = f"{CONVS} e = {op}(x, empty) c = Concat<axis=1>(a, e, b) {NORM} y = Relu(n)"
    converted = convert(make_model("(float[N,6,5,5] x) => (float[] y)", body, empty=shape, **WEIGHTS))
    assert converted.layers_rewritten_by("fold-bn")
    without = model(f"{JOINED} {NORM} y = Relu(n)")
    assert_agrees(netconv.Session(converted), without, random_feeds(without))


def test_nothing_moves_where_an_input_of_the_concat_is_read_again():
    converted = convert(model(f"{JOINED} {NORM} y = Relu(n)", "float[] y, float[] a"))
    assert operators(converted) == ["Conv", "Conv", "Concat", "BatchNormalization+Relu"]
    assert "'a' is an output" in decisions(converted, "fold-bn", "declined")[0].reason


@pytest.mark.parametrize("layer", ["a", "c", "y"])
def test_a_switch_for_any_of_the_layers_prevents_the_move(layer):
    converted = convert(model(f"{JOINED} y = Relu(c)"), disable_fusing=[layer])
    assert operators(converted) == ["Conv", "Conv", "Concat", "Relu"]
    assert decisions(converted, "move-before-concat", "disabled")


def test_validation_finds_and_blames_a_wrong_fold(tmp_path, cli, monkeypatch):
    right = fold_bn._new_bias
    monkeypatch.setattr(fold_bn, "_new_bias", lambda conv, *rest: right(conv, *rest) + (conv.name == "b"))
    onnx.save(model(f"{JOINED} {NORM} y = Relu(n)", "float[N,6,5,5] y"), tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx")
    report = cli("validate", tmp_path / "m.json", "--per-layer", "--blame", "--json", status=1).json
    assert (report["diagnosis"]["stage"], report["diagnosis"]["layer"]) == ("pass", "c")
    assert report["blame"]["rewrites"] == [{"pass": "fold-bn", "layer": "n"}]
