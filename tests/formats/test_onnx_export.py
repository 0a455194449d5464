import numpy as np
import onnx
import onnxruntime
import pytest

import netconv
from netconv.data.inputs import random_inputs
from netconv.formats.onnx import exporting
from tests.support.graphs import assert_close, make_model, norm_weights, random_feeds, run_onnxruntime
from tests.support.public_models import model_path
from tests.support.random_graphs import RandomGraph

BODY = "c = Conv(x, w) n = BatchNormalization(c, gamma, beta, mean, variance) i = Identity(n) y = Relu(i)"
MODEL = make_model("(float[N,30,H,5] x) => (float[N,40,H,5] y)", BODY, w=(40, 30, 1, 1), **norm_weights(40))


def assert_same_outputs(path, source, feeds, tolerance=1e-4):
    onnx.checker.check_model(path, full_check=True)
    expected, actual = run_onnxruntime(source, feeds), run_onnxruntime(onnx.load(path), feeds)
    assert list(actual) == list(expected)
    for name in expected:
        assert_close(actual[name], expected[name], tolerance)


@pytest.mark.parametrize("through_json", [False, True])
def test_it_is_optimized_and_keeps_dynamic_sizes_and_metadata(through_json, tmp_path, cli):
    source = onnx.load_from_string(MODEL.SerializeToString())
    onnx.helper.set_model_props(source, {"classes": "cat\ndog"})
    onnx.save(source, tmp_path / "m.onnx")
    if through_json:
        cli("convert", tmp_path / "m.onnx")
    report = cli(
        "convert", tmp_path / ("m.json" if through_json else "m.onnx"), "--format", "onnx", "--validate", "--json"
    )
    written = onnx.load(tmp_path / "m.opt.onnx")
    assert ([node.op_type for node in written.graph.node], report.json["layers_after"]) == (["Conv", "Relu"], 2)
    assert written.graph.input == source.graph.input
    assert onnx.printer.to_text(written.graph).count("float[N,40,H,5] y") == 1
    assert written.metadata_props == source.metadata_props
    assert_same_outputs(tmp_path / "m.opt.onnx", source, random_feeds(source, N=2, H=7))


@pytest.mark.parametrize("seed", range(60))
def test_random_graphs(seed, tmp_path):
    graph = RandomGraph(seed)
    onnx.save(source := graph.model(), tmp_path / "m.onnx")
    netconv.save(netconv.convert(tmp_path / "m.onnx", **graph.options()), tmp_path / "out.onnx")
    assert_same_outputs(tmp_path / "out.onnx", source, graph.feeds)


def test_an_output_whose_rank_only_binding_shows(tmp_path):
    source = make_model("(float[N,1,4] x) => (float[N,4] y)", "y = Squeeze(x)")
    onnx.save(source, tmp_path / "m.onnx")
    netconv.save(netconv.convert(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert len(onnx.load(tmp_path / "out.onnx").graph.output[0].type.tensor_type.shape.dim) == 2
    assert_same_outputs(tmp_path / "out.onnx", source, random_feeds(source))


def test_large_weights_go_to_a_file_that_is_named_by_its_content(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(exporting, "MOST_EMBEDDED_BYTES", 1000)
    onnx.save(MODEL, tmp_path / "m.onnx")
    names = set()
    for flags in (["--passes", "none"], []):
        model, data = cli("convert", tmp_path / "m.onnx", "-o", tmp_path / "o.onnx", *flags, "--json").json["files"]
        assert_same_outputs(model, MODEL, random_feeds(MODEL))
        assert sorted(map(str, tmp_path.iterdir())) == [str(tmp_path / "m.onnx"), model, data]
        names.add(data)
    assert len(names) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape", "most_nodes"),
    [
        ("ocr_detection", (1, 3, 96, 160), 297),
        ("ocr_recognition", (2, 3, 48, 200), 383),
        ("ocr_classifier", (2, 3, 48, 192), 179),
        ("minilm", (2, 37), 466),
    ],
)
def test_public_models_have_no_more_nodes_than_after_onnxsim_or_onnxslim(
    name, shape, most_nodes, tmp_path, record_property
):
    model = netconv.convert(model_path(name))
    netconv.save(model, tmp_path / "m.onnx")
    onnx.checker.check_model(tmp_path / "m.onnx", full_check=True)
    record_property("nodes", nodes := len(onnx.load(tmp_path / "m.onnx").graph.node))
    assert nodes <= most_nodes
    feeds = random_inputs(model, {tensor.name: shape for tensor in model.graph.inputs}, 0)
    if name == "ocr_detection":  # on noise its output is saturated
        feeds["x"][:] = np.where(np.indices(shape)[3] % 9 < 3, -1, 1) ** (np.indices(shape)[2] // 24 % 2)
    expected, actual = (
        onnxruntime.InferenceSession(p).run(None, feeds) for p in (model_path(name), tmp_path / "m.onnx")
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-3)


def test_small_quantized_weights_stay_quantized(tmp_path, cli):
    body = "w = DequantizeLinear(q, s) c = QuantizeLinear(k, s) b = DequantizeLinear(c, s) y = Gemm(x, w, b)"
    source = make_model("(float[2,3] x) => (float[2,2] y)", body, q=np.ones((3, 2), np.int8), s=0.5, k=[1.0, 2])
    onnx.save(source, tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.json", "--format", "onnx")
    written = onnx.load(tmp_path / "m.opt.onnx")
    assert sorted(node.op_type for node in written.graph.node) == sorted(node.op_type for node in source.graph.node)
    assert_same_outputs(tmp_path / "m.opt.onnx", source, random_feeds(source))


def test_an_input_with_a_default_becomes_a_weight_with_a_notice(tmp_path, cli):
    onnx.save(make_model("(float[2] x, float[2] k) => (float[2] y)", "y = Add(x, k)", k=(2,)), tmp_path / "m.onnx")
    assert "can no longer be fed: 'k'" in cli("convert", tmp_path / "m.onnx", "--format", "onnx").err


def test_a_rank_that_only_the_source_declares(tmp_path):
    source = make_model("(float[N,1,4] x, int64[K] a) => (float[N,4] y)", "y = Squeeze(x, a)")
    onnx.save(source, tmp_path / "m.onnx")
    netconv.save(netconv.convert(tmp_path / "m.onnx"), tmp_path / "out.onnx")
    assert "float[N,?] y" in onnx.printer.to_text(onnx.load(tmp_path / "out.onnx").graph)
