"""fuse-separable, merge-separable and fuse-pool."""

import pytest

from tests.support.graphs import checked, decisions, make_model, norm_weights, operators, random_feeds, scheduled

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
