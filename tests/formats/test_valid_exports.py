"""A file that is written in another opset passes ONNX's checker and gives the same results, or is not written."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import netconv
from netconv.ir.opsets import old_forms
from tests.support.graphs import assert_close, make_model, norm_weights, random_feeds, run_onnxruntime

HALF_NORM = {name: np.linspace(0.5, 2, 3, dtype=np.float16) for name in ("gamma", "beta")}
BRANCHES = """total = ReduceSum<keepdims=0>(x) positive = Greater(total, zero)
y = If<then_branch = yes () => (float[A,3] p) { p = Concat<axis=0>(x, x) },
       else_branch = no () => (float[B,3] q) { q = Neg(x) }>(positive)"""
LOOP = """y = Loop<body = step (int64 i, bool c) => (bool d, float[2,3] row) {
    d = Identity(c) f = Cast<to=1>(i) row = Add(x, f) }>(three, true)"""
CASES = {
    "a Slice's negative axis": ("y = Slice(x, first, last, last)", {"first": [1], "last": [-1]}),
    "an integer exponent": ("y = Pow(x, three)", {"three": np.array(3)}),
    "a computed exponent": ("e = Cast<to=6>(x) y = Pow(x, e)", {}),
    "BatchNorm in two types": ("y = BatchNormalization(x, gamma, beta, mean, variance)", norm_weights(3) | HALF_NORM),
    "branches of two shapes": (BRANCHES, {"zero": 0.0}),
    "a Loop that carries nothing": (LOOP, {"three": np.array(3), "true": np.array(True)}),
}


def written(model, folder, **options):
    onnx.save(model, folder / "m.onnx")
    netconv.save(netconv.convert(folder / "m.onnx", **options), folder / "out.onnx")
    onnx.checker.check_model(folder / "out.onnx", full_check=True)
    return onnx.load(folder / "out.onnx")


def case(name):
    body, weights = CASES[name]
    rank = 3 if "Loop" in body else 2
    onnx.checker.check_model(
        model := make_model(f"(float[2,3] x) => (float[{','.join('?' * rank)}] y)", body, **weights), full_check=True
    )
    return model


@pytest.mark.parametrize("opset", [9, 10, 11, 12, 13, 14])
@pytest.mark.parametrize("name", CASES)
def test_an_old_opset_gets_its_own_form(name, opset, tmp_path):
    model = case(name)
    result, x = written(model, tmp_path, opset=opset), random_feeds(model)["x"]
    for feeds in ({"x": x}, {"x": -x}):
        if "BatchNorm" in name:  # ONNX Runtime has no kernel for two types
            (expected,) = ReferenceEvaluator(model).run(None, feeds)
        else:
            expected = run_onnxruntime(model, feeds)["y"]
        assert_close(run_onnxruntime(result, feeds)["y"], expected)


def test_a_form_that_netconv_overlooks_is_refused_and_not_written(tmp_path, monkeypatch):
    monkeypatch.setitem(old_forms.OLD_FORMS, "Loop", [])
    with pytest.raises(netconv.NetconvError, match=r"Layer 'y' \(Loop\).*Use --opset 11"):
        written(case("a Loop that carries nothing"), tmp_path, opset=10)
    assert not (tmp_path / "out.onnx").exists()


@pytest.mark.parametrize("source", [17, 21])
@pytest.mark.parametrize("opset", [None, 17, 28, 29])
def test_a_hamming_window_keeps_its_coefficients(opset, source, tmp_path):
    model = make_model("(int64 size) => (float[N] y)", "y = HammingWindow(size)", source)
    expected = np.float32(25 / 46 - 21 / 46 * np.cos(2 * np.pi * np.arange(8) / 8))
    result, feeds = written(model, tmp_path, opset=opset), {"size": np.array(8)}
    assert_close(ReferenceEvaluator(result).run(None, feeds)[0], expected)
    assert_close(netconv.Session(tmp_path / "out.onnx").run(feeds)["y"], expected)


@pytest.mark.parametrize("opset", [10, 11, 16])
def test_roi_align_takes_the_maximum_in_its_own_opset(opset, tmp_path):
    body = 'y = RoiAlign<mode="max", output_height=2, output_width=2>(x, boxes, items)'
    signature = "(float[1,2,6,6] x) => (float[1,2,2,2] y)"
    model = make_model(signature, body, opset, boxes=[[0.5, 1.0, 4.0, 5.0]], items=[0])
    feeds = random_feeds(model)
    assert_close(run_onnxruntime(written(model, tmp_path, opset=opset), feeds)["y"], run_onnxruntime(model, feeds)["y"])


def test_weights_are_not_rounded_for_a_format_that_stores_floats(tmp_path, cli):
    onnx.save(make_model("(float[2,64] x) => (float[2,32] y)", "y = Gemm(x, w)", w=(64, 32)), tmp_path / "m.onnx")
    refusal = cli("convert", tmp_path / "m.onnx", "--quantize-weights", "int8", "--format", "dlprim", status=2)
    assert "--quantize-weights" in refusal.err
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]
