import pytest

import netconv
from tests.support.graphs import (
    assert_agrees,
    checked,
    convert,
    decisions,
    make_model,
    norm_weights,
    operators,
    random_feeds,
    scheduled,
)

CONV = "c = Conv<pads=[1,1,1,1]>(x, w)"


def model(body, outputs="float[] y", **weights):
    return make_model(f"(float[N,5,4,6] x) => ({outputs})", body, w=(5, 5, 3, 3), v=(5, 5, 1, 1), **weights)


@pytest.mark.parametrize(
    ("tail", "expected"),
    [
        ("y = Relu(c)", "Conv+Relu"),
        ("y = LeakyRelu<alpha=0.3>(c)", "Conv+LeakyRelu"),
        ("s = Sigmoid(c) y = Mul(s, c)", "Conv+Sigmoid+Mul"),
        ("a = Add(x, c) y = Relu(a)", "Conv+Add+Relu"),
        ("r = Relu(c) y = Add(r, x)", "Conv+Relu+Add"),
        ("y = Sub(c, x)", "Conv+Sub"),
        ("y = Sub(x, c)", "Conv+Sub"),
        ("y = Add(c, c)", "Conv+Add"),
    ],
)
def test_fuses(tail, expected):
    assert operators(checked(model(f"{CONV} {tail}"))) == [expected]


@pytest.mark.parametrize("operation", ["Div(r, k)", "Div(k, r)"])
def test_division_keeps_its_order(operation):
    checked(model(f"{CONV} r = Softplus(c) y = {operation}", k=(4, 6)), tolerance=1e-3)


@pytest.mark.parametrize("shape", [(6,), (4, 1), (3, 1, 1, 1), (3, 5, 4, 6)])
def test_a_constant_operand_of_any_shape(shape):
    assert operators(checked(model(f"{CONV} y = Add(k, c)", k=shape))) == ["Conv+Add"]


def test_batch_norm_heads_a_group():
    body = "n = BatchNormalization(x, gamma, beta, mean, variance) y = Relu(n)"
    assert operators(checked(model(body, **norm_weights(5)))) == ["BatchNormalization+Relu"]


@pytest.mark.parametrize(("extra", "second"), [("", "c"), ("z = Neg(c)", "z")])
def test_an_escaping_value_is_not_fused(extra, second):
    converted = checked(model(f"{CONV} y = Relu(c) {extra}", f"float[] y, float[] {second}"))
    assert operators(converted)[:2] == ["Conv", "Relu"]
    assert decisions(converted, "fuse-activation", "declined")


def test_the_other_operand_is_computed_later():
    assert operators(checked(model(f"{CONV} n = Neg(x) y = Add(c, n)"))) == ["Neg", "Conv+Add"]


def test_the_other_operand_is_needed_again():
    converted = checked(model(f"n = Neg(x) {CONV} y = Add(c, n) z = Abs(n)", "float[] y, float[] z"))
    assert "Conv+Add" in operators(converted)


def test_no_cycle_through_a_third_layer():
    converted = checked(model(f"{CONV} m = MaxPool<kernel_shape=[1,1]>(c) y = Add(c, m)"))
    assert operators(converted) == ["Conv", "MaxPool+Add"]


def test_of_two_convolutions_the_free_one_is_taken():
    converted = checked(model(f"{CONV} d = Conv(x, v) y = Add(d, c)", "float[] y, float[] d"))
    assert [node.name for node in converted.layers()[-1]] == ["c", "y"]


def test_a_result_that_is_broadcast_up_is_not_fused():
    converted = checked(model("g = GlobalAveragePool(x) c = Conv(g, v) y = Add(c, x)"))
    assert "larger shape" in decisions(converted, "fuse-residual", "declined")[0].reason


def test_the_runtime_splits_a_group_at_sizes_that_broadcast():
    signature = "(float[A,5,4,6] x, float[B,5,4,6] z) => (float[] y)"
    source = make_model(signature, "c = Conv(x, v) y = Add(c, z)", v=(5, 5, 1, 1))
    converted = convert(source)
    for sizes, status in [({"A": 2, "B": 2}, "FUSED"), ({"A": 1, "B": 2}, "EXECUTED")]:
        feeds = random_feeds(source, **sizes)
        assert_agrees(netconv.Session(converted), source, feeds)
        assert scheduled(converted, feeds)["y"].work.status == status


def test_other_elementwise_work_joins_any_producer():
    converted = checked(model(f"{CONV} m = Mul(c, x) e = Erf(m) s = Softmax(e) d = Div(s, k) y = Max(d, x)", k=(6,)))
    assert operators(converted) == ["Conv+Mul+Erf", "Softmax+Div+Max"]


@pytest.mark.parametrize(
    ("tail", "switched_off"),
    [
        ("Add(c, x)", "fuse-residual"),
        ("Relu(c)", "fuse-activation"),
        ("BatchNormalization(c, gamma, beta, mean, variance)", "fold-bn"),
    ],
)
def test_no_other_pass_steps_in_for_a_disabled_one(tail, switched_off):
    assert len(operators(convert(model(f"{CONV} y = {tail}", **norm_weights(5)), disable_pass=[switched_off]))) == 2


def test_a_long_chain_is_cut_into_groups_that_the_runtime_keeps():
    body = " ".join(f"t{index + 1} = Add(t{index}, k{index})" for index in range(40))
    source = make_model("(float[N,6] t0) => (float[] t40)", body, **{f"k{index}": (6,) for index in range(40)})
    converted = checked(source)
    launched = [layer for layer in scheduled(converted, random_feeds(source)).values() if layer.launches]
    assert len(launched) == len(converted.layers()) == 5
