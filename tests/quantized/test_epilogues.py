"""A quantizer that absorbs the work before it, and a mean of quantized values, against arithmetic in float64."""

import numpy as np
import pytest

import netconv
from tests.support.graphs import assert_close, convert, make_model, scheduled

CHANNELS = 19
FACTORS = np.float32(np.linspace(0.3, 2, CHANNELS))
SIGNED = FACTORS * np.resize(np.float32([1, -1]), CHANNELS)


def sigmoid(x):
    return 0.5 + 0.5 * np.tanh(x / 2)


# The layers from h to t, their formula, and the quantizer's scale and zero point.
EPILOGUES = {
    "bounds": ("c = Clip(h, zero, six) t = Mul(f, c)", lambda h: np.clip(h, 0, 6) * FACTORS, 0.037, 0),
    "a bound inside the range": ("r = Relu(h) t = Mul(r, six)", lambda h: np.maximum(h, 0) * 6, 0.11, 77),
    "negative factors": ("c = Clip(h, zero, six) t = Mul(c, g)", lambda h: np.clip(h, 0, 6) * SIGNED, 0.1, 128),
    "SiLU": ("e = Sigmoid(h) m = Mul(e, h) t = Mul(m, f)", lambda h: h * sigmoid(h) * FACTORS, 0.003, 201),
    "sigmoid": ("t = Sigmoid(h)", sigmoid, 1 / 255, 0),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_each_value_is_rounded_to_the_nearest(name, device):
    layers, formula, scale, zero = EPILOGUES[name]
    weights = {"w": np.eye(CHANNELS, dtype=np.float32), "f": FACTORS, "g": SIGNED, "zero": 0.0, "six": 6.0}
    body = f"h = MatMul(x, w) {layers} y = QuantizeLinear(t, s, p)"
    model = make_model(f"(float[500,{CHANNELS}] x) => (y)", body, s=scale, p=np.array(zero, np.uint8), **weights)
    x = 4 * np.random.default_rng(0).standard_normal((500, CHANNELS), np.float32)
    x[:6] = np.float32([-1e9, -200, -88.5, 87.5, 200, 1e9])[:, None]
    ours = netconv.Session(convert(model), device=device.index).run({"x": x})["y"]
    unrounded = np.clip(formula(x.astype(float)) / np.float32(scale) + zero, 0, 255)
    assert np.abs(ours - unrounded).max() < 0.502


@pytest.mark.parametrize(
    ("axis", "axes", "family"), [(1, (2, 3), "cpu"), (1, (2, 3), "gpu"), (None, (1, 2, 3), "cpu"), (2, (2, 3), "cpu")]
)
def test_a_mean_sums_quantized_values(axis, axes, family):
    random, shape = np.random.default_rng(0), (2, CHANNELS, 40, 41)
    lined_up = [extent if at == axis else 1 for at, extent in enumerate(shape)]
    scales, zeros = np.float32(random.uniform(1, 2, lined_up)), random.integers(-9, 9, lined_up, np.int8)
    body = f"d = DequantizeLinear<axis={axis or 0}>(x, s, p) y = ReduceMean<axes={list(axes)}, keepdims=0>(d)"
    model = convert(make_model(f"(int8{list(shape)} x) => (y)", body, s=scales.squeeze(), p=zeros.squeeze()))
    feeds = {"x": random.integers(-128, 128, shape, np.int8)}
    expected = ((feeds["x"].astype(float) - zeros) * scales).mean(axes)
    assert_close(netconv.Session(model, kernel_family=family).run(feeds)["y"], np.float32(expected))
    assert ("elementwise" in scheduled(model, feeds, kernel_family=family)["y"].kernel) == (axis in axes)


def test_a_long_mean_near_the_zero_point_keeps_its_digits():
    body = "d = DequantizeLinear(x, s, p) y = GlobalAveragePool(d)"
    source = make_model("(uint8[1,2,side,side] x) => (y)", body, s=0.1, p=np.array(131, np.uint8))
    session = netconv.Session(convert(source))
    for side in (100, 200, 700):  # the kernel for the shorter ones must not serve the last
        above = np.random.default_rng(0).random((1, 2, side, side)) < 0.01
        expected = np.float32(0.1 * above.mean((2, 3), keepdims=True))
        assert_close(session.run({"x": np.uint8(131 + above)})["y"], expected)
