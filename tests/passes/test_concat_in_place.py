import numpy as np
import pytest

import netconv
from tests.support.graphs import assert_agrees, checked, convert, decisions, make_model, random_feeds, scheduled

PRODUCERS = "a = Conv<pads=[1,1,1,1]>(x, wa) b = Conv(x, wb) c = Tanh(x)"


def model(body, outputs="float[] y", channels=(3, 3), **weights):
    weights |= {"wa": (channels[0], 3, 3, 3), "wb": (channels[1], 3, 1, 1)}
    return make_model(f"(float[N,3,5,7] x) => ({outputs})", f"{PRODUCERS} {body}", **weights)


def check(source, copied, **options):
    """`copied` has the copied positions of each Concat that is in place."""
    converted = checked(source, **options)
    assert converted.placement.copied == copied
    layers = scheduled(converted, random_feeds(source))
    for name, positions in copied.items():
        assert len(layers[name].launches) == len(positions)
        assert layers[name].work.status == ("EXECUTED" if positions else "OPTIMIZED_OUT")
    return layers


@pytest.mark.parametrize("channels", [(1, 3), (5, 180), (180, 1)])
def test_odd_channel_counts_keep_their_fast_kernels(channels):
    layers = check(model("y = Concat<axis=1>(c, a, b)", channels=channels), {"y": []})
    unplaced = scheduled(
        convert(model("y = Concat<axis=1>(c, a, b)", channels=channels), passes=[]), random_feeds(model("y = Neg(a)"))
    )
    assert [layers[name].kernel for name in "ab"] == [unplaced[name].kernel for name in "ab"]


@pytest.mark.parametrize("axis", [0, 2, 3, -1])
def test_any_axis(axis):
    check(model(f"y = Concat<axis={axis}>(a, b, c)"), {"y": []})


def test_nested_on_different_axes():
    check(model("i = Concat<axis=1>(a, b) d = Neg(i) y = Concat<axis=2>(d, i)"), {"i": [], "y": []})


def test_an_empty_input():
    body = "e = Slice(x, zero, zero, one) f = Neg(e) y = Concat<axis=1>(a, f, b)"
    check(model(body, zero=[0], one=[1]), {"y": []})


def test_one_tensor_twice():
    check(model("y = Concat<axis=1>(a, b, a)"), {"y": [2]})


def test_one_tensor_in_two_concats():
    check(model("y = Concat<axis=1>(a, b) z = Concat<axis=1>(c, a)", "float[] y, float[] z"), {"y": [], "z": [1]})


@pytest.mark.parametrize("order", [1, -1])
def test_prefixes_share_a_buffer_in_either_order(order):
    concats = ["y = Concat<axis=1>(x, a)", "z = Concat<axis=1>(x, a, b)", "u = Concat<axis=1>(x, a, b, c)"]
    check(model(" ".join(concats[::order]), "float[] y, float[] z, float[] u"), {"y": [0], "z": [0], "u": [0]})


def test_the_same_inputs_on_another_axis_share_nothing():
    check(model("y = Concat<axis=1>(a, b) z = Concat<axis=2>(a, b, c)", "float[] y, float[] z"), {"y": [], "z": [0, 1]})


def test_a_prefix_that_is_also_an_input():
    check(model("i = Concat<axis=1>(a, b) y = Concat<axis=1>(a, b, i)"), {"i": [], "y": [2]})


def test_inputs_constants_and_views_are_copied():
    body = "t = Transpose<perm=[1,0,2,3]>(c) y = Concat<axis=1>(x, k, t, a)"
    check(model(body, k=(3, 2, 5, 7)), {"y": [0, 1, 2]})


def test_an_input_that_is_also_an_output():
    check(model("y = Concat<axis=1>(a, b)", "float[] y, float[] b"), {"y": []})


def test_nothing_to_place_is_declined():
    converted = checked(model("y = Concat<axis=1>(x, x)"))
    assert "input of the model" in decisions(converted, "concat-in-place", "declined")[0].reason


def test_a_disabled_producer_is_not_placed():
    check(model("y = Concat<axis=1>(a, b, c)"), {"y": [1]}, disable_fusing=["b"])


def test_memory_reuse_respects_the_alias():
    chain = " ".join(f"n{index + 1} = Conv(n{index}, wb)" for index in range(6))
    check(model(f"n0 = Neg(a) {chain} y = Concat<axis=1>(a, n6) z = Abs(y)", "float[] z"), {"y": []})


def test_the_batch_changes_within_a_session():
    source = model("i = Concat<axis=1>(a, b) y = Conv(i, w)", w=(2, 6, 1, 1))
    session = netconv.Session(convert(source))
    for batch in (1, 4, 2, 1):
        assert_agrees(session, source, random_feeds(source, seed=batch, N=batch))


def test_200_inputs():
    body = " ".join(f"p{index} = Add(x, k{index})" for index in range(200))
    body += f" y = Concat<axis=1>({', '.join(f'p{index}' for index in range(200))})"
    weights = {f"k{index}": np.full(2, index, np.float32) for index in range(200)}
    source = make_model("(float[N,2] x) => (float[] y)", body, **weights)
    checked(source)
    checked(source, passes=[])
