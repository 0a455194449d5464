"""recognize and deconv-to-conv."""

import math

import pytest

from tests.support.graphs import checked, decisions, make_model, operators, random_feeds

CONSTANTS = {"half": 0.5, "one": 1.0, "two": 2.0, "three": 3.0, "six": 6.0, "zero": 0.0, "eps": 1e-3, "cubic": 0.044715}
CONSTANTS |= {"root2": math.sqrt(2), "slope": math.sqrt(2 / math.pi), "g": (6,), "b": (6,)}
ERF = "d = Div(x, root2) e = Erf(d) a = Add(e, one)"
NORM = """m = ReduceMean<axes=[-1]>(x) c = Sub(x, m) p = Pow(c, two) v = ReduceMean<axes=[-1]>(p) a = Add(v, eps)
          s = Sqrt(a) n = Div(c, s)"""
RAMP = "a = Add(x, three) c = Clip(a, zero, six)"


def recognized(body, outputs="float[] y"):
    return checked(make_model(f"(float[N,6,6] x) => ({outputs})", body, **CONSTANTS), passes=["simplify", "recognize"])


@pytest.mark.parametrize(
    ("body", "op"),
    [
        (f"{ERF} m = Mul(x, a) y = Mul(m, half)", "Gelu"),
        (f"{ERF} h = Mul(half, x) y = Mul(a, h)", "Gelu"),
        (
            "p = Pow(x, three) q = Mul(p, cubic) s = Add(x, q) u = Mul(slope, s) t = Tanh(u) a = Add(one, t) "
            "m = Mul(x, a) y = Div(m, two)",
            "Gelu",
        ),
        (f"{RAMP} m = Mul(x, c) y = Div(m, six)", "HardSwish"),
        (f"{RAMP} m = Div(c, six) y = Mul(m, x)", "HardSwish"),
        ("h = HardSigmoid<alpha=0.16666667>(x) y = Mul(h, x)", "HardSwish"),
        (f"{NORM} t = Mul(n, g) y = Add(b, t)", "LayerNormalization"),
        (f"{NORM} y = Mul(g, n)", "LayerNormalization"),
    ],
)
def test_recognizes(body, op):
    assert operators(recognized(body)) == [op]


@pytest.mark.parametrize(
    "body",
    [
        f"{ERF} m = Mul(x, a) y = Mul(m, two)",
        f"{ERF} n = Neg(x) m = Mul(n, a) y = Mul(m, half)",
        f"{ERF.replace('root2', 'two')} m = Mul(x, a) y = Mul(m, half)",
        f"{RAMP.replace('six', 'three')} m = Mul(x, c) y = Div(m, six)",
        "h = HardSigmoid(x) y = Mul(h, x)",
        f"{NORM.replace('-1', '1')} y = Mul(n, g)",
        f"{NORM.replace('Pow(c', 'Pow(x')} y = Mul(n, g)",
    ],
)
def test_leaves_what_only_looks_alike(body):
    assert not recognized(body).folded


def test_declines_when_an_inner_value_escapes():
    converted = recognized(f"{NORM} y = Mul(n, g)", "float[] y, float[] m")
    assert "'m' is an output" in decisions(converted, "recognize", "declined")[0].reason


def test_matmul_and_add_make_gemm():
    model = make_model("(float[N,4] x) => (float[] y)", "m = MatMul(x, w) y = Add(b, m)", w=(4, 6), b=(6,))
    assert operators(checked(model, passes=["recognize"])) == ["Gemm"]


@pytest.mark.parametrize(
    ("options", "op"),
    [
        ("group=1", "Conv"),
        ("group=2, dilations=[2,1], pads=[1,0,3,2]", "Conv"),
        ("pads=[0,3,0,0]", "ConvTranspose"),
        ("strides=[2,1]", "ConvTranspose"),
    ],
)
def test_deconv_to_conv(options, op):
    model = make_model("(float[N,4,5,6] x) => (float[] y)", f"y = ConvTranspose<{options}>(x, w)", w=(4, 3, 3, 3))
    assert operators(checked(model)) == [op]


def test_a_scale_that_may_broadcast_makes_no_layer_norm():
    model = make_model("(float[2,W] x) => (float[] y)", f"{NORM} t = Mul(n, g) y = Add(t, b)", **CONSTANTS)
    assert "LayerNormalization" not in operators(checked(model, random_feeds(model, W=1)))
