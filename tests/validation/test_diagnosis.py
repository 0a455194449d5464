"""Planted faults are traced to their cause and layer."""

import dataclasses
import math
import shlex

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from examples.relu6 import CLIPPING, build_mobilenet
from netconv.kernels.core.formula import RESULT, term
from netconv.passes.fold import fold_bn
from netconv.runtime.compiler import selection
from netconv.runtime.compiler.compiler import Compiler
from netconv.workflows.validation.blame import smallest_set
from tests.support.graphs import make_model
from tests.support.torch_models import calibrated, export

EXAMPLE = torch.randn(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = (
            nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))
            for inputs, outputs in ((3, 8), (8, 12), (20, 6))
        )
        self.head = nn.Linear(6, 5)

    def forward(self, x):
        x = self.first(x)
        return self.head(self.third(torch.cat([x, self.second(x)], 1)).mean((2, 3)))


@pytest.fixture
def net(tmp_path):
    torch.manual_seed(0)
    module = calibrated(Net(), EXAMPLE)
    export(module, EXAMPLE, tmp_path / "m.onnx")
    torch.jit.trace(module, EXAMPLE).save(tmp_path / "m.pt")
    return module


def diagnosed(cli, tmp_path, *flags, torch_file="m.pt", status=1):
    cli("convert", tmp_path / "m.onnx")
    references = ["--torch", tmp_path / torch_file, "--onnx", tmp_path / "m.onnx", "--batch", 2]
    return cli("validate", tmp_path / "m.json", *references, "--per-layer", *flags, "--json", status=status).json


def test_a_correct_model_is_compared_with_its_fusions_on(net, tmp_path, cli, monkeypatch):
    schedules, schedule = [], Compiler.schedule
    monkeypatch.setattr(
        Compiler, "schedule", lambda *arguments: schedules.append(schedule(*arguments)) or schedules[-1]
    )
    report = diagnosed(cli, tmp_path, "--blame", status=0)
    assert (report["diagnosis"], report["first_divergent"], report["blame"]) == (None, None, None)
    assert [len(layer["members"]) for layer in report["layers"]] == [3, 3, 1, 3, 1, 1]
    assert all(layer[kind]["max_error"] < 1e-5 for layer in report["layers"] for kind in ("cumulative", "isolated"))
    normal, *probed = (
        [(e.work.status, [launch.source for launch in e.launches]) for e in each.layers if "probe" not in e.work.name]
        for each in schedules
    )
    assert probed == [normal, normal]


def test_a_wrong_pass(net, tmp_path, cli, monkeypatch):
    right = fold_bn._new_bias
    monkeypatch.setattr(fold_bn, "_new_bias", lambda conv, *rest: right(conv, *rest) + 0.3 * ("second" in conv.name))
    report = diagnosed(cli, tmp_path, "--blame")
    diagnosis = report["diagnosis"]
    assert (diagnosis["stage"], diagnosis["layer"]) == ("pass", "/second/second.0/Conv")
    assert [each["pass"] for each in diagnosis["rewrites"]] == ["fold-bn"]
    assert [layer["isolated"]["passed"] for layer in report["layers"]] == [True, False, True, True, True, True]
    assert [layer["cumulative"]["passed"] for layer in report["layers"]] == [True] + [False] * 5
    assert report["blame"]["rewrites"] == [{"pass": "fold-bn", "layer": "/second/second.1/BatchNormalization"}]


def test_a_wrong_kernel(net, tmp_path, cli, monkeypatch):
    right = selection.Candidate.launches

    def wrong(self, problem, target):
        if self.variant.name != "conv_plain" and getattr(problem, "flops", 0) and problem.output.shape[-1] == 12:
            problem = dataclasses.replace(problem, output=problem.output.of(term("{0} * 1.2f", RESULT)))
        return right(self, problem, target)

    monkeypatch.setattr(selection.Candidate, "launches", wrong)
    report = diagnosed(cli, tmp_path, "--blame")
    assert (report["diagnosis"]["stage"], report["diagnosis"]["layer"]) == ("kernel", "/second/second.0/Conv")
    assert report["diagnosis"]["kernel"].startswith("conv_")
    assert report["blame"] == {"rewrites": [], "command": None, "trials": 1}
    diagnosed(cli, tmp_path, "--kernel", "second.0=conv_plain", status=0)


@pytest.mark.parametrize("kind", ["m.pt", "m.pt2"])
@pytest.mark.parametrize(
    ("weight", "layer"),
    [
        ("second.0.weight", "/second/second.0/Conv"),
        ("third.1.bias", "/third/third.1/BatchNormalization"),
        ("head.weight", "/head/Gemm"),
    ],
)
def test_a_mismatched_pytorch_weight(weight, layer, kind, net, tmp_path, cli):
    net.get_parameter(weight).data[1] += 0.5
    if kind == "m.pt":
        torch.jit.trace(net, EXAMPLE).save(tmp_path / kind)
    else:
        torch.export.save(torch.export.export(net, (EXAMPLE,)), tmp_path / kind)
    report = diagnosed(cli, tmp_path, torch_file=kind)
    assert (report["diagnosis"]["stage"], report["diagnosis"]["layer"]) == ("export", layer)
    assert report["first_divergent"] is None


@pytest.mark.slow
def test_blame_finds_the_two_relu6_layers_that_matter(tmp_path, cli):
    source, converted = tmp_path / "it's a model.onnx", tmp_path / "$m.json"
    onnx.save(build_mobilenet(), source)
    cli("convert", source, "--relu6-to-relu", "--batch", 2, "--disable-fusing", "stem_B*", "-o", converted)
    report = cli("validate", converted, "--per-layer", "--blame", "--json", status=1).json
    assert len(report["relu6"]) == 35
    assert tuple(each["name"] for each in report["relu6"] if each["share_above_6"]) == CLIPPING
    assert report["blame"]["rewrites"] == [{"pass": "relu6-to-relu", "layer": name} for name in CLIPPING]
    assert report["blame"]["trials"] <= 30
    program, *arguments = shlex.split(report["blame"]["command"])
    assert program == "netconv"
    cli(*arguments)
    assert len(cli("validate", converted, "--json").json["substitution"]["layers"]) == 33
    assert cli("inspect", converted, "--json").json["inputs"][0]["shape"][0] == 2


@pytest.mark.parametrize("name", ["a,b", "re:(", "it's $HOME", "--help", "x=y *"])
def test_the_printed_command_survives_any_name(name, tmp_path, cli):
    body = "c = Clip(x, zero, six) d = Neg(c) y = Clip(d, zero, six) z = Abs(d)"
    model = make_model("(float[99] x) => (float[99] y, float[99] z)", body, zero=0.0, six=6.0)
    model.graph.node[0].name = name
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.arange(99, dtype=np.float32))
    cli("convert", tmp_path / "m.onnx", "--relu6-to-relu")
    command = ["validate", tmp_path / "m.json", "--input", tmp_path / "x.npy"]
    cli(*shlex.split(cli(*command, "--blame", status=1).out.splitlines()[-2])[1:])
    assert cli(*command, "--json").json["substitution"]["layers"] == ["y"]


def test_an_edited_file_is_no_fault_of_a_rewrite(tmp_path, cli):
    onnx.save(make_model("(float[9] x) => (float[9] y)", "y = LeakyRelu<alpha=0.5>(x)"), tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx")
    (tmp_path / "m.json").write_text((tmp_path / "m.json").read_text().replace("0.5", "0.25"))
    printed = cli("validate", tmp_path / "m.json", "--blame", status=1).out
    assert "No pass changed it" in printed
    assert "if it is converted again" in printed


@given(st.integers(1, 300).flatmap(lambda n: st.tuples(st.just(n), st.sets(st.integers(0, n - 1), max_size=4))))
def test_bisection_finds_exactly_the_culprits_in_few_trials(case):
    count, culprits = case
    trials = []
    found = smallest_set(range(count), lambda chosen: trials.append(chosen) or culprits <= set(chosen))
    assert found == sorted(culprits)
    assert len(trials) <= 2 + len(culprits) * (math.ceil(math.log2(count)) + 1)


def test_items_that_lie_between_each_other_raise_no_alarm(tmp_path, cli):
    body = "t = Transpose<perm=[1,0,2]>(x) r = Reshape(t, rows) m = MatMul(r, w) s = Reshape(m, back)"
    body += " y = Transpose<perm=[1,0,2]>(s)"
    onnx.save(
        make_model("(float[1,5,4] x) => (float[] y)", body, rows=[5, 4], back=[5, 1, 4], w=(4, 4)), tmp_path / "m.onnx"
    )
    report = cli("validate", tmp_path / "m.onnx", "--per-layer", "--batch", 3, "--json").json
    assert len(report["layers"]) == 5
    assert all(layer["cumulative"]["passed"] for layer in report["layers"])


def test_half_precision_is_told_apart_and_its_flags_help(tmp_path, cli):
    body = "a = MatMul(x, w) t = Transpose(a) u = Transpose(t) s = Sin(u) b = MatMul(s, w) y = Cos(b)"
    model = make_model("(float[9,8] x) => (float[] y)", body, w=(8, 8))
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.linspace(0, 900, 72, dtype=np.float32).reshape(9, 8))
    cli("convert", tmp_path / "m.onnx", "--disable-fusing", "s")
    command = ["validate", tmp_path / "m.json", "--input", tmp_path / "x.npy", "--precision", "fp16"]
    diagnosis = cli(*command, "--per-layer", "--json", status=1).json["diagnosis"]
    assert (diagnosis["stage"], diagnosis["layer"]) == ("precision", "s")
    cli(*command, *shlex.split(diagnosis["explanation"].rpartition("Try ")[2].rstrip(".")))
