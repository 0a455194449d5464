"""Runs of Reshapes and Transposes, and channel shuffles."""

import itertools
import math
import random

import numpy as np
import pytest

import netconv
from tests.support.graphs import assert_agrees, convert, make_model, random_feeds, scheduled
from tests.support.seeds import seeds


def launches(converted, feeds, **options):
    """The names of the kernels that each layer launches, if it launches any."""
    layers = scheduled(converted, feeds, **options)
    return {name: [launch.name for launch in layer.launches] for name, layer in layers.items() if layer.launches}


def shuffle(count, width, first="k", outputs="float[] y"):
    """A ShuffleNet block. Its first part `k` is passed through, and `f` is a computed one."""
    others = [f"p{number}" for number in range(1, count)]
    body = f"""
        e = Conv(x, expand) k = Slice(e, zero, width, one) f = Conv(e, w)
        {" ".join(f"{name} = Conv(e, w{name})" for name in others)}
        c = Concat<axis=1>({first}, {", ".join(others)})
        r = Reshape(c, split) t = Transpose<perm=[0,2,1,3,4]>(r) s = Reshape(t, joined) y = Conv(s, last)
    """
    weights = {f"w{name}": (width, 2 * width, 1, 1) for name in ("", *others)}
    weights |= {"expand": (2 * width, 4, 1, 1), "last": (8, count * width, 1, 1)}
    sizes = {"zero": [0], "one": [1], "width": [width], "split": [0, count, width, 5, 3], "joined": [0, -1, 5, 3]}
    return make_model(f"(float[N,4,5,3] x) => ({outputs})", body, **weights, **sizes)


@pytest.mark.parametrize(("count", "width", "first"), [(2, 37, "k"), (2, 37, "f"), (3, 6, "k")])
def test_a_channel_shuffle_is_one_interleaving_copy(count, width, first):
    source = shuffle(count, width, first)
    converted, feeds = convert(source), random_feeds(source)
    found = launches(converted, feeds, kernel_family="cpu")
    assert found["s"] == ["interleave"]
    assert found.keys().isdisjoint("kcrt")
    assert "transpose" not in found["y"]
    assert_agrees(netconv.Session(converted, kernel_family="cpu"), source, feeds)


@pytest.mark.parametrize(("options", "tolerance"), [({"kernel_family": "gpu"}, 1e-5), ({"precision": "fp16"}, 5e-3)])
def test_a_channel_shuffle_in_other_kernels_and_types(options, tolerance):
    source = shuffle(2, 37)
    assert_agrees(netconv.Session(convert(source), **options), source, random_feeds(source), tolerance)


@pytest.mark.parametrize("read", ["c", "r", "t"])
def test_a_value_inside_a_shuffle_can_be_read(read):
    source = shuffle(2, 37, outputs=f"float[] y, float[] {read}")
    assert_agrees(netconv.Session(convert(source)), source, random_feeds(source))


def test_a_concat_that_is_not_in_place_does_its_own_copying():
    source = shuffle(2, 37)
    assert "c" in launches(convert(source, disable_pass=["concat-in-place"]), random_feeds(source))


def test_patches_are_unfolded_in_one_copy_at_any_size():
    body = """
        c = Conv(x, w) size = Shape<start=3>(c) half = Div(size, two) target = Concat<axis=0>(rest, two, half, two)
        r = Reshape(c, target) t = Transpose<perm=[0,2,1,3]>(r) p = Reshape(t, patches)
        u = Transpose<perm=[0,3,2,1]>(p) y = Reshape(u, rows)
    """
    sizes = {"two": [2], "rest": [-1], "patches": [2, 20, -1, 4], "rows": [8, -1, 20]}
    source = make_model("(float[2,4,H,W] x) => (float[] y)", body, w=(20, 4, 1, 1), **sizes)
    converted = convert(source)
    session = netconv.Session(converted)
    for height, width in ((4, 4), (6, 10), (2, 8), (8, 2), (12, 6)):
        assert_agrees(session, source, random_feeds(source, H=height, W=width))
    assert launches(converted, random_feeds(source, H=6, W=10)).keys() == {"c", "y"}


@pytest.mark.parametrize("seed", seeds(8, 300))
def test_random_runs_move_each_element_to_its_place(seed):
    pick = random.Random(seed)
    factors = pick.choices([1, 2, 2, 3, 4, 5, 17], k=5)

    def some_shape():
        """Mostly one whose axes are made of the same factors, in the same order."""
        if pick.random() < 0.3:
            pick.shuffle(factors)
        cuts = sorted(pick.choices(range(len(factors) + 1), k=3))
        return [math.prod(factors[start:end]) for start, end in itertools.pairwise([0, *cuts, len(factors)])]

    shape, targets, lines = some_shape(), {}, ["v0 = Identity(x)"]
    for number in range(3):
        targets[f"shape{number}"] = some_shape()
        lines.append(f"t{number} = Transpose<perm={pick.sample(range(4), 4)}>(v{number})")
        lines.append(f"v{number + 1} = Reshape(t{number}, shape{number})")
    lines.append(pick.choice(["y = MaxPool<kernel_shape=[1,1]>(v3)", "y = Identity(v3)"]))
    source = make_model(f"(float{shape} x) => (float[] y)", " ".join(lines), **targets)
    x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
    assert_agrees(netconv.Session(convert(source, passes=[])), source, {"x": x}, 0)


def test_quantized_values_are_interleaved_as_they_are_stored():
    body = """
        q = QuantizeLinear(x, scale, zero) n = Neg(x) b = QuantizeLinear(n, scale, zero) a = Identity(q)
        c = Concat<axis=2>(a, b) r = Reshape(c, split) t = Transpose<perm=[0,1,3,2]>(r) s = Reshape(t, joined)
        d = DequantizeLinear(s, scale, zero) w = DequantizeLinear(weights, scale, zero) y = MatMul(d, w)
    """
    weights = np.random.default_rng(0).integers(-100, 100, (40, 16), np.int8)
    constants = {"scale": 0.0625, "zero": np.zeros((), np.int8), "split": [0, 0, 2, 20], "joined": [0, 0, 40]}
    source = make_model("(float[N,5,20] x) => (float[] y)", body, weights=weights, **constants)
    converted, feeds = convert(source, disable_pass=["simplify"]), random_feeds(source)
    found = launches(converted, feeds, kernel_family="cpu")
    assert (found["s"], "c" in found) == (["interleave"], False)
    assert_agrees(netconv.Session(converted, kernel_family="cpu"), source, feeds)
