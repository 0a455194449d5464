import re
import unittest
import warnings

import numpy as np
import onnx.backend.test
import pytest

import netconv
from netconv.runtime.device.devices import find_device
from tests.support.graphs import make_model


@pytest.fixture
def where():
    """ONNX's name for the default device."""
    return "CPU" if find_device().kind == "cpu" else "CUDA"


def test_onnx_s_own_runner_drives_it(where):
    with warnings.catch_warnings(action="ignore"):
        cases = onnx.backend.test.BackendTest(netconv.backend).test_cases["OnnxBackendNodeModelTest"]
    wanted = re.compile(f"test_(relu|clip|top_k|if|sequence_insert_at_back|identity_opt)_{where.lower()}")
    result = unittest.TestSuite(map(cases, filter(wanted.fullmatch, dir(cases)))).run(unittest.TestResult())
    assert (result.testsRun, result.errors, result.failures) == (6, [], [])
    assert result.skipped == []


def test_one_node_and_one_model(where):
    x = np.float32([[1, -2], [3, 4]])
    assert (
        netconv.backend.run_node(onnx.helper.make_node("Add", ["a", "a"], ["y"]), [x, x], where).y.tolist()
        == (2 * x).tolist()
    )
    model = make_model("(float[2,2] x) => (float[2,2] y, float[2,2] z)", "y = Neg(x) z = Abs(x)")
    for inputs in (x, [x], {"x": x}):
        outputs = netconv.backend.run_model(model, inputs, where)
        assert (outputs[0].tolist(), outputs["z"].tolist()) == ((-x).tolist(), abs(x).tolist())
    assert netconv.backend.is_compatible(model, where)
    strings = make_model("(string[2] x) => (string[2] y)", "y = StringConcat(x, x)", 20)
    assert not netconv.backend.is_compatible(strings, where)
    assert not netconv.backend.supports_device("TPU")
    with pytest.raises(netconv.NetconvError, match="takes 1 inputs"):
        netconv.backend.prepare(model, where).run([x, x])
