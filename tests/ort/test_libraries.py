"""Libraries run unchanged after `install()`, and give what they give on ONNX Runtime."""

import numpy as np
import pytest

from tests.support.libraries import LIBRARIES, result_of


def assert_same(answers, expected):
    for answer, reference in zip(answers, expected, strict=True):
        for part, wanted in zip(answer, reference, strict=True):
            if isinstance(wanted, np.ndarray):
                assert part.shape == wanted.shape
                assert np.linalg.norm(part - wanted) <= 1e-3 * np.linalg.norm(wanted) > 0
            else:
                assert wanted
                assert part == wanted


@pytest.mark.slow
@pytest.mark.parametrize("program", LIBRARIES)
def test_a_library_gives_its_own_results(program, tmp_path):
    expected = result_of(program, "onnxruntime", "all", tmp_path)
    assert "NetconvExecutionProvider" not in expected["providers"]
    for _ in ("first process", "second process"):
        found = result_of(program, "netconv", "all", tmp_path)
        assert found["providers"] == {"NetconvExecutionProvider"}
        assert_same(found["answers"], expected["answers"])
        assert_same(found["in_threads"], expected["answers"])
    assert not found["has_compiled"]
