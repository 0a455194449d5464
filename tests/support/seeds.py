"""Divides the seeds of a randomized test between the quick tests and the slow ones."""

import pytest


def seeds(quick, count):
    """Returns `count` seeds as parameters, of which all but the first `quick` are slow."""
    return [pytest.param(seed, marks=pytest.mark.slow if seed >= quick else ()) for seed in range(count)]
