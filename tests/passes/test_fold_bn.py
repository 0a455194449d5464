import numpy as np
import pytest

import netconv
from tests.support.graphs import checked, convert, decisions, make_model, norm_weights, operators

IMAGE = "(float[N,4,5,5] x) => (float[] y)"
NORM = "y = BatchNormalization<epsilon=0.01>(c, gamma, beta, mean, variance)"


@pytest.mark.parametrize("bias", ["", ", b"])
@pytest.mark.parametrize("groups", [1, 2])
def test_folds_into_conv(bias, groups):
    body = f"c = Conv<group={groups}>(x, w{bias}) {NORM}"
    converted = checked(make_model(IMAGE, body, w=(6, 4 // groups, 3, 3), b=(6,), **norm_weights(6)))
    assert operators(converted) == ["Conv"]
    assert converted.folded == {"c": ["y"]}


def test_shared_weights_stay_as_they_are_for_the_other_layer():
    body = f"c = Conv(x, w, b) {NORM} z = Conv<strides=[2,2]>(x, w, b)"
    signature = "(float[N,4,5,5] x) => (float[] y, float[] z)"
    assert operators(checked(make_model(signature, body, w=(6, 4, 3, 3), b=(6,), **norm_weights(6)))) == ["Conv"] * 2


@pytest.mark.parametrize("transposed", [0, 1])
@pytest.mark.parametrize("bias", [(), (6,), (3, 1), (3, 6)])
def test_gemm_with_alpha_and_beta(transposed, bias):
    body = f"c = Gemm<alpha=0.5, beta=-2.0, transB={transposed}>(x, w, b) {NORM}"
    weights = {"w": (6, 4) if transposed else (4, 6), "b": np.random.default_rng(0).random(bias).astype("f") + 1}
    weights["b"] = np.asarray(weights["b"])
    model = make_model("(float[3,4] x) => (float[] y)", body, **weights, **norm_weights(6))
    assert operators(checked(model)) == ["Gemm"]


def test_matmul_of_matrices_becomes_gemm():
    model = make_model("(float[N,4] x) => (float[] y)", f"c = MatMul(x, w) {NORM}", w=(4, 6), **norm_weights(6))
    assert operators(checked(model)) == ["Gemm"]


def test_declines_when_the_channels_are_not_the_matmuls_columns():
    model = make_model("(float[N,6,4] x) => (float[] y)", f"c = MatMul(x, w) {NORM}", w=(4, 6), **norm_weights(6))
    assert operators(checked(model)) == ["MatMul", "BatchNormalization"]


@pytest.mark.parametrize(
    ("second_output", "extra", "reason"), [("c", "", "output of the model"), ("z", "z = Neg(c)", "also read by 'z'")]
)
def test_declines_when_the_value_before_it_escapes(second_output, extra, reason):
    signature = f"(float[N,4,5,5] x) => (float[] y, float[] {second_output})"
    converted = checked(make_model(signature, f"c = Conv(x, w) {NORM} {extra}", w=(6, 4, 3, 3), **norm_weights(6)))
    assert reason in decisions(converted, "fold-bn", "declined")[0].reason


@pytest.mark.parametrize("operation", ["Mul(c, k)", "Mul(k, c)", "Add(k, c)", "Sub(c, k)", "Sub(k, c)", "Div(c, k)"])
def test_folds_per_channel_arithmetic(operation):
    model = make_model(IMAGE, f"c = Conv(x, w, b) y = {operation}", w=(3, 4, 3, 3), b=(3,), k=(3, 1, 1))
    assert operators(checked(model)) == ["Conv"]


@pytest.mark.parametrize(
    ("operation", "shape"), [("Mul(c, k)", (3,)), ("Div(k, c)", (3, 1, 1)), ("Mul(c, k)", (1, 1, 3, 1, 1))]
)
def test_leaves_arithmetic_that_only_looks_per_channel(operation, shape):
    model = make_model(IMAGE, f"c = Conv(x, w) y = {operation}", w=(3, 4, 3, 3), k=shape)
    assert not checked(model, tolerance=1e-3).folded


def test_declines_weights_that_would_not_be_finite():
    model = make_model(IMAGE, "c = Conv(x, w) y = Div(c, k)", w=(3, 4, 3, 3), k=0.0)
    assert "finite" in decisions(convert(model), "fold-bn", "declined")[0].reason


def test_conv_transpose_keeps_its_output_channels_on_axis_1_of_each_group():
    body = f"c = ConvTranspose<group=2, strides=[2,2]>(x, w, b) {NORM}"
    assert operators(checked(make_model(IMAGE, body, w=(4, 3, 3, 3), b=(6,), **norm_weights(6)))) == ["ConvTranspose"]


@pytest.mark.parametrize("linear", ["Conv(x, w)", "Conv(x, w, b)", "Conv(x, w, large)"])
@pytest.mark.parametrize("tail", ["a = Add(c, k) y = Sub(a, k)", "a = Sub(k, c) m = Mul(a, half) y = Sub(m, h)"])
def test_keeps_the_rounding_of_a_large_offset(linear, tail):
    weights = {"w": (3, 4, 1, 1), "b": (3,), "large": [-(2.0**22)] * 3, "k": 1.5 * 2**23, "half": 0.5, "h": 1.5 * 2**22}
    converted = convert(make_model(IMAGE, f"c = {linear} {tail}", **weights))
    assert "rounding" in decisions(converted, "fold-bn", "declined")[0].reason
    y = netconv.Session(converted).run({"x": np.random.default_rng(0).standard_normal((2, 4, 5, 5), np.float32)})["y"]
    assert (2 * y == np.rint(2 * y)).all()
    assert y.std() > 0


def test_declines_weights_that_would_vanish():
    body = "c = Conv(x, w) a = Mul(c, k) y = Div(a, k)"
    model = make_model(IMAGE, body, w=np.full((3, 4, 1, 1), 1e-20, np.float32), k=1e-25)
    checked(model, {"x": np.full((1, 4, 5, 5), 1e20, np.float32)})


def test_a_gemm_of_higher_rank_has_its_channels_last():
    model = make_model("(float[2,3,4] x) => (float[] y)", f"c = Gemm(x, w) {NORM}", 29, w=(4, 3), **norm_weights(3))
    assert not convert(model).folded
