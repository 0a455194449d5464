"""The passes that join a convolution with another, a pool or a gate."""

import pytest

import netconv
from tests.support.graphs import (
    assert_agrees,
    checked,
    decisions,
    make_model,
    norm_weights,
    operators,
    random_feeds,
    scheduled,
)

DEPTHWISE = "d = Conv<group=16, pads=[1,1,1,1]>(x, depth, b)"
DENSE = "c = Conv<pads=[1,1,1,1]>(x, dense, b) r = Relu(c)"
POOL = "<kernel_shape=[2,2], strides=[2,2]{}>(r)"


def model(body, outputs="float[] y"):
    weights = {"depth": (16, 1, 3, 3), "point": (16, 16, 1, 1), "dense": (16, 16, 3, 3), "b": (16,)}
    return make_model(f"(float[N,16,9,7] x) => ({outputs})", body, **weights, **norm_weights(16))


def layers_of(source, **options):
    return scheduled(checked(source, tolerance=1e-4), random_feeds(source), **{"kernel_family": "cpu"} | options)


def test_a_separable_block_is_one_kernel():
    layers = layers_of(model(f"{DEPTHWISE} r = Relu(d) p = Conv(r, point, b) y = Add(p, p)"))
    assert layers["d"].kernel.startswith("conv_separable")
    assert [layers[name].work.status for name in "rpy"] == ["FUSED"] * 3


INVERTED = """t = Conv<pads=[1,1,1,1]>(x, dense) e = Conv(t, point, b) a = Relu(e)
    d = Conv<group=16, pads=[1,1,1,1]>(a, depth, b) r = Relu(d) p = Conv(r, point) y = Add(p, t)"""
GATED = """t = Conv<pads=[1,1,1,1]>(x, dense) s = GlobalAveragePool(t) g = Sigmoid(s)
    m = Mul(g, t) p = Conv(m, point, b) y = Add(p, t)"""


@pytest.mark.parametrize(
    ("converting", "kernels", "expected"),
    [
        ([], {"e": "conv_inverted"}, {"e": "conv_inverted"}),
        (["fuse-separable"], {}, {"e": "conv_expanded", "p": "conv_pointwise"}),
        (["fuse-expansion=d"], {}, {"e": "conv_pointwise", "d": "conv_separable"}),
        ([], {"d": "conv_separable"}, {"e": "conv_pointwise", "d": "conv_separable"}),
        ([], {"p": "conv_direct"}, {"e": "conv_expanded", "p": "conv_direct"}),
    ],
)
def test_an_inverted_residual_and_its_switches(converting, kernels, expected, tmp_path):
    source, feeds = model(INVERTED), random_feeds(model(INVERTED), N=2)
    netconv.save(checked(source, disable_pass=converting), tmp_path / "m.json")
    layers = scheduled(loaded := netconv.load(tmp_path / "m.json"), feeds, kernel_family="cpu", kernels=kernels)
    assert {name: layers[name].kernel.partition(":")[0] for name in "eadrpy" if layers[name].kernel} == expected
    assert_agrees(netconv.Session(loaded, kernel_family="cpu", kernels=kernels), source, feeds)


@pytest.mark.parametrize("body", [INVERTED, GATED], ids=["inverted", "gated"])
def test_a_chain_at_many_sizes(body):
    weights = {"depth": (16, 1, 3, 3), "point": (16, 16, 1, 1), "dense": (16, 16, 3, 3), "b": (16,)}
    source = make_model("(float[N,16,H,W] x) => (float[] y)", body, **weights)
    session = netconv.Session(checked(source), kernel_family="cpu")
    for batch, height, width in ((1, 40, 33), (1, 41, 19), (1, 17, 15), (3, 9, 64), (2, 1, 1), (1, 2, 90)):
        assert_agrees(session, source, random_feeds(source, N=batch, H=height, W=width))


def test_a_gate_runs_in_the_convolution_after_it():
    layers = layers_of(model(GATED), kernels={"m": "conv_gated"})
    assert [layers[name].work.status for name in "mpy"] == ["EXECUTED", "FUSED", "FUSED"]
    assert decisions(checked(model(GATED), disable_pass=["fuse-excitation=p"]), "fuse-excitation", "disabled")
    assert not decisions(checked(model("m = Mul(x, x) y = Conv(m, point)")), "fuse-excitation", "applied")


def test_the_depthwise_result_is_needed_again():
    converted = checked(model(f"{DEPTHWISE} p = Conv(d, point) y = Add(p, d)"))
    assert "also read by 'y'" in decisions(converted, "fuse-separable", "declined")[0].reason


@pytest.mark.parametrize(
    ("options", "reason"), [({"kernels": {"d": "conv_depthwise"}}, "--kernel"), ({"kernel_family": "gpu"}, "family")]
)
def test_a_group_that_is_split_says_why(options, reason):
    layers = layers_of(model(f"{DEPTHWISE} p = Conv(d, point) y = Relu(p)"), **options)
    assert [layers[name].work.status for name in "dpy"] == ["EXECUTED", "EXECUTED", "FUSED"]
    assert reason in layers["p"].reason


def test_merging_is_opt_in_and_sees_through_batch_norm():
    source = model(f"{DEPTHWISE} n = BatchNormalization(d, gamma, beta, mean, variance) y = Conv(n, point, b)")
    assert operators(checked(source)) == ["Conv+Conv"]
    assert checked(source, enable_pass=["merge-separable"]).folded == {"y": ["d", "n"]}


def test_nothing_merges_across_an_activation():
    assert not checked(model(f"{DEPTHWISE} r = Relu(d) y = Conv(r, point)"), enable_pass=["merge-separable"]).folded


@pytest.mark.parametrize("op", ["MaxPool", "AveragePool"])
def test_a_pool_runs_in_its_convolution_and_writes_in_place(op):
    layers = layers_of(model(f"{DENSE} p = {op}{POOL.format('')} t = Tanh(p) n = Neg(t) y = Concat<axis=1>(n, n)"))
    assert layers["c"].kernel.startswith("conv_winograd_pool")
    assert (layers["p"].work.status, len(layers["y"].launches)) == ("FUSED", 1)


def test_a_partial_last_window_splits_the_group():
    assert "whole 2x2 windows" in layers_of(model(f"{DENSE} y = MaxPool{POOL.format(', ceil_mode=1')}"))["y"].reason


def test_a_disabled_pool_runs_alone():
    source = model(f"{DENSE} y = MaxPool{POOL.format('')}")
    assert operators(checked(source, disable_pass=["fuse-pool=y"])) == ["Conv+Relu", "MaxPool"]


@pytest.mark.parametrize("padding", ["pads=[2,1,0,2]", pytest.param('auto_pad="SAME_UPPER"', marks=pytest.mark.slow)])
def test_one_inverted_residual_filters_lines_shorter_and_longer_than_its_tile(padding):
    body = f"e = Conv(x, wide) d = Conv<group=24, strides=[2,2], {padding}>(e, depth) y = Conv(d, narrow)"
    weights = {"wide": (24, 8, 1, 1), "depth": (24, 1, 3, 3), "narrow": (10, 24, 1, 1)}
    source = make_model("(float[1,8,H,W] x) => (float[] y)", body, **weights)
    session = netconv.Session(netconv.convert(source), kernel_family="cpu", kernels={"e": "conv_inverted"})
    for width in (19, 3, 12, 13, 14, 15, 30):
        assert_agrees(session, source, random_feeds(source, H=width + 2, W=width))


@pytest.mark.parametrize("width", ["W", 16])
def test_depthwise_windows_that_reach_further_than_any_padding_says(width):
    """A phase of a transposed convolution has only the output's width to tell how far it reads."""
    body = "y = ConvTranspose<group=3, strides=[1,2], pads=[0,0,0,1], output_padding=[0,1]>(x, w)"
    source = make_model(f"(float[1,3,2,{width}] x) => (float[] y)", body, w=(3, 1, 1, 7))
    session = netconv.Session(netconv.convert(source), kernel_family="cpu", kernels={"y": "conv_depthwise"})
    assert_agrees(session, source, random_feeds(source, W=16))
