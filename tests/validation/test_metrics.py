import numpy as np
import pytest

from netconv.workflows.validation.evidence import weakness_of
from netconv.workflows.validation.metrics import compare

RANDOM = np.random.default_rng(0)


def passes(ours, reference, tolerance=1e-3):
    return compare("y", np.asarray(ours), np.asarray(reference), tolerance).passed


def test_the_figures():
    result = compare("y", np.array([[1.0, 4], [3, 2]]), np.array([[1.0, 4], [2, 3]]), 1e-3)
    assert (result.max_error, result.mean_error, result.top1_agreement) == (0.25, 0.125, 0.5)
    assert result.cosine == pytest.approx(29 / 30)


@pytest.mark.parametrize(
    ("ours", "reference", "expected"),
    [
        ([0.0, 0.0], [3e-9, -1e-9], False),
        ([3.0001e-9], [3e-9], True),
        ([0.0], [0.0], True),
        ([1e-30], [0.0], False),
        ([np.nan, 1], [np.nan, 1], True),
        ([np.nan, 1], [1.0, 1], False),
        ([1.0, 1], [np.nan, 1], False),
        ([np.inf, 1], [-np.inf, 1], False),
        ([np.inf, 2], [np.inf, 1], False),
        ([2**60 + 1], [2**60], False),
        ([True, False], [True, True], False),
        ([[1.0]], [1.0], False),
        ([], [], True),
    ],
)
def test_edge_cases(ours, reference, expected):
    assert passes(ours, reference) == expected


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 84, 300), 1), ((1, 300, 85), 2), ((50, 6), 1), ((1, 6), 1), ((5,), 0)]
)
def test_wrong_scores_beside_right_boxes(shape, axis):
    reference = RANDOM.uniform(0.2, 1, shape)
    np.moveaxis(reference, axis, 0)[:4] *= 640
    ours = reference.copy()
    np.moveaxis(ours, axis, 0)[4:] += 0.05
    assert not passes(ours, reference)
    assert passes(reference * (1 + 1e-5), reference)


@pytest.mark.parametrize("batch", [1, 3, 16])
def test_logits_that_are_small_by_chance_are_not_held_to_their_own_scale(batch):
    for _ in range(50):
        reference = RANDOM.standard_normal((batch, 1000))
        assert passes(reference + RANDOM.uniform(-2e-5, 2e-5, reference.shape), reference, 1e-4)


def test_weak_evidence():
    assert "barely depends" in weakness_of(np.array([1.0, 2]), np.array([1.0, 2]))
    assert "saturated" in weakness_of(np.array([3e-5, 0]), np.array([0, 1e-5]))
    assert weakness_of(np.array([0.2, 0.8]), np.array([0.7, 0.3])) is None
