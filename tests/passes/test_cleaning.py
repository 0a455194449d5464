"""fold-constants, simplify and relu6-to-relu."""

import numpy as np
import pytest

import netconv
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    checked,
    convert,
    decisions,
    make_model,
    operators,
    random_feeds,
)

MATRIX = "(float[N,6] x) => (float[] y)"


def test_folds_a_constant_subgraph():
    body = "h = Constant<value_float=0.5>() a = CastLike(h, x) b = Mul(k, a) y = Add(x, b)"
    converted = checked(make_model(MATRIX, body, k=(6,)))
    assert operators(converted) == ["Add"]
    assert {values.dtype for values in converted.constants().values()} == {np.dtype(np.float32)}


@pytest.mark.parametrize("generator", ["k = ConstantOfShape<value=float[1]{2}>(size)", "k = Tile(row, size)"])
def test_does_not_inflate_the_file(generator):
    model = make_model("(float[1,1] x) => (float[] y)", f"{generator} y = Add(x, k)", size=[500, 500], row=(1, 1))
    converted = checked(model)
    assert sum(values.nbytes for values in converted.constants().values()) < 100
    assert "bytes" in decisions(converted, "fold-constants", "declined")[0].reason


def test_never_freezes_a_random_operator():
    body = "r = RandomNormal<shape=[6]>() s = RandomNormal<shape=[6]>() d = Sub(r, s) y = Add(x, d)"
    assert operators(convert(make_model(MATRIX, body)))[:2] == ["RandomNormal"] * 2


def test_shape_folds_only_its_static_sizes():
    body = """s = Shape(x) n = Gather(s, zero) c = Gather(s, one) h = Div(c, two)
              t = Concat<axis=0>(n, h, two) y = Reshape(x, t)"""
    model = make_model(MATRIX, body, zero=[0], one=[1], two=[2])
    for switches, expected in (([], ["Reshape"]), (["fold-shapes"], ["Shape", "Gather", "Concat", "Reshape"])):
        converted = convert(model, disable_pass=switches)
        assert operators(converted) == expected
        for batch in (1, 5):
            assert_agrees(netconv.Session(converted), model, random_feeds(model, N=batch))
    assert operators(convert(model, input_shape={"x": [4, 6]})) == ["Reshape"]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("a = Identity(x) b = Dropout(a) c = Cast<to=1>(b) d = Neg(c) y = Identity(d)", ["Neg"]),
        ("a = Neg(x) b = Abs(a) y = Exp(x)", ["Exp"]),
        ("a = Neg(x) b = Neg(x) y = Where(mask, a, b)", ["Neg", "Where"]),
        (
            "a = LeakyRelu<alpha=0.1>(x) b = LeakyRelu<alpha=0.2>(x) y = Where(mask, a, b)",
            ["LeakyRelu"] * 2 + ["Where"],
        ),
        ("a = Reshape(x, split) y = Reshape(a, flat)", ["Reshape"]),
        ("a = Reshape(x, split) y = Reshape(a, copying)", ["Reshape"]),
        ("a = Reshape(x, split) y = Unsqueeze(a, flat)", ["Reshape"]),
        ("a = Unsqueeze(x, flat) b = Squeeze(a, flat) y = Neg(b)", ["Neg"]),
        ("a = Mul(x, one) b = Add(a, zero) c = Max(b, b) y = Exp(c)", ["Exp"]),
        ("a = Add(x, zero) y = Reciprocal(a)", ["Add+Reciprocal"]),
        ("a = Slice(x, start, far, start) y = Neg(a)", ["Neg"]),
        ("a = Slice(x, flat, lowest, start, flat) y = Neg(a)", ["Slice", "Neg"]),
        (
            "a = Reshape(x, split) b = Transpose<perm=[1,2,0]>(a) y = Transpose<perm=[0,2,1]>(b)",
            ["Reshape", "Transpose"],
        ),
        ("a = Transpose<perm=[1,0]>(x) b = Transpose<perm=[1,0]>(a) y = Neg(b)", ["Neg"]),
        ("y = Identity(x)", ["Identity"]),
    ],
)
def test_simplify(body, expected):
    weights = {"split": [-1, 2, 3], "flat": [-1], "copying": [-1, 0], "mask": [True, False] * 3}
    weights |= {"one": 1.0, "zero": 0.0, "start": [0], "far": [2**40], "lowest": [-(2**40)]}
    assert operators(checked(make_model(MATRIX, body, **weights))) == expected


@pytest.mark.parametrize(
    "middle",
    [
        "a = Add(n, zero) b = Tile(a, ones)",
        "a = Add(n, zero) b = ReduceMax<axes=[0]>(a)",
        "b = If(go) <then_branch = t () => (float[] p) { a = Add(n, zero) p = Transpose(a) },"
        "            else_branch = e () => (float[] p) { p = Transpose(x) }>",
    ],
)
def test_adding_zero_stays_where_the_sign_of_zero_shows(middle):
    body = f"n = Neg(x) {middle} y = Reciprocal(b)"
    model = make_model("(float[1,1] x, bool go) => (float[] y)", body, zero=0.0, ones=[1, 1])
    outputs = netconv.Session(convert(model)).run({"x": np.zeros((1, 1), np.float32), "go": np.array(True)})
    assert outputs["y"].tolist() == [[np.inf]]


def test_a_minus_one_does_not_move_beside_a_size_that_may_be_zero():
    body = "s = Shape<start=2>(x) t = Concat<axis=0>(rest, s, four) y = Reshape(x, t)"
    model = make_model("(float[A,4,B] x) => (float[] y)", body, rest=[-1], four=[4])
    assert netconv.Session(convert(model)).run({"x": np.zeros((0, 4, 5), np.float32)})["y"].shape == (0, 5, 4)


def test_two_outputs_of_one_value_keep_their_names():
    checked(make_model("(float[N,6] x) => (float[] y, float[] z)", "y = Neg(x) z = Identity(y)"))
    checked(make_model("(float[N,6] x) => (float[] y, float[] z)", "y = Neg(x) z = Neg(x)"))


@pytest.mark.parametrize("axis", [1, 2, -1])
def test_an_old_softmax_flattens_from_its_axis(axis):
    converted = checked(make_model("(float[N,3,4] x) => (float[] y)", f"y = Softmax<axis={axis}>(x)", opset=11))
    assert (operators(converted) == ["Softmax"]) == (axis != 1)


def clip(bounds):
    return make_model(MATRIX, f"y = Clip(x{bounds})", zero=0.0, six=6.0, one=1.0)


def test_relu6_is_replaced_only_on_request():
    x = np.linspace(-9, 9, 18, dtype=np.float32).reshape(3, 6)
    assert operators(checked(clip(", zero, six"), {"x": x})) == ["Clip"]
    converted = convert(clip(", zero, six"), relu6_to_relu=True)
    assert_close(netconv.Session(converted).run({"x": x})["y"], np.maximum(x, 0))
    assert "above 6" in decisions(converted, "relu6-to-relu", "applied")[0].reason


@pytest.mark.parametrize("bounds", ["", ", zero", ', "", six', ", one, six", ", zero, one", ", six, zero"])
def test_no_other_clip_is_replaced(bounds):
    x = np.linspace(-9, 9, 18, dtype=np.float32).reshape(3, 6)
    assert operators(checked(clip(bounds), {"x": x}, relu6_to_relu=True)) == ["Clip"]


def test_relu6_as_attributes_of_an_old_opset():
    model = make_model(MATRIX, "y = Clip<min=0.0, max=6.0>(x)", opset=9)
    assert operators(convert(model, relu6_to_relu=True)) == ["Relu"]


@pytest.mark.parametrize(
    ("target", "expected"),
    [
        ("n = Gather(s, first) t = Concat<axis=0>(n, rest)", ["Reshape"]),
        ("n = Gather(s, second) t = Concat<axis=0>(n, rest)", ["Shape", "Gather", "Concat", "Reshape"]),
        ("n = Gather(s, first) m = Gather(s, second) p = Mul(n, m) t = Concat<axis=0>(p, six)", ["Reshape"]),
        (
            "n = Gather(s, first) m = Gather(s, second) t = Concat<axis=0>(m, n, six)",
            ["Shape", "Gather", "Concat", "Reshape"],
        ),
    ],
)
def test_a_computed_target_becomes_a_constant_only_where_that_holds_for_every_size(target, expected):
    weights = {"first": [0], "second": [1], "rest": [-1], "six": [6]}
    model = make_model("(float[N,M,6] x) => (float[] y)", f"s = Shape(x) {target} y = Reshape(x, t)", **weights)
    converted = convert(model)
    assert set(operators(converted)) == set(expected)
    for sizes in ({"N": 1, "M": 4}, {"N": 5, "M": 2}):
        assert_agrees(netconv.Session(converted), model, random_feeds(model, **sizes))


@pytest.mark.parametrize(("fill", "expected"), [(0.0, ["RNN"]), (0.5, ["Shape", "Gather", "Concat", "Expand", "RNN"])])
def test_an_initial_state_of_zeros_is_dropped(fill, expected):
    body = """s = Shape(x) n = Gather(s, one) t = Concat<axis=0>(one, n, two) h = Expand(fill, t)
              y = RNN<hidden_size=2>(x, w, r, "", "", h)"""
    model = make_model("(float[4,N,3] x) => (float[] y)", body, one=[1], two=[2], fill=fill, w=(1, 2, 3), r=(1, 2, 2))
    assert operators(checked(model)) == expected
