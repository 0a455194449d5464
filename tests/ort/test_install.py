"""`install()`. It changes modules for good, so a fixture puts back all that it touches."""

import re
import sys
import types
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import netconv
import netconv.onnxruntime as ort
from netconv.onnxruntime import installing, providers
from netconv.onnxruntime.model import OpenModel
from netconv.runtime.execution.executor import Executor
from tests.support.graphs import make_model
from tests.support.ort_sessions import NETCONV, affine, assert_outputs, reference, rows

LIBRARY = """
import onnxruntime
from onnxruntime import InferenceSession, IOBinding, OrtValue
from onnxruntime import InferenceSession as Saved

class Named:
    pass

class Picklable(Named, onnxruntime.InferenceSession):
    def __init__(self, model):
        super().__init__(model, providers=["CPUExecutionProvider"])

    def run(self, names, feed):
        return super().run(names, feed)
"""


@pytest.fixture
def library(monkeypatch):
    """A library that was imported before `install()`. That sees only it, ONNX Runtime and netconv."""
    module = types.ModuleType("library")
    exec(LIBRARY, vars(module))
    modules = {name: each for name, each in sys.modules.items() if name.startswith(("netconv", "onnxruntime"))}
    for each in modules.values():
        for name in installing._REPLACEMENTS.keys() & vars(each).keys():
            monkeypatch.setattr(each, name, vars(each)[name])
    monkeypatch.setattr(installing, "sys", types.SimpleNamespace(modules=modules | {"library": module, "none": None}))
    monkeypatch.setattr(providers, "_defaults", providers._defaults)
    return module


def test_install_reaches_a_library_that_is_imported_already(library):
    source, expected = affine().SerializeToString(), reference(affine()).run(None, rows(2))
    earlier = [library.InferenceSession(source), library.Picklable(source)]
    for _ in range(2):
        ort.install(seed=3)
    assert onnxruntime.InferenceSession is ort.InferenceSession
    later = [library.InferenceSession(source), library.Picklable(source)]
    for session in (*earlier, *later, library.Saved(source)):
        assert (session.get_providers()[0] == NETCONV) == (session in later)
        assert isinstance(session, library.Saved)
        assert_outputs(session.run(None, rows(2)), expected)
        binding = library.IOBinding(session)
        binding.bind_ortvalue_input("x", library.OrtValue.ortvalue_from_numpy(rows(2)["x"]))
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        assert_outputs(binding.copy_outputs_to_cpu(), expected[:1])
    assert later[0].get_provider_options()[NETCONV]["seed"] == "3"


def test_the_manual_s_snippets(library, tmp_path, monkeypatch):
    """The one with RapidOCR is among the slow tests of libraries."""
    monkeypatch.chdir(tmp_path)
    onnx.save(make_model("(float[N, 4] data) => (y)", "y = Relu(data)"), "m.onnx")
    step = "present = Concat<axis = 0>(past, x) y = ReduceSum(present)"
    onnx.save(make_model("(float[1, 4] x, float[T, 4] past) => (y, present)", step), "decoder.onnx")
    x = rows(3)["x"]
    names = {"x": x, "first_past": x[:1], "tokens": [x[1:2], x[2:]]}
    page = (Path(__file__).parents[2] / "docs" / "onnxruntime.md").read_text()
    for snippet in re.findall(r"```python\n(.*?)```", page, re.DOTALL):
        if "RapidOCR" not in snippet:
            exec(snippet, names)
    assert_outputs([names["scores"], names["past"].numpy()], [np.maximum(x, 0), x])


def test_the_references_stay_onnx_runtimes(library, tmp_path, monkeypatch):
    """With every result of netconv's doubled, a reference that ran on netconv would agree."""
    onnx.save(affine(size=64), path := tmp_path / "m.onnx")
    ort.install()
    assert netconv.validate(path).passed
    attempt = Executor.attempt

    def doubling(*arguments):
        result = attempt(*arguments)
        return result._replace(outputs={name: 2 * array for name, array in result.outputs.items()})

    with monkeypatch.context() as patch:
        patch.setattr(Executor, "attempt", doubling)
        # validate's reference has a process of its own, which install() does not reach. This brings it here.
        patch.setattr("netconv.peers.onnx_runtime.in_child_process", lambda load: load())
        (doubled,) = onnxruntime.InferenceSession(path).run(["y"], rows(2, 64))
        assert_outputs(doubled / 2, library.Saved(path).run(["y"], rows(2, 64))[0])
        assert not netconv.validate(path).passed
    monkeypatch.setattr(OpenModel, "__init__", lambda *arguments: pytest.fail("a reference runs on netconv"))
    assert "onnxruntime" in str(netconv.bench(path, vs=["onnxruntime"], warmup=1, iters=1))
    model = netconv.convert(path, quantize="int8", calibration=[rows(8, 64, seed) for seed in range(4)])
    assert model.layers_rewritten_by("quantize")
