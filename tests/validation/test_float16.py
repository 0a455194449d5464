"""A right float16 model passes though its values underflow or its rounding is amplified, and a wrong one fails."""

import numpy as np
import onnx
import pytest

import netconv
from netconv.workflows.validation.metrics import compare
from tests.support.float16 import all_in_float16
from tests.support.graphs import edit_weights, make_model

STEP = 2.0**-24
# Each product shrinks the values, to a few steps of float16 in `b` and to zero in `c`.
FADING = """a = MatMul(x, u) b = MatMul(a, v) t = Unsqueeze(b, axes) s = Gather(t, first) c = MatMul(s, w)
    j = Concat<axis=1>(b, c) y = MatMul(j, z)"""
SHARP = "a = MatMul(x, u) s = MatMul(a, v) p = Softmax(s) y = MatMul(p, w)"


def converted(folder, body, passes_off, sizes, rows=8):
    generator = np.random.default_rng(0)
    weights = {
        name: np.float32(size * generator.standard_normal((32 if name == "z" else 16, 16)))
        for name, size in sizes.items()
    }
    if "Gather" in body:  # which is a view here, and so must not get values of its own
        weights |= {"axes": [0], "first": 0}
    onnx.save(all_in_float16(make_model(f"(float[{rows},16] x) => (y)", body, **weights)), folder / "m.onnx")
    netconv.save(netconv.convert(folder / "m.onnx", disable_pass=passes_off), folder / "m.json")
    return folder / "m.json"


def kinds(result):
    return [explanation.kind for explanation in result.explanations]


@pytest.mark.parametrize("passes_off", [[], ["widen-float16"]])
def test_layers_behind_an_underflow_are_compared_on_larger_values(passes_off, tmp_path):
    model = converted(tmp_path, FADING, passes_off, {"u": 1e-4, "v": 1e-4, "w": 1e-3, "z": 1e-2})
    result = netconv.validate(model)
    assert result.passed
    assert kinds(result) == ["weak-outputs"]
    edit_weights(model, "w", lambda w: 1.1 * w)
    result = netconv.validate(model)
    assert not result.passed
    assert result.first_divergent is not None


def test_a_softmax_of_large_scores_is_compared_on_the_same_rounded_scores(tmp_path):
    model = converted(tmp_path, SHARP, [], {"u": 10, "v": 10, "w": 1}, rows=4096)
    result = netconv.validate(model, per_layer=True)
    assert result.passed
    assert all(layer.isolated.passed for layer in result.layers)
    edit_weights(model, "w", lambda w: 1.01 * w)
    assert not netconv.validate(model).passed


def test_float16_may_be_off_by_one_least_step_and_no_more():
    reference = np.float16([0, STEP, 3 * STEP])
    assert compare("y", reference + np.float16(STEP), reference, 0.03).passed
    assert not compare("y", reference + np.float16(2 * STEP), reference, 0.03).passed
    assert not compare("y", np.float32(reference) + STEP, np.float32(reference), 0.03).passed
