"""`validate` passes a correct engine on a quantized model, and fails a wrong scale or zero point in one layer."""

import shlex

import numpy as np
import onnx
import pytest

import netconv
from netconv.kernels.core import launch
from tests.support.graphs import assert_close, make_model, random_feeds, run_onnxruntime, scheduled
from tests.support.shipped_models import shipped_path


def planted(source, folder, name, change):
    model = onnx.load(source)
    (tensor,) = [tensor for tensor in model.graph.initializer if tensor.name == name]
    values = onnx.numpy_helper.to_array(tensor)
    tensor.CopyFrom(onnx.numpy_helper.from_array(np.asarray(change(values), values.dtype), name))
    onnx.save(model, folder / "faulty.onnx")
    return folder / "faulty.onnx"


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_a_correct_model_passes_by_its_layers(form, small_network, cli):
    source = small_network(form, signed=form == "QDQ", per_channel=form == "QDQ")
    report = cli("validate", source, "--batch", 64, "--tolerance", 1e-4, "--blame", "--json").json
    assert report["blame"] is None
    assert report["references"][0]["outputs"][0]["passed"] or report["rounding"]["outputs"][0]["passed"]
    layers = cli("validate", source, "--batch", 64, "--per-layer", "--json").json["layers"]
    assert len(layers) >= 8
    assert all(layer["isolated"]["passed"] for layer in layers)


@pytest.mark.parametrize(
    ("name", "change", "layer"),
    [
        ("w3_scale", lambda scales: scales * np.where(np.arange(8) == 5, 1.05, 1), "concat"),
        ("dense_zero_point", lambda zero: zero + 9, None),
        ("dense_scale", lambda scale: scale * 1.02, "dense"),
        ("mix_zero_point", lambda zero: zero + 1, "mix"),
    ],
)
def test_one_wrong_number_fails(name, change, layer, small_network, cli, tmp_path):
    faulty = planted(source := small_network("QDQ"), tmp_path, name, change)
    report = cli("validate", faulty, "--onnx", source, "--batch", 64, "--per-layer", "--json", status=1).json
    assert layer in (None, report["diagnosis"]["layer"])
    assert "--kernel" not in report["diagnosis"]["explanation"]


def test_ties_inside_a_group_pass_and_one_wrong_channel_does_not(cli, tmp_path):
    """A quarter of the pool's results are ties, and the Mul magnifies their step."""
    body = """q = QuantizeLinear(x, s, p) d = DequantizeLinear(q, s, p) a = AveragePool<kernel_shape=[2,2]>(d)
        r = QuantizeLinear(a, s, p) e = DequantizeLinear(r, s, p) m = Mul(e, gain) y = QuantizeLinear(m, s, p)"""
    gain, signature = np.full((64, 1, 1), 3, np.float32), "(float[1,64,4,4] x) => (int8[1,64,3,3] y)"
    onnx.save(make_model(signature, body, s=0.0213, p=np.array(3, np.int8), gain=gain), source := tmp_path / "m.onnx")
    cli("validate", source, "--per-layer")
    faulty = planted(source, tmp_path, "gain", lambda gain: gain + 0.1 * (np.arange(64) == 7)[:, None, None])
    cli("validate", faulty, "--onnx", source, status=1)


def test_quantizers_in_a_branch_are_compared_alike(cli, tmp_path):
    body = """y = If(always) <then_branch = yes () => (float[64,40] e) {
            q = QuantizeLinear(x, s, p) d = DequantizeLinear(q, s, p) v = DequantizeLinear(w, ws)
            m = MatMul(d, v) r = QuantizeLinear(m, t, zero) e = DequantizeLinear(r, t, p) },
        else_branch = no () => (float[64,40] n) { n = Neg(x) }>"""
    body = "total = ReduceSumSquare<keepdims=0>(x) always = Greater(total, s) " + body
    w, zero = np.random.default_rng(0).integers(-128, 128, (40, 40), np.int8), np.array(3, np.int8)
    model = make_model("(float[64,40] x) => (float[64,40] y)", body, w=w, s=0.03, t=0.11, ws=0.01, p=zero, zero=zero)
    onnx.save(model, source := tmp_path / "m.onnx")
    assert all(layer["isolated"]["passed"] for layer in cli("validate", source, "--per-layer", "--json").json["layers"])
    cli("validate", planted(source, tmp_path, "zero", lambda zero: zero + 1), "--onnx", source, status=1)


def test_the_kernel_that_is_advised_has_been_tried(small_network, cli, monkeypatch):
    def render(template, *arguments, **context):
        source = correct(template, *arguments, **context)
        return source.replace("* -ZERO", "* -(ZERO + 1)") if template in ("conv_direct", "conv_winograd") else source

    correct, command = launch.render, ["validate", small_network("QDQ"), "--kernel-family", "cpu", "--json"]
    monkeypatch.setattr(launch, "render", render)
    diagnosis = cli(*command, status=1).json["diagnosis"]
    assert (diagnosis["stage"], diagnosis["layer"]) == ("kernel", "dense")
    assert "--kernel=dense=conv_plain_int8" in diagnosis["explanation"]
    assert cli(*command, "--kernel=dense=conv_plain_int8").json["passed"]


@pytest.mark.parametrize(("width", "error"), [("int8", 0.02), ("int4", 0.3)])
def test_quantized_weights_are_standard_onnx(width, error, cli, tmp_path):
    body = "c = Conv(x, w) f = Flatten(c) g = Gemm<transB=1>(f, v) y = MatMul(g, u)"
    source = make_model("(float[2,40,3,3] x) => (float[2,33] y)", body, w=(8, 40, 2, 2), v=(64, 32), u=(64, 33))
    onnx.save(source, path := tmp_path / "m.onnx")
    for name in ("q.onnx", "q.json"):
        cli("convert", path, "--quantize-weights", width, "-o", tmp_path / name)
    onnx.checker.check_model(written := onnx.load(tmp_path / "q.onnx"), full_check=True)
    assert {node.op_type for node in written.graph.node} == {"DequantizeLinear", "Conv", "Flatten", "Gemm", "MatMul"}
    feeds, model = random_feeds(source), netconv.load(tmp_path / "q.json")
    ours = netconv.Session(model).run(feeds)["y"]
    assert_close(ours, run_onnxruntime(written, feeds)["y"])
    assert_close(ours, run_onnxruntime(source, feeds)["y"], error)
    assert all(scheduled(model, feeds)[name].kernel.startswith("gemm_scaled") for name in "gy")
    assert "changes results" in cli("validate", tmp_path / "q.json", status=1).err


def test_blame_finds_the_layer_that_must_stay_float(cli, tmp_path):
    random = np.random.default_rng(0)
    first, second, third = np.float32(random.normal(0, 0.15, (3, 48, 48)))
    first[:, 0], second[0] = 0, 100  # so each column's scale is set by a weight that is never used
    body = "a = MatMul(x, first) b = MatMul(a, second) y = MatMul(b, third)"
    source = make_model("(float[16,48] x) => (float[16,48] y)", body, first=first, second=second, third=third)
    onnx.save(source, tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx", "--quantize-weights", "int8")
    blame = cli("validate", tmp_path / "m.json", "--tolerance", 0.05, "--blame", "--json", status=1).json["blame"]
    assert blame["rewrites"] == [{"pass": "quantize-weights", "layer": "b"}]
    cli(*shlex.split(blame["command"])[1:])
    cli("validate", tmp_path / "m.json", "--tolerance", 0.05)
    matrices = [values for values in netconv.load(tmp_path / "m.json").constants().values() if values.ndim == 2]
    assert [values.dtype for values in matrices] == [np.int8, np.float32, np.int8]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet18_qdq", "resnet18_qoperator"])
def test_pretrained_resnet18_passes_and_fails_with_one_planted_fault(name, cli, tmp_path):
    cli("validate", source := shipped_path(name), "--batch", 4)
    scales = [t.name for t in onnx.load(source).graph.initializer if t.name.endswith("_scale") and "layer3" in t.name]
    faulty = planted(source, tmp_path, scales[0], lambda scale: scale * 1.03)
    assert "layer3" in cli("validate", faulty, "--onnx", source, "--json", status=1).json["first_divergent"]
