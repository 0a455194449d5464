"""The rounding of weights, against plain rounding by the largest weight."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netconv
from netconv.formats.onnx.message import to_onnx
from netconv.passes.numerics.moments import Moments
from netconv.passes.numerics.rounding import round_weights
from tests.support.graphs import decisions, make_model, run_onnxruntime


def plainly_rounded(rows, bits):
    if bits == 8:
        scales = np.abs(rows).max(1, keepdims=True) / 127
        return np.rint(rows / scales) * scales
    blocks = []
    for block in np.split(rows, range(32, rows.shape[1], 32), 1):
        scales = np.take_along_axis(block, np.abs(block).argmax(1, keepdims=True), 1) / -8
        blocks.append(np.clip(np.rint(block / scales), -8, 7) * scales)
    return np.hstack(blocks)


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.integers(1, 9), st.integers(1, 100), st.sampled_from([4, 8]), st.sampled_from([0, 1]), st.integers(-30, 30))
def test_no_channel_is_worse_than_with_plain_rounding(channels, inputs, bits, axis, exponent):
    rows = np.float32(np.random.default_rng(inputs).standard_t(4, (channels, inputs)) * 10.0**exponent)
    values = round_weights(rows.T if axis else rows, axis, bits).values
    errors = [
        np.linalg.norm(np.float64(each - rows), axis=1)
        for each in (values.T if axis else values, plainly_rounded(rows, bits))
    ]
    assert (errors[0] <= errors[1] + 1e-3 * np.linalg.norm(np.float64(rows), axis=1)).all()


@pytest.mark.parametrize("inputs", [96, 1600])  # the second is rounded in two parts
def test_rounding_against_inputs_halves_the_error_on_others_like_them(inputs):
    random = np.random.default_rng(0)
    x = np.float32(
        random.standard_normal((2500, 12)) @ random.standard_normal((12, inputs))
        + random.standard_normal((2500, inputs)) / 3
    )
    weights = np.float32(random.standard_normal((16, inputs)))
    moments = Moments.empty(1, inputs)
    moments.add(x[None, :2000])
    errors = [
        np.linalg.norm(x[2000:] @ (each - weights).T)
        for each in (round_weights(weights, 0, 4, moments).values, plainly_rounded(weights, 4))
    ]
    assert errors[0] < 0.5 * errors[1]


def test_inputs_that_were_always_zero_and_weights_of_zero_do_no_harm():
    weights = np.float32(np.random.default_rng(0).standard_normal((4, 64)))
    weights[0] = 0
    moments = Moments.empty(1, 64)
    moments.add(np.zeros((1, 10, 64), np.float32))
    np.testing.assert_array_equal(round_weights(weights, 0, 4, moments).values, round_weights(weights, 0, 4).values)


@pytest.mark.parametrize(
    "window", ["strides=[2,1], pads=[1,0,2,1]", "dilations=[2,1], group=2", 'auto_pad="SAME_LOWER", strides=[2,2]']
)
def test_a_convolution_is_rounded_against_its_own_patches(window):
    """Only the right patches, in the right order, show how smooth these images are."""
    random = np.random.default_rng(0)

    def images(count):
        smooth = np.einsum("nk,kc->nc", random.standard_normal((count, 4)), mixing)[..., None, None]
        return np.float32(smooth + 0.1 * random.standard_normal((count, 80, 7, 7)))

    mixing = random.standard_normal((4, 80))
    shape = (6, 40 if "group" in window else 80, 3, 2)
    model, x = make_model("(float[N,80,7,7] x) => (y)", f"y = Conv<{window}>(x, w)", w=shape), images(20)
    expected = run_onnxruntime(model, {"x": x})["y"]
    calibrated, plain = (
        np.linalg.norm(
            run_onnxruntime(to_onnx(netconv.convert(model, quantize_weights="int4", calibration=given)), {"x": x})["y"]
            - expected
        )
        for given in ([images(100)], None)
    )
    assert calibrated < 0.35 * plain


def test_a_tied_table_is_stored_once_and_takes_four_bits_only_with_a_calibration():
    body = "e = Gather(table, ids) h = MatMul(e, w) y = MatMul(h, head)"
    table = np.float32(np.random.default_rng(0).standard_normal((4096, 64)))
    model = make_model("(int64[N,9] ids) => (y)", body, table=table, w=(64, 64), head=np.ascontiguousarray(table.T))
    ids = np.arange(360).reshape(-1, 9)
    expected = run_onnxruntime(model, {"ids": ids})["y"]
    for options, dtype in [
        ({}, "int8"),
        ({"calibration": [ids]}, "int4"),
        ({"calibration": [ids], "keep_int8": "y"}, "int8"),
    ]:
        converted = netconv.convert(model, quantize_weights="int4", **options)
        assert [values.dtype.name for values in converted.constants().values() if values.size >= table.size] == [dtype]
        found = run_onnxruntime(to_onnx(converted), {"ids": ids})["y"]
        assert np.linalg.norm(found - expected) < 0.2 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        ("Add(x, w)", "something other than weights"),
        ("Gemm<transB=1>(x, w)", "other axes"),
        ("MatMul(w, x)", "something other"),
    ],
)
def test_weights_that_are_read_in_another_way_too_stay_float(other, reason):
    model = make_model("(float[64,64] x) => (y, z)", f"y = MatMul(x, w) z = {other}", w=(64, 64))
    converted = netconv.convert(model, quantize_weights="int8")
    assert not decisions(converted, "quantize-weights", "applied")
    assert reason in decisions(converted, "quantize-weights", "declined")[0].reason
