"""Models that this runtime cannot run are still converted, inspected, reported and written back."""

import json

import ml_dtypes
import numpy as np
import onnx
import pytest

import netconv
from tests.support.graphs import assert_close, make_model, norm_weights, random_feeds, run_onnxruntime

FRONT = "c = Conv(x, w) n = BatchNormalization(c, gamma, beta, mean, variance)"
TAILS = {
    "com.microsoft.Trilu": "y = com.microsoft.Trilu<upper=1>(n)",
    "ai.onnx.ml.Scaler": "f = Flatten(n) y = ai.onnx.ml.Scaler<offset=[1.0], scale=[2.0]>(f)",
    "strings": "i = Cast<to=7>(n) s = Cast<to=8>(i) j = Concat<axis=0>(s, words) y = Cast<to=1>(j)",
}
RUNNING_TAILS = {
    "com.microsoft.QuickGelu": "y = com.microsoft.QuickGelu<alpha=2.0>(n)",
    "NonZero": "r = Relu(n) i = NonZero(r) y = Cast<to=1>(i)",
    "float64": "d = Cast<to=11>(n) e = Mul(d, wide) y = Cast<to=1>(e)",
    "bfloat16": "e = Cast<to=16>(n) j = Concat<axis=0>(e, brain) y = Cast<to=1>(j)",
    "sequences": "s = SplitToSequence<axis=1>(n) y = SequenceAt(s, one)",
    "Loop": "y = Loop(one, yes, n) <body = g (int64 i, bool go, float[1,2,2,2] v) => (bool on, float[1,2,2,2] u) "
    "{ on = Identity(go) u = Add(v, n) }>",
}


def model_ending_in(tail, opset=17):
    odd = {
        "wide": np.array([1e-3]),
        "brain": np.ones((1, 2, 2, 2), ml_dtypes.bfloat16),
        "words": np.full((1, 2, 2, 2), "4.5", object),
    }
    weights = {"w": (2, 2, 1, 1), **norm_weights(2), "one": 1, "yes": True, **odd}
    weights = {name: value for name, value in weights.items() if name in f"{FRONT} {tail}"}
    model = make_model("(float[1,2,2,2] x) => (float[] y)", f"{FRONT} {tail}", opset, **weights)
    model.opset_import.extend([onnx.helper.make_opsetid("com.microsoft", 1), onnx.helper.make_opsetid("ai.onnx.ml", 3)])
    return model


@pytest.fixture
def source(tmp_path):
    return tmp_path / "m.onnx"


@pytest.mark.parametrize("problem", TAILS)
def test_every_command_does_what_it_can(problem, source, cli):
    onnx.save(model := model_ending_in(TAILS[problem]), source)
    converted, written = source.with_suffix(".json"), source.with_suffix(".opt.onnx")
    finished = cli("convert", source, "--json")
    assert problem in finished.err
    assert problem in str(finished.json["unsupported"])
    assert json.loads(converted.read_text())["version"] == 2
    described = cli("inspect", converted, "--json").json
    assert (described["layers"][0]["folded"], described["layers"][0]["flops"]) == (["n"], 32)
    assert problem in cli("inspect", source, "--batch", 1).out
    for command in ("run", "bench", "tune", "validate"):
        assert problem in cli(command, converted, status=2).err
    cli("report", converted)
    assert "UNSUPPORTED" in source.with_suffix(".html").read_text()
    assert "PASS" in cli("convert", converted, "--format", "onnx", "--opset", "source", "--validate").out
    assert "PASS" in cli("validate", written, "--onnx", source).out
    assert "PASS" in cli("validate", source).out
    feeds, result = random_feeds(model), onnx.load(written)
    assert "BatchNormalization" not in [node.op_type for node in result.graph.node]
    assert_close(run_onnxruntime(result, feeds)["y"], run_onnxruntime(model, feeds)["y"])


@pytest.mark.parametrize("kind", RUNNING_TAILS)
def test_every_command_takes_segments_and_rare_types(kind, source, cli):
    onnx.save(model_ending_in(RUNNING_TAILS[kind]), source)
    converted = source.with_suffix(".json")
    assert cli("convert", source, "--json").json["unsupported"] == []
    assert json.loads(converted.read_text())["version"] == (2 if kind in ("bfloat16", "Loop") else 1)
    assert cli("inspect", converted, "--json").json["layers"][0]["folded"] == ["n"]
    assert cli("validate", converted, "--per-layer", "--json").json["layers"][-1]["cumulative"]["name"] == "y"
    rows = cli("bench", converted, "--per-layer", "--iters", 1, "--trace", source.with_name("t.json"), "--json")
    names = [row["name"] for row in rows.json["layers"]]
    assert {"c", "n", "y"} <= set(names)
    assert len(names) == len(set(names))
    for command in (["run"], ["tune", "--budget", 1], ["report"]):
        cli(*command, converted)
    assert "PASS" in cli("convert", converted, "--format", "onnx", "--opset", "source", "--validate").out


def test_an_onnx_file_keeps_onnx_runtime_s_operators_unless_asked(source, cli):
    onnx.save(model_ending_in(RUNNING_TAILS["com.microsoft.QuickGelu"]), source)
    for flags, last in (([], "QuickGelu"), (["--enable-pass", "expand-microsoft"], "Mul")):
        cli("convert", source, "--format", "onnx", "--validate", *flags)
        assert onnx.load(source.with_suffix(".opt.onnx")).graph.node[-1].op_type == last


def test_an_export_that_differs_fails_without_a_kernel(source, tmp_path, cli):
    onnx.save(model_ending_in(TAILS["com.microsoft.Trilu"]), source)
    onnx.save(model_ending_in("y = com.microsoft.Trilu<upper=0>(n)"), tmp_path / "other.onnx")
    cli("validate", tmp_path / "other.onnx", "--onnx", source, status=1)


def test_an_unknown_operator_keeps_its_attributes_and_is_never_merged_or_dropped(source, tmp_path):
    model = make_model("(float[2] x) => (float[2] y)", "a = acme.Draw(x) b = acme.Draw(x) y = Add(a, b)")
    branch = onnx.parser.parse_graph("g () => (float[2] p) { p = Neg(x) }")
    attributes = {
        "whole": 1.0,
        "big": 2**62,
        "raw": b"\xff\x00",
        "edge": [float("inf")],
        "kind": model.graph.input[0].type,
    }
    for node in model.graph.node[:2]:
        node.attribute.extend(onnx.helper.make_attribute(*item) for item in attributes.items())
        node.attribute.append(onnx.helper.make_attribute("none", [], attr_type=onnx.AttributeProto.FLOATS))
    model.graph.node.append(
        onnx.helper.make_node("log.Print", ["y"], [], "print", domain="acme", cases=[branch, branch])
    )
    model.opset_import.append(onnx.helper.make_opsetid("acme", 3))
    onnx.save(model, source)
    netconv.save(netconv.convert(source), tmp_path / "m.json")
    netconv.save(netconv.load(tmp_path / "m.json"), tmp_path / "out.onnx")
    written = onnx.load(tmp_path / "out.onnx")
    assert [node.op_type for node in written.graph.node] == ["Draw", "Draw", "Add", "log.Print"]
    assert list(written.graph.node[0].attribute) == sorted(model.graph.node[0].attribute, key=lambda item: item.name)
    assert (len(written.graph.node[3].attribute[0].graphs), list(written.graph.node[3].output)) == (2, [])
    assert written.opset_import[1] == model.opset_import[1]


def test_four_bit_weights_stay_so_and_run(source, tmp_path):
    weights = {"q": np.array([[-8, 7], [1, -2]], ml_dtypes.int4), "s": 0.5}
    onnx.save(
        model := make_model(
            "(float[3,2] x) => (float[3,2] y)", "w = DequantizeLinear(q, s) y = MatMul(x, w)", 21, **weights
        ),
        source,
    )
    netconv.save(netconv.convert(source), tmp_path / "m.json")
    loaded, feeds = netconv.load(tmp_path / "m.json"), random_feeds(model)
    assert loaded.constants()["q"].dtype == ml_dtypes.int4
    assert_close(netconv.Session(loaded).run(feeds)["y"], feeds["x"] @ np.float32([[-4, 3.5], [0.5, -1]]))


GELU = "d = Div(n, root) e = Erf(d) a = Add(e, unit) m = Mul(n, a) y = Mul(m, half)"


def with_gelu(opset):
    weights = {"w": (2, 2, 1, 1), **norm_weights(2), "root": 2**0.5, "unit": 1.0, "half": 0.5}
    return make_model("(float[1,2,2,2] x) => (float[1,2,2,2] y)", f"{FRONT} {GELU}", opset, **weights)


@pytest.mark.parametrize(
    ("wanted", "opset", "ir", "nodes"), [("source", 11, 6, 6), (9, 9, 4, 6), (20, 20, 9, 2), (23, 23, 11, 2)]
)
def test_the_opset_and_its_ir_version(wanted, opset, ir, nodes, source, cli):
    onnx.save(model := with_gelu(11), source)
    cli("convert", source, "--format", "onnx", "--opset", wanted, "--validate")
    written = onnx.load(source.with_suffix(".opt.onnx"))
    onnx.checker.check_model(written, full_check=True)
    assert (written.opset_import[0].version, written.ir_version, len(written.graph.node)) == (opset, ir, nodes)
    assert written.graph.input == model.graph.input


def test_an_operator_that_the_opset_lacks_is_decomposed_or_refused(source, cli):
    onnx.save(with_gelu(11), source)
    cli("convert", source)
    cli("convert", source.with_suffix(".json"), "--format", "onnx", "--opset", "source", "--validate")
    assert "opset 8 cannot express it" in cli("convert", source, "--format", "onnx", "--opset", 8, status=2).err
    assert "from 7 to" in cli("convert", source, "--format", "onnx", "--opset", 99, status=2).err
    assert "goes with --format onnx" in cli("convert", source, "--opset", 11, status=2).err


def test_a_model_that_cannot_be_upgraded_is_optimized_at_its_own_opset(source, cli):
    scan = """y = Scan<num_scan_inputs=1, body = g (float[2,2] v) => (float[2,2] u) { u = Neg(v) }>("", n)"""
    model = make_model(
        "(float[1,2,2,2] x) => (float[1,2,2,2] y)", f"{FRONT} {scan}", 8, w=(2, 2, 1, 1), **norm_weights(2)
    )
    onnx.save(model, source)
    assert "only opset 8 has" in cli("convert", source, "--format", "onnx", "--validate").err
    written = onnx.load(source.with_suffix(".opt.onnx"))
    onnx.checker.check_model(written, full_check=True)
    assert (written.opset_import[0].version, written.ir_version) == (8, 3)
    assert [node.op_type for node in written.graph.node] == ["Conv", "Scan"]
    assert "cannot be moved from opset 8" in cli("convert", source, "--format", "onnx", "--opset", 11, status=2).err
