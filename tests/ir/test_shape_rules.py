"""Shapes against what ONNX Runtime, NumPy and PyTorch really compute."""

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st

import netconv
from netconv import NetconvError
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    checked,
    convert,
    make_model,
    random_feeds,
    run_onnxruntime,
)

small = st.integers(1, 3)


def inferred(model):
    return convert(model, passes=[]).graph.outputs[0].shape


def assert_shape_is_onnxruntime_s(model):
    try:
        expected = run_onnxruntime(model, random_feeds(model))["y"].shape
    except Exception:
        expected = (0,)
    assume(all(expected))
    assert inferred(model) == expected


@given(st.data())
def test_einsum_broadcasts_lettered_axes_too(data):
    extents = {letter: data.draw(st.integers(2, 4)) for letter in "bijk"}
    terms = data.draw(st.lists(st.lists(st.sampled_from("bijk"), min_size=1, unique=True), min_size=1, max_size=3))
    shapes = [[data.draw(st.sampled_from([1, extents[letter]])) for letter in term] for term in terms]
    result = data.draw(st.lists(st.sampled_from(sorted(set().union(*terms))), unique=True))
    equation = ",".join(map("".join, terms)) + data.draw(st.sampled_from(["", "->" + "".join(result)]))
    names = [f"x{number}" for number in range(len(terms))]
    signature = ", ".join(f"float{shape} {name}" for name, shape in zip(names, shapes, strict=True))
    model = make_model(f"({signature}) => (float[] y)", f'y = Einsum<equation="{equation}">({", ".join(names)})')
    assert inferred(model) == np.einsum(equation, *map(np.ones, shapes)).shape


def test_einsum_with_a_broadcast_batch_and_its_shape():
    body = 'y = Einsum<equation="bik,bkj->bij">(a, b) s = Shape(y)'
    for signature in ("float[1,3,2] a, float[2,2,4] b", "float[M,3,2] a, float[N,2,4] b"):
        model = make_model(f"({signature}) => (float[] y, int64[] s)", body)
        a, b = random_feeds(model, M=1, N=2).values()
        outputs = netconv.Session(convert(model)).run({"a": a, "b": b})
        assert_close(outputs["y"], a @ b)
        assert outputs["s"].tolist() == [2, 3, 4]


@given(st.integers(1, 9), small, small, small, st.integers(0, 2), st.integers(0, 2), st.booleans())
def test_pools(extent, taps, stride, dilation, before, after, rounds_up):
    options = f"kernel_shape=[{taps}], strides=[{stride}], dilations=[{dilation}], pads=[{before},{after}]"
    assume(extent + before + after > (taps - 1) * dilation)
    body = f"y = MaxPool<{options}, ceil_mode={int(rounds_up)}>(x)"
    assert_shape_is_onnxruntime_s(make_model(f"(float[1,1,{extent}] x) => (float[] y)", body, 22))


@given(
    st.sampled_from(["Conv", "ConvTranspose"]),
    st.sampled_from(["pads=[1,0]", 'auto_pad="VALID"', 'auto_pad="SAME_UPPER"', 'auto_pad="SAME_LOWER"']),
    *(st.integers(1, 7), small, small, small),
)
def test_convolutions(op, padding, extent, taps, stride, dilation):
    assume("SAME" in padding or op != "Conv" or extent > (taps - 1) * dilation)
    extra = f", output_padding=[{stride - 1}]" * (op != "Conv")
    body = f"y = {op}<strides=[{stride}], dilations=[{dilation}], {padding}{extra}>(x, w)"
    assert_shape_is_onnxruntime_s(make_model(f"(float[1,1,{extent}] x, float[1,1,{taps}] w) => (float[] y)", body))


@given(st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([-2, -1, 1, 3]), st.integers(1, 6))
def test_slice(start, end, step, extent):
    weights = {"s": [start], "e": [end], "a": [0], "d": [step]}
    assert_shape_is_onnxruntime_s(
        make_model(f"(float[{extent}] x) => (float[] y)", "y = Slice(x, s, e, a, d)", **weights)
    )


@given(st.integers(-30, 30), st.integers(-30, 30), st.sampled_from([0.1, 0.3, -0.7, 0.01]))
def test_a_range_of_floats(start, limit, delta):
    model = make_model("() => (float[] y)", "y = Range(s, l, d)", s=start / 10, l=limit / 10, d=delta)
    assert_shape_is_onnxruntime_s(model)


@pytest.mark.parametrize("onesided", ["", "<onesided=0>"])
@pytest.mark.parametrize("framing", ["window", '"", length'])
def test_stft(onesided, framing):
    body = f"y = STFT{onesided}(x, hop, {framing})"
    checked(make_model("(float[2,23,1] x) => (float[] y)", body, hop=4, window=(8,), length=8))


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("b = Cast<to=9>(s) y = Cast<to=7>(b)", [1, 1]),
        ("b = Cast<to=3>(s) y = Cast<to=7>(b)", [5, 44]),
        ("n = Sub(one, s) y = Div(n, two)", [-2, -149]),
        ("e = Equal(s, five) y = Where(e, one, s)", [1, 300]),
        ("r = Slice(s, one, lowest, zero, back) y = Mul(r, one)", [300, 5]),
    ],
)
def test_shape_arithmetic_that_is_known_in_part(body, expected):
    weights = {"zero": [0], "one": [1], "two": [2], "five": [5], "lowest": [-9], "back": [-1]}
    model = make_model("(float[N,300] x) => (int64[] y)", f"s = Shape(x) {body}", **weights)
    assert netconv.Session(convert(model)).run(random_feeds(model, N=5))["y"].tolist() == expected


def test_sizes_of_one_name_are_not_taken_to_be_equal():
    model = make_model("(float[N] a, float[N] b) => (bool[] y)", "s = Shape(a) t = Shape(b) y = Equal(s, t)")
    assert_agrees(netconv.Session(convert(model)), model, {"a": np.ones(2, "f"), "b": np.ones(3, "f")})


@pytest.mark.parametrize(
    "layer", ["Conv(u, w)", "MaxPool<kernel_shape=[3], strides=[2]>(u)", "Conv<dilations=[50]>(u, w)"]
)
def test_a_length_that_must_exceed_1(layer):
    model = make_model("(float[T] x) => (float[] y)", f"u = Unsqueeze(x, axes) y = {layer}", axes=[0, 1], w=(1, 1, 3))
    session = netconv.Session(convert(model))
    assert_agrees(session, model, random_feeds(model, T=120))
    with pytest.raises(NetconvError, match=r"Layer 'y'.*larger than the padded input, 1"):
        session.run(random_feeds(model, T=1))


def test_a_pool_that_rounds_up_may_overhang_a_small_input():
    model = make_model("(float[1,1,2] x) => (float[] y)", "y = MaxPool<kernel_shape=[3], strides=[2], ceil_mode=1>(x)")
    x = random_feeds(model)["x"]
    expected = torch.nn.functional.max_pool1d(torch.tensor(x), 3, 2, ceil_mode=True).numpy()
    assert_close(netconv.Session(convert(model)).run({"x": x})["y"], expected)
