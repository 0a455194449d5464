"""A PASS needs evidence and records what it rests on, and a right model is not failed."""

import json

import numpy as np
import onnx
import pytest

import netconv
from netconv.workflows.validation.quantized import needs_quantized_comparison
from tests.support.graphs import edit_weights, make_model

PRODUCT = "(float[8,16] x) => (y)"


@pytest.fixture
def saved(tmp_path):
    def save(signature, body, opset=21, domains=(), **weights):
        model = make_model(signature, body, opset, **weights)
        model.opset_import.extend(onnx.helper.make_opsetid(domain, 1) for domain in domains)
        onnx.save(model, tmp_path / "m.onnx")
        netconv.save(netconv.convert(tmp_path / "m.onnx"), tmp_path / "m.json")
        return tmp_path / "m.json"

    return save


def kinds(result):
    return [explanation.kind for explanation in result.explanations]


@pytest.mark.parametrize("start", ["Log(x)", "Sqrt(x)", "Acosh(x)", "Asin(x)"])
def test_other_inputs_are_tried_where_random_ones_give_nan(start, saved):
    result = netconv.validate(model := saved(PRODUCT, f"a = {start} y = MatMul(a, w)", w=(16, 4)))
    assert result.passed
    assert len(result.inputs) > 1
    edit_weights(model, "w", lambda w: 1.05 * w)
    assert not netconv.validate(model).passed


def test_nothing_but_nan_is_no_pass(saved, cli):
    model = saved(PRODUCT, "e = Exp(x) n = Neg(e) a = Sqrt(n) y = MatMul(a, w)", w=(16, 4))
    assert "no finite value" in cli("validate", model, "--json", status=1).json["missing_evidence"]
    assert "--input" in cli("validate", model, status=1).out


@pytest.mark.parametrize("end", ["s = Sub(m, large) y = Relu(s)", "s = Add(m, large) y = Tanh(s)"])
def test_an_output_that_hides_the_layers_before_it_is_not_enough(end, saved):
    model = saved(PRODUCT, f"m = MatMul(x, w) {end}", w=(16, 4), large=60.0)
    assert netconv.validate(model).passed
    edit_weights(model, "w", np.negative)
    assert not netconv.validate(model).passed


def test_sixteen_bit_values_may_not_be_off_by_several_steps(saved):
    body = """p = QuantizeLinear(x, coarse) d = DequantizeLinear(p, coarse) m = Gemm(d, w, peak)
        q = QuantizeLinear(m, fine, zero) y = DequantizeLinear(q, fine, zero)"""
    weights = {"coarse": 0.03, "fine": 0.003, "zero": np.array(0, np.int16), "peak": np.float32([90, 0, 0, 0])}
    model = saved(PRODUCT, body, w=np.full((16, 4), 0.01, np.float32), **weights)
    assert netconv.validate(model).passed
    edit_weights(model, "w", lambda w: 1.2 * w)
    assert not netconv.validate(model).passed


@pytest.mark.parametrize("op", ["Quantizer", "QLinearity", "IsInteger", "CountNBits"])
def test_only_a_real_quantizer_selects_the_quantized_tests(op, tmp_path):
    model = make_model("(float[4] x) => (float[4] y)", f"y = custom.{op}(x)")
    model.opset_import.add(domain="custom", version=1)
    onnx.save(model, tmp_path / "m.onnx")
    assert not needs_quantized_comparison(netconv.convert(tmp_path / "m.onnx"))


TIES = """q = QuantizeLinear(x, s, zero) d = DequantizeLinear(q, s, zero) a = AveragePool<kernel_shape=[1,2]>(d)
    r = QuantizeLinear(a, s, zero) e = DequantizeLinear(r, s, zero) m = Mul(e, gain)
    t = QuantizeLinear(m, s, zero) y = DequantizeLinear(t, s, zero)"""


@pytest.mark.parametrize("step", [0.04, 0.0213, 0.1, 0.3, 0.7])
@pytest.mark.parametrize("quantized", [(0, 1), (-2, 3), (-7, 6), (5, 6)])
def test_a_tie_beside_the_zero_point_passes(quantized, step, saved):
    """Their mean is a tie. Where it rounds to zero, the reference is all zeros."""
    model = saved("(float[1,8,4,2] x) => (y)", TIES, s=step, zero=np.array(0, np.int8), gain=8.0)
    assert netconv.validate(model, inputs=np.tile(np.float32(quantized) * np.float32(step), (1, 8, 4, 1))).passed


def test_strict_accepts_no_explanation(saved, cli):
    model = saved("(float[1,1,2048,2048] x) => (y)", "y = GlobalAveragePool(x)")
    np.save(flat := model.with_name("flat.npy"), np.full((1, 1, 2048, 2048), 0.7, np.float32))
    report = cli("validate", model, "--input", flat, "--json").json
    assert [each["kind"] for each in report["explanations"]] == ["float64-reference"]
    report = cli("validate", model, "--input", flat, "--json", "--strict", status=1).json
    assert (report["strict"], report["explanations"]) == (True, [])


def test_a_float16_file_gets_half_precision_s_tolerance(saved):
    w = np.random.default_rng(0).normal(0, 0.25, (16, 16)).astype(np.float16)
    body = "a = MatMul(x, w) b = Sin(a) c = MatMul(b, w) d = Mul(c, c) e = MatMul(d, w) y = Sin(e)"
    result = netconv.validate(model := saved("(float16[8,16] x) => (y)", body, w=w))
    assert (result.passed, result.tolerance) == (True, 3e-2)
    edit_weights(model, "w", lambda w: 1.05 * w)
    assert not netconv.validate(model).passed


def test_the_result_records_what_ran_against_what(saved, cli):
    model = saved(PRODUCT, "y = MatMul(x, w)", w=(16, 4))
    report = cli("validate", model, "--seed", 3, "--json").json
    ran, (reference,) = report["ran"], report["references"]
    assert (ran["engine"], ran["model"], ran["precision"]) == ("netconv", str(model), "fp32")
    assert ran["device"]
    assert (reference["runner"], reference["changes"]) == ("onnxruntime", [])
    assert (report["inputs"], report["explanations"]) == (["random, seed 3"], [])
    converting = cli("convert", model.with_suffix(".onnx"), "--validate", "--json").json
    assert converting["validation"]["ran"]["engine"] == "netconv"


def test_the_result_says_when_netconv_did_not_run_the_model(saved, cli):
    model = saved("(float[2,8] x) => (float[2,8] y)", "y = ai.onnx.ml.Binarizer(x)", domains=["ai.onnx.ml"])
    ran = cli("validate", model.with_suffix(".onnx"), "--json").json["ran"]
    assert (ran["engine"], ran["device"]) == ("onnxruntime", None)
    assert "Binarizer" in ran["reason"]


def test_a_crash_of_onnx_runtime_is_survived(saved, cli):
    """It divides by zero in the Einsum of an empty tensor."""
    body = 'none = Slice(x, zero, zero) e = Einsum<equation="bij,bkj->bik">(none, none) s = ReduceSum(e) y = Add(x, s)'
    report = cli("validate", saved("(float[2,4,5] x) => (y)", body, zero=[0]), "--json").json
    assert report["passed"], json.dumps(report)
