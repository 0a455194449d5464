"""ONNX's node cases at their own tolerances: as they are, and with their inputs turned into weights."""

from pathlib import Path

import onnx
import pytest
import torch

from tests.support import conformance

REFUSED = set(Path(__file__).with_name("refused_cases.txt").read_text().split())
LISTED_FOR = "1.24.0"  # another release of onnx has other cases
WRONG_EXPECTATIONS = {"test_dft_inverse", "test_dft_inverse_opset19"}


def outcomes(names, change=lambda case: case):
    return {name: conformance.outcome(change(conformance.cases()[name])) for name in names}


def having(results, outcome):
    return {name for name, result in results.items() if result == outcome}


def test_only_the_listed_cases_fail_and_the_manual_says_so():
    results = outcomes(conformance.cases())
    assert having(results, "misses") <= WRONG_EXPECTATIONS
    assert len(having(results, "passes")) >= 1120
    if onnx.__version__ == LISTED_FOR:
        assert having(results, "refused") == REFUSED
        assert conformance.PAGE.read_text().endswith(conformance.table(results)), "run `make operators`"


def test_constant_inputs_give_what_the_kernels_do():
    # With a constant switch, a Dropout in training mode is converted for inference.
    results = outcomes(
        [name for name in conformance.cases() if "training_dropout" not in name], conformance.with_inputs_as_weights
    )
    assert having(results, "misses") <= WRONG_EXPECTATIONS
    assert len(having(results, "passes")) >= 1200
    if onnx.__version__ == LISTED_FOR:
        assert having(results, "refused") <= REFUSED


@pytest.mark.parametrize("name", sorted(WRONG_EXPECTATIONS))
def test_the_exact_result_fails_the_cases_that_are_excused(name):
    case = conformance.cases()[name]
    (x, *_), (expected,) = ([conformance.as_array(value) for value in side] for side in case.data_sets[0])
    exact = torch.view_as_real(torch.fft.ifft(torch.view_as_complex(torch.tensor(x).double()), dim=1)).float().numpy()
    assert abs(exact - expected).max() < 1e-5
    assert not conformance.is_right(case, exact, expected)
