"""Detectors, voices and the like as they were exported, on photographs and sentences."""

import numpy as np
import pytest

import netconv
from netconv.analysis.binding import Binder
from tests.support.real_inputs import WHOLE_MODELS, real_inputs
from tests.support.shipped_models import shipped_path

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", [*WHOLE_MODELS, "mask_rcnn"])
def test_it_validates(name, tmp_path, cli):
    assert cli("convert", shipped_path(name), "-o", tmp_path / "m.json", "--json").json["unsupported"] == []
    for inputs in real_inputs(name)[: 2 if name == "kokoro" else 3]:
        np.savez(tmp_path / "x.npz", **inputs)
        result = cli("validate", tmp_path / "m.json", "--input", tmp_path / "x.npz", "--json").json
        # Kokoro takes the phase of sums that are rounding noise, so no two engines agree on its samples.
        assert (result["sensitivity"] is not None) == (name == "kokoro")


@pytest.mark.parametrize("name", ["faster_rcnn", "yolo11n", "piper"])
@pytest.mark.parametrize("options", [[], ["--kernel-family", "gpu"]], ids=["cpu", "gpu"])
def test_each_layer_agrees(name, options, tmp_path, cli):
    np.savez(tmp_path / "x.npz", **real_inputs(name)[2])
    result = cli("validate", shipped_path(name), "--input", tmp_path / "x.npz", "--per-layer", "--json", *options).json
    assert len(result["layers"]) > 100
    assert [layer["name"] for layer in result["layers"] if not layer["isolated"]["passed"]] == []


@pytest.mark.parametrize("name", ["ssdlite320", "piper"])
def test_other_inputs_need_no_new_plan(name, monkeypatch):
    session, (first, *others) = netconv.Session(netconv.convert(shipped_path(name))), real_inputs(name)
    session.run(first)
    monkeypatch.setattr(Binder, "bind_segment", lambda *_: pytest.fail("it planned again"))
    for inputs in others:
        assert all(np.isfinite(output).all() for output in session.run(inputs).values())
