"""Files that a release wrote open whole in every later one. Never regenerate those in version_*/."""

import json
from pathlib import Path

import numpy as np
import pytest

import netconv
from tests.support.graphs import assert_close

pytestmark = pytest.mark.parametrize("version", [1, 2, 3])


def test_it_gives_the_outputs_that_onnx_runtime_gave_for_its_source(version):
    released = Path(__file__).parent / f"version_{version}"
    outputs = netconv.Session(netconv.load(released / "model.json")).run(dict(np.load(released / "inputs.npz")))
    expected = np.load(released / "outputs.npz")
    assert list(outputs) == list(expected)
    for name in expected:
        assert_close(outputs[name], expected[name])


def test_nothing_in_it_is_lost(version, tmp_path):
    released = Path(__file__).parent / f"version_{version}"
    netconv.save(netconv.load(released / "model.json"), tmp_path / "model.json")
    old, new = (json.loads((folder / "model.json").read_text()) for folder in (released, tmp_path))
    assert new["version"] == old["version"] == version
    for key in ("inputs", "outputs", "layers", "constants", "decisions", "source_layers", "metadata", "domains"):
        assert new.get(key) == old.get(key)
    assert new["source"]["options"] == old["source"]["options"]
