"""Divergences and paired drops, against their definitions and against simulated samples."""

import math

import numpy as np
import pytest

from netconv.data.accuracy import Drop, divergences, log_probabilities


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(-1, keepdims=True)


def hits(worse, better, items):
    return Drop.of(np.repeat([1, -1, 0], [worse, better, items - worse - better]))


def test_logits_and_probabilities_give_the_same_divergences():
    first, second = np.random.default_rng(0).normal(size=(2, 3, 4, 7))
    p, q = softmax(first), softmax(second)
    expected = (p * np.log(p / q)).sum(-1)
    np.testing.assert_allclose(divergences(first + 1000, second - 1000), expected, rtol=1e-9)
    np.testing.assert_allclose(divergences(p, q), expected, rtol=1e-9)
    np.testing.assert_allclose(divergences(p, q * 0.9), expected, rtol=1e-9)


def test_a_single_column_scores_the_second_of_two_classes():
    logits = np.array([[-2.0], [0.5]])
    p = 1 / (1 + np.exp(-logits))
    for scores in (logits, p):
        np.testing.assert_allclose(np.exp(log_probabilities(scores)), np.hstack([1 - p, p]))
    np.testing.assert_allclose(np.exp(log_probabilities(logits[1:], from_probabilities=False))[0, 1], p[1, 0])


def test_masks_and_zeros_keep_a_divergence_finite_and_nan_does_not():
    masked = np.array([[1, -np.inf, 2]])
    assert divergences(masked, masked) == [0]
    assert 0 < divergences(np.array([[0.9, 0.1]]), np.array([[1.0, 0]]))[0] < 3
    assert divergences(masked, np.array([[1, np.nan, 2]])) == [np.inf]


def test_noise_is_decided_by_the_exact_test():
    for worse in range(25):
        for better in range(25):
            tail = sum(math.comb(worse + better, k) for k in range(min(worse, better) + 1)) / 2 ** (worse + better)
            assert hits(worse, better, 100).is_noise == (2 * tail >= 0.05)
    assert hits(20_100, 20_000, 50_000).is_noise


@pytest.mark.parametrize(
    ("items", "worse", "better"), [(20, 0.05, 0), (200, 0.01, 0), (1000, 0.002, 0.001), (1000, 0.03, 0.02)]
)
def test_the_interval_covers_the_true_drop(items, worse, better):
    samples = np.random.default_rng(0).multinomial(items, [worse, better, 1 - worse - better], 1000)
    intervals = np.array([hits(b, c, items).interval for b, c, _ in samples])
    assert np.mean((intervals[:, 0] <= worse - better) & (worse - better <= intervals[:, 1])) >= 0.93


def test_other_scores_get_the_usual_interval_from_sums_of_batches():
    values = np.random.default_rng(0).normal(2e-4, 1e-3, 3000)
    drop = sum(map(Drop.of, np.split(values, 30)), Drop())
    margin = 1.96 * values.std() / math.sqrt(len(values))
    assert drop.mean == pytest.approx(values.mean())
    assert drop.interval == pytest.approx((values.mean() - margin, values.mean() + margin), rel=0.01)
    assert not drop.is_noise
    assert Drop.of(values - values.mean()).is_noise
