"""A quantized convolution or product that falls back to floats says why."""

import numpy as np
import pytest

from tests.support.graphs import convert, make_model, random_feeds, scheduled

QUANTIZED_INPUT = "q = QuantizeLinear(x, s, z) d = DequantizeLinear(q, s, z)"
QUANTIZED_WEIGHTS = "f = DequantizeLinear(w, s)"
BOTH = f"{QUANTIZED_INPUT} {QUANTIZED_WEIGHTS}"
IMAGE, FILTERS = [1, 8, 4, 4], (8, 8, 1, 1)


def reason_of(shape, body, weights, zero_type=np.uint8, **options):
    model = make_model(
        f"(float{shape} x) => (y)",
        body,
        21,
        w=np.ones(weights, np.int8),
        floats=weights,
        s=0.5,
        scales=np.linspace(0.5, 1, 8, dtype=np.float32),
        z=np.zeros((), zero_type),
    )
    layers = scheduled(convert(model, **options), random_feeds(model))
    return layers["y"].work.reason


@pytest.mark.parametrize(
    ("shape", "body", "weights"),
    [
        (IMAGE, f"{BOTH} y = Conv(d, f)", FILTERS),
        ([2, 8], f"{BOTH} y = MatMul(d, f)", (8, 8)),
        ([2, 8], f"{QUANTIZED_WEIGHTS} y = MatMul(x, f)", (8, 8)),
        (IMAGE, "y = Conv(x, floats)", FILTERS),
        ([2, 8], "y = MatMul(x, floats)", (8, 8)),
    ],
)
def test_a_layer_that_does_not_fall_back_has_no_reason(shape, body, weights):
    assert reason_of(shape, body, weights) == ""


@pytest.mark.parametrize(
    ("shape", "body", "weights", "cause"),
    [
        (IMAGE, f"{QUANTIZED_WEIGHTS} y = Conv(x, f)", FILTERS, "its input is not quantized"),
        (IMAGE, f"{QUANTIZED_INPUT} y = Conv(d, floats)", FILTERS, "its weights are not quantized"),
        (IMAGE, f"{BOTH} y = ConvTranspose(d, f)", FILTERS, "ConvTranspose has no integer kernel"),
        (
            IMAGE,
            f"{QUANTIZED_INPUT} f = DequantizeLinear<axis=1>(w, scales) y = Conv(d, f)",
            FILTERS,
            "more than one scale or zero point for an output channel",
        ),
        (
            IMAGE,
            f"q = QuantizeLinear(x, scales) d = DequantizeLinear(q, scales) {QUANTIZED_WEIGHTS} y = Conv(d, f)",
            FILTERS,
            "its input has more than one scale",
        ),
        ([2, 7], f"{QUANTIZED_WEIGHTS} y = MatMul(x, f)", (7, 8), "not a multiple of 4"),
        ([2, 8], f"{BOTH} y = MatMul(d, f)", (3, 8, 8), "its second factor is not a single matrix"),
        ([1, 70001], f"{BOTH} y = MatMul(d, f)", (70001, 1), "its sums could overflow 32 bits"),
        ([8, 8], "q = QuantizeLinear(x, s, z) y = MatMulInteger(q, q)", (1,), "computed and not constant"),
    ],
)
def test_the_reason_names_the_cause(shape, body, weights, cause):
    reason = reason_of(shape, body, weights)
    assert reason.startswith("falls back to floats: ")
    assert cause in reason


def test_an_input_of_16_bits():
    assert "its input has 16 bits" in reason_of(IMAGE, f"{BOTH} y = Conv(d, f)", FILTERS, np.uint16)


def test_operands_that_a_switch_keeps_out_of_the_group():
    reason = reason_of(IMAGE, f"{BOTH} y = Conv(d, f)", FILTERS, disable_pass=["fuse-dequantize"])
    assert reason == "falls back to floats: its input is dequantized by a layer that is not fused with it"
