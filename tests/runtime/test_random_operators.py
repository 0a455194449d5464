"""Draws are tested by their statistics, with bounds of about five standard errors."""

import numpy as np
import pytest
import torch

import netconv
from tests.support.graphs import convert, make_model

COUNT = 100_000
BOUND = 5 / COUNT**0.5


def session_of(body, outputs="y", **options):
    return netconv.Session(
        convert(make_model(f"(float[N,4] x) => ({outputs})", body, iterations=3, yes=True)), **options
    )


def run(session, x=0.0, rows=COUNT // 4):
    return list(session.run({"x": np.broadcast_to(np.float32(x), (rows, 4))}).values())


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize(
    ("layer", "distribution"),
    [
        ("RandomUniformLike<low=-1.0, high=3.0>(x)", torch.distributions.Uniform(-1, 3)),
        ("RandomNormalLike<mean=2.0, scale=0.5>(x)", torch.distributions.Normal(2, 0.5)),
        (f"RandomUniform<shape=[{COUNT}], high=2.0>()", torch.distributions.Uniform(0, 2)),
        (f"RandomNormal<shape=[{COUNT}], dtype=11>()", torch.distributions.Normal(0, 1)),
    ],
)
def test_distributions(layer, distribution, family):
    (y,) = run(session_of(f"y = {layer}", kernel_family=family))
    quantiles = distribution.cdf(torch.from_numpy(np.sort(y.ravel()))).numpy()
    assert np.abs(quantiles - np.linspace(0, 1, COUNT)).max() < BOUND / 2  # Kolmogorov and Smirnov's distance
    for gap in (1, 4, 16):
        assert abs(np.corrcoef(y.ravel()[gap:], y.ravel()[:-gap])[0, 1]) < BOUND


def test_bernoulli_and_multinomial():
    chances = np.array([0, 0.1, 0.9, 1])
    (ones,) = run(session_of("y = Bernoulli(x)"), chances)
    assert ones.mean(0)[[0, 3]].tolist() == [0, 1]
    assert np.abs(ones.mean(0) - chances).max() < BOUND
    (classes,) = run(session_of("y = Multinomial<sample_size=4>(x)"), [900, -np.inf, 900 + np.log(3), 900])
    shares = np.bincount(classes.ravel()) / COUNT
    assert shares[1] == 0
    assert np.abs(shares - [0.2, 0, 0.6, 0.2]).max() < BOUND / 2


def test_layers_runs_trans_and_seeds_draw_apart_and_repeat():
    body = """a = RandomNormalLike(x)  b = RandomNormalLike(x)
        c = Loop(iterations, yes) <body = g (int64 i, bool go) => (bool on, float[?,4] r) {
            on = Identity(go)  r = RandomNormalLike(x) }>"""
    session = session_of(body, "a, b, c", seed=7)
    first, second, other = run(session), run(session), run(session_of(body, "a, b, c", seed=8))
    draws = np.concatenate([y.reshape(-1, COUNT) for y in (*first, *second, *other)])
    assert np.abs(np.corrcoef(draws) - np.eye(len(draws))).max() < BOUND
    session.reset()
    for again in (run(session), run(session_of(body, "a, b, c", seed=7))):
        assert all(map(np.array_equal, again, first))
