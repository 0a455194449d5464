"""`convert --precision fp16`."""

import json

import numpy as np
import onnx
import openvino
import pytest

import netconv
from netconv import NetconvError
from netconv.passes.registry import all_passes
from netconv.workflows.conversion.workflow import regroup
from tests.support.float16 import half_weights
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    checked,
    convert,
    decisions,
    make_model,
    operators,
    random_feeds,
    run_onnxruntime,
)
from tests.support.small_decoder import empty_caches, small_decoder, step_feeds

RANDOM = np.random.default_rng(0)


def matrix(rows=64, columns=64, scale=0.1):
    return np.float32(scale * RANDOM.standard_normal((rows, columns)))


def two_products(**weights):
    body = "a = MatMul(x, u) r = Relu(a) b = MatMul(r, v) y = Add(b, bias)"
    return make_model(
        "(float[N,64] x) => (y)", body, **{"u": matrix(), "v": matrix(64, 2048), "bias": (2048,)} | weights
    )


def rounded(model, names):
    """The source with these weights rounded by NumPy."""
    model = onnx.ModelProto.FromString(model.SerializeToString())
    for tensor in (tensor for tensor in model.graph.initializer if tensor.name in names):
        values = np.float32(np.float16(onnx.numpy_helper.to_array(tensor)))
        tensor.CopyFrom(onnx.numpy_helper.from_array(values, tensor.name))
    return model


@pytest.fixture
def source(tmp_path):
    onnx.save(two_products(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_only_the_matrices_are_rounded_and_the_groups_stay():
    model = two_products()
    converted = convert(model, precision="fp16")
    assert half_weights(converted) == {"u", "v"}
    assert operators(converted) == operators(regroup(converted, [])) == operators(convert(model))
    assert half_weights(regroup(converted, [])) == {"u", "v"}
    assert_agrees(netconv.Session(converted), rounded(model, {"u", "v"}), random_feeds(model))


def test_sessions_of_both_precisions_leave_the_weights_as_they_are():
    model = two_products()
    converted, feeds = convert(model, precision="fp16"), random_feeds(model)
    half, wide = netconv.Session(converted, precision="fp16"), netconv.Session(converted)
    assert_agrees(half, model, feeds, 3e-3)
    assert_agrees(wide, rounded(model, {"u", "v"}), feeds)  # from the weights that the first session has packed
    assert half_weights(converted) == {"u", "v"}


def test_the_file_is_halved_and_stays_so_at_other_sizes(source, cli):
    folder = source.parent
    (folder / "half.toml").write_text('precision = "fp16"')
    cli("convert", source, "-o", folder / "whole.json")
    done = cli("convert", source, "--config", folder / "half.toml", "-o", folder / "half.json", "--validate", "--json")
    assert done.json["validation"]["tolerance"] == 3e-2
    cli("convert", folder / "half.json", "--batch", 2, "-o", folder / "sized.json")
    whole, half, sized = ((folder / f"{name}.h5").stat().st_size for name in ("whole", "half", "sized"))
    assert half == sized < 0.52 * whole
    assert [json.loads((folder / f"{name}.json").read_text())["version"] for name in ("whole", "half")] == [1, 3]


def test_other_engines_run_the_onnx_file_and_netconv_reads_it_back(source, cli):
    cli("convert", source, "--precision", "fp16", "-o", path := source.with_name("half.onnx"), "--validate")
    assert path.stat().st_size < 0.52 * source.stat().st_size
    model = rounded(onnx.load(source), {"u", "v"})
    feeds = random_feeds(model)
    expected = run_onnxruntime(model, feeds)["y"]
    assert_close(run_onnxruntime(onnx.load(path), feeds)["y"], expected)
    assert_close(openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})(feeds)[0], expected)
    again = checked(onnx.load(path))
    assert (operators(again), half_weights(again)) == (operators(convert(model)), {"u", "v"})
    assert netconv.validate(path).tolerance == 1e-3


def test_a_layer_is_switched_off():
    converted = convert(two_products(), precision="fp16", disable_pass="half-weights=b")
    assert half_weights(converted) == {"u"}
    assert [made.layers for made in decisions(converted, "half-weights", "applied")] == [("a",)]
    assert len(decisions(converted, "half-weights", "disabled")) == 1


@pytest.mark.parametrize(("scale", "reason"), [(1e5, "half ends at 65,504"), (1e-7, "would mostly vanish")])
def test_weights_that_do_not_fit_are_declined(scale, reason):
    converted = checked(two_products(u=matrix(scale=scale), v=matrix(64, 2048, scale), bias=0.0), precision="fp16")
    assert not half_weights(converted)
    assert [reason in made.reason for made in decisions(converted, "half-weights", "declined")] == [True, True]


def test_a_table_of_angles_is_declined():
    model = make_model("(float[64,64] x) => (y)", "y = Mod<fmod=1>(table, x)", table=matrix(scale=1e3))
    (declined,) = decisions(checked(model, precision="fp16"), "half-weights", "declined")
    assert "read by Mod" in declined.reason


def test_a_tied_table_is_stored_once_and_either_reader_keeps_it_wide():
    model = small_decoder(vocabulary=4096, width=64)
    converted = checked(model, step_feeds(3, 0) | empty_caches(width=64), 2e-2, precision="fp16")
    assert half_weights(converted) == {"table", "wq", "wk", "wv"}
    assert operators(converted) == operators(convert(model))
    for layer in ("x", "logits"):
        assert "table" not in half_weights(convert(model, precision="fp16", disable_pass=f"half-weights={layer}"))


def test_quantized_weights_come_first_and_their_scales_stay_float32():
    body = "e = Mul(x, gains) y = MatMul(e, w)"
    model = make_model("(float[4,512] x) => (y)", body, gains=matrix(4, 512), w=matrix(512, 256))
    converted = convert(model, precision="fp16", quantize_weights="int4")
    assert half_weights(converted) == {"gains"}
    assert converted.layers_rewritten_by("quantize-weights") == ["y"]


def test_a_layer_that_int8_leaves_is_stored_as_half():
    model = two_products()
    samples = [random_feeds(model, seed) for seed in range(8)]
    options = {"quantize": "int8", "calibration": samples, "disable_pass": ["keep-float", "quantize=b"]}
    converted = checked(model, samples[0], 3e-2, precision="fp16", **options)
    assert (converted.layers_rewritten_by("quantize"), half_weights(converted)) == (["a"], {"v"})


def test_the_scales_of_an_opaque_layer_stay_float32():
    body = "y = com.microsoft.MatMulNBits<K=512, N=128, bits=4, block_size=32>(x, w, scales)"
    model = make_model("(float[1,512] x) => (y)", body, w=np.ones((128, 16, 16), np.uint8), scales=matrix(128, 16))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert not half_weights(convert(model, precision="fp16", disable_pass="expand-microsoft"))


def test_weights_in_branches():
    body = """y = If(c) <then_branch = a () => (float[2,64] p) { t = MatMul(x, shared) p = MatMul(t, own) },
        else_branch = b () => (float[2,64] q) { q = MatMul(x, shared) }>"""
    model = make_model("(float[2,64] x, bool c) => (y)", body, shared=matrix(), own=matrix())
    for inner in (node for attribute in model.graph.node[0].attribute for node in attribute.g.node):
        inner.name = inner.output[0]
    for switch, half in (([], {"shared", "own"}), (["half-weights=q"], {"own"}), (["half-weights=p"], {"shared"})):
        converted = convert(model, precision="fp16", disable_pass=switch)
        assert half_weights(converted) == half
        for condition in (True, False):
            feeds = random_feeds(model) | {"c": np.array(condition)}
            assert_agrees(netconv.Session(converted), rounded(model, half), feeds)


def test_formats_and_modes_without_half_are_refused(source, cli):
    half = ("convert", source, "--precision", "fp16")
    assert "Leave out --precision fp16" in cli(*half, "--format", "dlprim", status=2).err
    assert "does not go with --train" in cli(*half, "--train", status=2).err
    assert list(source.parent.iterdir()) == [source]


def test_training_starts_from_the_source_s_weights(source, caplog):
    netconv.save(netconv.convert(source, precision="fp16"), path := source.with_suffix(".json"))
    weights = netconv.Trainer(path).model().constants()
    assert "starts from the source's" in caplog.text
    np.testing.assert_array_equal(weights["u"], netconv.convert(source).constants()["u"])


def test_only_float32_weights_can_be_stored_as_half(source):
    netconv.save(netconv.convert(source, precision="fp16"), path := source.with_suffix(".json"))
    path.write_text(path.read_text().replace('"name": "u", "dtype": "float32"', '"name": "u", "dtype": "int32"'))
    with pytest.raises(NetconvError, match="'u': only float32 weights"):
        netconv.load(path)


def test_no_lossy_pass_is_on_by_default():
    lossy = [rule for rule in all_passes() if rule.is_lossy]
    assert "half-weights" in {rule.name for rule in lossy}
    assert not any(rule.default for rule in lossy)
