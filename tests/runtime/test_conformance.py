"""ONNX's node cases at their own tolerances: as they are, and with their inputs turned into weights."""

import copy
from collections import defaultdict
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch

import netconv
from tests.support import conformance
from tests.support.graphs import assert_close, convert

REFUSED = set(Path(__file__).with_name("refused_cases.txt").read_text().split())
LISTED_FOR = "1.24.0"  # another release of onnx has other cases
WRONG_EXPECTATIONS = {"test_dft_inverse", "test_dft_inverse_opset19"}
EXCUSED = WRONG_EXPECTATIONS | {"test_bernoulli_seed"}  # it expects NumPy's own draws


def outcomes(names, change=lambda case: case):
    return {name: conformance.outcome(change(conformance.cases()[name])) for name in names}


def having(results, outcome):
    return {name for name, result in results.items() if result == outcome}


def test_a_tenth_of_each_operator_s_cases_pass_unless_they_are_listed():
    by_operator = defaultdict(list)
    for name, case in sorted(conformance.cases().items()):
        by_operator[case.model.graph.node[0].op_type].append(name)
    results = outcomes(name for names in by_operator.values() for name in names[::10])
    assert having(results, "misses") <= EXCUSED
    assert len(having(results, "passes")) >= 200
    if onnx.__version__ == LISTED_FOR:
        assert having(results, "refused") == REFUSED & results.keys()


@pytest.mark.slow
def test_only_the_listed_cases_fail_and_the_manual_says_so():
    results = outcomes(conformance.cases())
    assert having(results, "misses") <= EXCUSED
    assert len(having(results, "passes")) >= 1200
    if onnx.__version__ == LISTED_FOR:
        assert having(results, "refused") == REFUSED
        assert conformance.PAGE.read_text().count(conformance.table(results)), "run `make operators`"


@pytest.mark.slow
def test_of_every_case_without_strings_onnx_runtime_passes_next_to_none_that_is_missed():
    results = conformance.wider_outcomes()
    missed = {name for name, (ours, theirs) in results.items() if ours == "misses" and theirs == "passes"}
    # It computes a chain of float16 layers in float32, without the roundings between them.
    assert all(name.count("_expanded") and ("float16" in name or "fp16" in name) for name in missed)
    if onnx.__version__ == LISTED_FOR:
        assert sum(ours == "passes" for ours, _ in results.values()) >= 1950


@pytest.mark.slow
def test_constant_inputs_give_what_the_kernels_do():
    # With a constant switch, a Dropout in training mode is converted for inference.
    results = outcomes(
        [name for name in conformance.cases() if "training_dropout" not in name], conformance.with_inputs_as_weights
    )
    assert having(results, "misses") <= EXCUSED
    assert len(having(results, "passes")) >= 1200
    if onnx.__version__ == LISTED_FOR:
        assert having(results, "refused") <= REFUSED


def with_dynamic_inputs(case):
    model = copy.deepcopy(case.model)
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
        dim.dim_param = f"size{dim.dim_value}"
    return convert(model)


def attempt(session, feeds):
    try:
        return session.run(feeds)
    except netconv.NetconvError:
        return None


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(conformance.cases().keys() - REFUSED - EXCUSED))
def test_a_plan_for_dynamic_sizes_passes_and_serves_no_size_wrongly(name, monkeypatch):
    """At other sizes, it must give what a plan that was made for them gives, or refuse as that one does."""
    monkeypatch.setattr("netconv.runtime.compiler.input_sizes.MOST_FIXED_BATCHES", 0)
    case = conformance.cases()[name]
    model, (inputs, expected) = with_dynamic_inputs(case), case.data_sets[0]
    feeds = {info.name: conformance.as_array(x) for info, x in zip(case.model.graph.input, inputs, strict=True)}
    session = netconv.Session(model)
    for actual, wanted in zip(session.run(feeds).values(), expected, strict=True):
        assert conformance.is_right(case, actual, conformance.as_array(wanted))
    extents = {extent for x in feeds.values() for extent in x.shape if extent > 1}
    changes = [{old: new} for old in extents for new in (old - 1, 2 * old + 1)] + [{old: 2 * old for old in extents}]
    for change in changes:
        resized = {
            key: np.resize(x, [change.get(n, n) for n in x.shape]) if x.dtype.kind == "f" or x.ndim > 1 else x
            for key, x in feeds.items()
        }
        reused, fresh = attempt(session, resized), attempt(netconv.Session(model), resized)
        assert (reused is None) == (fresh is None), change
        for output in fresh or ():
            assert_close(reused[output], fresh[output], 2e-3 if fresh[output].dtype == np.float16 else 1e-5)


@pytest.mark.parametrize("name", sorted(WRONG_EXPECTATIONS))
def test_the_exact_result_fails_the_cases_that_are_excused(name):
    case = conformance.cases()[name]
    (x, *_), (expected,) = ([conformance.as_array(value) for value in side] for side in case.data_sets[0])
    exact = torch.view_as_real(torch.fft.ifft(torch.view_as_complex(torch.tensor(x).double()), dim=1)).float().numpy()
    assert abs(exact - expected).max() < 1e-5
    assert not conformance.is_right(case, exact, expected)
