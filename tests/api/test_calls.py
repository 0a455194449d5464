"""The calls that people try first, and their misuse."""

import copy
import dataclasses
import gc
import inspect
import json
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import netconv
from netconv.base.calls import checked_call
from netconv.runtime.options import RuntimeOptions
from tests.support.graphs import assert_close, make_model, run_onnxruntime
from tests.support.small_decoder import small_decoder
from tests.support.torch_models import export

SOURCE = make_model("(float[N,4] x) => (float[N,6] y)", '["<b>"] a = MatMul(x, w) y = Relu(a)', w=(4, 6))
X = np.random.default_rng(0).standard_normal((3, 4), np.float32)


def test_a_model_in_any_form_runs_inputs_in_any_form(tmp_path):
    onnx.save(SOURCE, tmp_path / "m.onnx")
    before = SOURCE.SerializeToString()
    netconv.save(netconv.convert(SOURCE), tmp_path / "m.json")
    expected = run_onnxruntime(SOURCE, {"x": X})["y"]
    for model in (SOURCE, netconv.convert(SOURCE), tmp_path / "m.onnx", str(tmp_path / "m.json")):
        session = netconv.Session(model)
        for inputs in (X, (X,), {"x": X}, torch.tensor(X, requires_grad=True), {"x": torch.tensor(X.T.copy()).T}):
            assert_close(session.run(inputs)["y"], expected)
    assert SOURCE.SerializeToString() == before
    assert "source" not in json.loads((tmp_path / "m.json").read_text())


def test_the_file_behind_a_proto_goes_with_its_model():
    path = (model := netconv.convert(SOURCE)).source.path
    assert netconv.validate(model, per_layer=True)
    del model
    gc.collect()
    assert not path.exists()


def test_a_session_lists_its_inputs_and_outputs():
    (x,), (y,) = (session := netconv.Session(SOURCE)).inputs, session.outputs
    assert [(port.name, port.dtype, port.shape) for port in (x, y)] == [
        ("x", "float32", ("N", 4)),
        ("y", "float32", ("N", 6)),
    ]
    decoder = netconv.Session(small_decoder(), state="auto")
    assert (len(decoder.inputs), [port.name for port in decoder.outputs]) == (4, ["logits"])


def test_results_have_the_commands_fields_and_tables(tmp_path, cli):
    onnx.save(SOURCE, path := tmp_path / "m.onnx")
    validation = netconv.validate(path, batch=3, per_layer=True)
    assert (
        json.loads(json.dumps(validation.as_json()))
        == cli("validate", path, "--batch", 3, "--per-layer", "--json").json
    )
    assert f"{validation}\n" == cli("validate", path, "--batch", 3, "--per-layer").out
    timing = netconv.bench(path, batch=8, iters=2, per_layer=True)
    printed = cli("bench", path, "--batch", 8, "--iters", 2, "--per-layer", "--json").json
    assert all(hasattr(timing, key) for key in printed)
    assert printed.keys() == timing.as_json().keys()
    assert (timing.batch, timing.layers[0].name, timing.median_ms > 0) == (8, "<b>", True)
    for result in (validation, timing):
        assert "<table>" in result._repr_html_()
        assert "&lt;b&gt;" in result._repr_html_()
        assert "<b>" not in result._repr_html_()


def test_a_series_has_typed_fields_too():
    sweep = netconv.bench(SOURCE, sweep="N=1:5", iters=2)
    decoding = netconv.bench(small_decoder(), decode=2, warmup=0, input_shape={"length": 2})
    assert (sweep.sweep.most, decoding.as_arrays.same_tokens) == (5, True)
    assert all(hasattr(result, key) for result in (sweep, decoding) for key in result.as_json())


def test_numpy_numbers_sets_and_single_names_serve_as_arguments():
    model = netconv.convert(SOURCE, input_shape={"x": np.array([3, 4])}, outputs="y", disable_pass={"fold-bn"})
    assert netconv.Session(model, precision="fp16", keep_fp32="y").inputs[0].shape == (3, 4)
    assert netconv.validate(SOURCE, batch=np.int64(2), tolerance=np.float32(1e-3), per_layer=np.True_)


def test_a_checked_function_gets_the_callers_own_objects_and_keeps_its_own_errors():
    @checked_call()
    def first(arrays: Mapping[str, Any], sizes: Sequence[int]):
        return arrays, sizes, len(arrays["x"])

    arrays, sizes = {"x": X}, [np.int64(1)]
    given_arrays, given_sizes, _ = first(arrays, sizes)
    assert given_arrays is arrays
    assert given_sizes is sizes
    with pytest.raises(TypeError, match="has no len"):
        first({"x": 1}, sizes)


@pytest.mark.parametrize("function", [netconv.Session, netconv.validate, netconv.bench])
def test_each_runtime_option_is_a_keyword(function):
    assert {field.name for field in dataclasses.fields(RuntimeOptions)} <= inspect.signature(function).parameters.keys()


def test_commands_and_functions_build_the_same_request(monkeypatch, cli):
    requests = []

    def refuse(_, request):
        requests.append(dataclasses.replace(request, runtime=dataclasses.replace(request.runtime, progress=iter)))
        raise netconv.NetconvError

    monkeypatch.setattr("netconv.api.validating.run_validation", refuse)
    monkeypatch.setattr("netconv.api.benching.run_benchmark", refuse)
    flags = "--device cpu --kernel-family gpu --kernel a=b --local-size a=8,1 --precision fp16 --keep-fp32 a "
    flags += "--state auto --no-tuning --input a.png --batch 2 --resize 8 --crop 4,4 --mean 0.5 --train --lr 0.1"
    keywords = {"device": "cpu", "kernel_family": "gpu", "kernels": {"a": "b"}, "local_sizes": {"a": [8, 1]}}
    keywords |= {"precision": "fp16", "keep_fp32": "a", "state": "auto", "use_tuning": False, "inputs": "a.png"}
    keywords |= {"batch": 2, "resize": 8, "crop": (4, 4), "mean": 0.5, "train": True, "lr": 0.1}
    flags += " --no-kernel-check --no-merge-launches"
    keywords["check_kernels"] = keywords["merge_launches"] = False
    for name in ("validate", "bench"):
        for given_flags, given_keywords in ((flags, keywords), ("", {})):
            cli(name, "m.onnx", *given_flags.split(), status=2)
            with pytest.raises(netconv.NetconvError):
                getattr(netconv, name)("m.onnx", **given_keywords)
            assert requests.pop() == requests.pop()


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.BatchNorm1d(5), nn.Dropout())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls.add_(0 if torch.onnx.is_in_onnx_export() else 1)
        return self.layers(x)


def test_a_live_module_stays_as_it_was(tmp_path):
    path = export((module := Counting()).eval(), torch.tensor(X), tmp_path / "m.onnx")
    module.train().layers[2].eval()
    modes, state = [part.training for part in module.modules()], copy.deepcopy(module.state_dict())
    assert netconv.validate(path, torch=module, inputs={"x": X}).passed
    assert netconv.bench(path, vs="torch", torch=module, iters=1).peers[0].engine == "torch"
    assert [part.training for part in module.modules()] == modes
    assert all(torch.equal(tensor, state[name]) for name, tensor in module.state_dict().items())
    assert not netconv.validate(path, torch=Counting(), inputs=X)


def test_a_script_needs_no_main_guard_for_peers(tmp_path):
    onnx.save(SOURCE, tmp_path / "m.onnx")
    (script := tmp_path / "script.py").write_text(
        "import netconv\nprint(netconv.bench('m.onnx', vs='onnxruntime', iters=1).peers[0].engine)"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True) == "onnxruntime\n"


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda: netconv.convert(5), "source must be text or a path or a ModelProto"),
        (lambda: netconv.convert(nn.ReLU()), "exported first"),
        (lambda: netconv.convert(onnx.ModelProto()), "^The ModelProto"),
        (lambda: netconv.convert(SOURCE, disable_fusion=["a"]), "Did you mean 'disable_fusing'"),
        (lambda: netconv.convert(), "missing"),
        (lambda: netconv.load(None), "path must be"),
        (lambda: netconv.save("m.json", netconv.convert(SOURCE)), "model must be a netconv.Model"),
        (lambda: netconv.Session(None), "model must be"),
        (lambda: netconv.Session(Path("absent.onnx")), "absent.onnx"),
        (lambda: netconv.Session(SOURCE, "cpu"), "too many positional"),
        (lambda: netconv.Session(SOURCE, kernels=["y"]), "kernels must be a dict"),
        (lambda: netconv.Session(SOURCE, local_sizes={"y": 4}), "local_sizes holds 4 where it must hold a list"),
        (lambda: netconv.Session(SOURCE, seed="1"), "^Session: seed must be a whole number, and not '1'.$"),
        (lambda: netconv.Session(SOURCE, progress=True), "progress must be a function"),
        (lambda: netconv.convert(SOURCE, batch="8"), "batch must be a whole number"),
        (lambda: netconv.convert(SOURCE, batch=True), "batch must be a whole number"),
        (lambda: netconv.convert(SOURCE, relu6_to_relu="no"), "relu6_to_relu must be True or False"),
        (lambda: netconv.convert(SOURCE, input_shape={"x": (1, 4.0)}), "input_shape holds .* whole number"),
        (lambda: netconv.Session(SOURCE).run(), "missing"),
        (lambda: netconv.Session(SOURCE).run(None, {"x": X}), "It takes inputs"),
        (lambda: netconv.Session(SOURCE).run(None), "no array.*expects 'x' float32"),
        (lambda: netconv.Session(SOURCE).run("x.npy"), "no array"),
        (lambda: netconv.Session(SOURCE).run([[1.0], [1.0, 2.0]]), "makes no array"),
        (lambda: netconv.Session(SOURCE).run({0: X}), "no input 0"),
        (lambda: netconv.Session(SOURCE).run(torch.tensor(X).double()), "float64"),
        (lambda: netconv.Session(small_decoder()).run(X), "dict of arrays by name"),
        (lambda: netconv.Trainer(SOURCE).step(X), "missing"),
        (lambda: netconv.validate(SOURCE, input=X), "Did you mean 'inputs'"),
        (lambda: netconv.validate(SOURCE, inputs=[]), "inputs is empty"),
        (lambda: netconv.Session(SOURCE).run(torch.empty(3, 4, device="meta")), "cannot become an array"),
        (lambda: netconv.Session(SOURCE).run((X, X)), "dict of arrays by name"),
        (lambda: netconv.validate(SOURCE, torch=len), "torch.nn.Module"),
        (lambda: netconv.validate(SOURCE, tolerance="tight"), "tolerance must be a number"),
        (lambda: netconv.validate(SOURCE, batch=0), "batch"),
        (lambda: netconv.validate(SOURCE, lr=0.1), "goes with --train"),
        (lambda: netconv.validate(SOURCE, mean="red"), "--mean takes numbers"),
        (lambda: netconv.bench(SOURCE, batch=[1, 8]), "batch"),
        (lambda: netconv.bench(SOURCE, iters=0), "1 or more"),
        (lambda: netconv.bench(SOURCE, iters=2.5), "iters must be a whole number"),
        (lambda: netconv.bench(SOURCE, feed="disk"), "'resident', 'host' or 'files'"),
        (lambda: netconv.bench(SOURCE, precision=16), "'fp32' or 'fp16'"),
    ],
)
def test_misuse(call, expected):
    with pytest.raises(netconv.NetconvError, match=expected):
        call()
