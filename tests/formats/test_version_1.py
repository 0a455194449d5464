"""Files that a release wrote open whole in every later one. Never regenerate those in version_1/."""

import json
from pathlib import Path

import numpy as np

import netconv
from tests.support.graphs import assert_close

FOLDER = Path(__file__).parent / "version_1"


def test_it_gives_the_outputs_that_onnx_runtime_gave_for_its_source():
    outputs = netconv.Session(netconv.load(FOLDER / "model.json")).run(dict(np.load(FOLDER / "inputs.npz")))
    expected = np.load(FOLDER / "outputs.npz")
    assert list(outputs) == list(expected)
    for name in expected:
        assert_close(outputs[name], expected[name])


def test_nothing_in_it_is_lost(tmp_path):
    netconv.save(netconv.load(FOLDER / "model.json"), tmp_path / "model.json")
    old, new = (json.loads((folder / "model.json").read_text()) for folder in (FOLDER, tmp_path))
    for key in ("inputs", "outputs", "layers", "constants", "decisions", "source_layers", "metadata"):
        assert new[key] == old[key]
    assert new["source"]["options"] == old["source"]["options"]
