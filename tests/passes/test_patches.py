"""The patch builder, through passes such as another package would add."""

import json
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import netconv
from examples.patch_pass import EXPAND_BIAS_GELU
from netconv import NetconvError
from netconv.passes import Pass, Patch, Stage, registry
from tests.support.graphs import checked, convert, decisions, make_model, operators

FUSED = make_model(
    "(float[N,4] x) => (float[N,4] y)", "m = MatMul(x, w) y = com.microsoft.BiasGelu(m, b)", w=(4, 4), b=(4,)
)
FUSED.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
PAIR = make_model("(float[N,4] x) => (float[N,4] y, float[N,4] z)", "a = Neg(x) z = Abs(a) b = Exp(x) y = Add(a, b)")


@pytest.fixture
def install(monkeypatch):
    def run(added):
        added = added if isinstance(added, Pass) else Pass("added", "", Stage.FOLD, added)
        own = [replace(each, default=False) if each.name == "expand-microsoft" else each for each in registry._OWN]
        monkeypatch.setattr(registry, "_OWN", (*own, added))
        registry.all_passes.cache_clear()

    yield run
    registry.all_passes.cache_clear()


def test_new_nodes_run_and_answer_to_the_source_layer_s_name(install):
    install(EXPAND_BIAS_GELU)
    converted = checked(FUSED)
    assert (operators(converted), list(converted.source_layers)) == (["MatMul+Add+Gelu"], ["m", "y"])
    assert {name for decision in converted.decisions for name in decision.layers} == {"m", "y"}
    assert operators(checked(FUSED, disable_pass=["fuse-residual=y"])) == ["MatMul", "Add+Gelu"]
    with pytest.raises(NetconvError, match="BiasGelu"):
        netconv.Session(convert(FUSED, disable_fusing=["y"]))


def test_the_file_needs_no_newer_format_and_the_tools_follow_it(install, tmp_path, cli):
    install(EXPAND_BIAS_GELU)
    onnx.save(FUSED, tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx")
    assert json.loads((tmp_path / "m.json").read_text())["version"] == 1
    cli("validate", tmp_path / "m.json", "--per-layer")
    rows = cli("bench", tmp_path / "m.json", "--per-layer", "--iters", 1, "--json").json["layers"]
    assert [row["name"] for row in rows] == ["m", "y", "y/Add"]


def test_blame_finds_a_wrong_patch(install, tmp_path, cli):
    def doubling(model, node):
        patch = Patch([node])
        return (
            patch.replace(node.outputs[0], patch.add("Exp", [patch.add("Add", node.inputs * 2)]))
            if node.op == "Exp"
            else None
        )

    install(doubling)
    onnx.save(PAIR, tmp_path / "m.onnx")
    report = cli("validate", tmp_path / "m.onnx", "--blame", "--json", status=1).json
    assert report["blame"]["rewrites"] == [{"pass": "added", "layer": "b"}]


def test_an_opset_that_cannot_express_it_declines_it(install):
    install(EXPAND_BIAS_GELU)
    assert (
        "opset 17 cannot express its Gelu"
        in decisions(convert(FUSED, opset="source"), "expand-bias-gelu", "declined")[0].reason
    )


def test_a_reader_between_the_layers_keeps_its_order_and_a_value_that_escapes_declines(install):
    def rebuilding(model, node):
        if node.op != "Add":
            return None
        negation, power = (tensor.inputs[0] for tensor in node.inputs)
        patch, (x,) = Patch([negation, power, node]), negation.inputs
        if not keeps_negation:
            patch.replace(negation.outputs[0], patch.add("Mul", [x, patch.constant("minus", x.dtype.type(-1))]))
        return patch.replace(node.outputs[0], patch.add("Sub", [patch.add("Exp", [x]), x]))

    install(rebuilding)
    keeps_negation = False
    assert sorted(operators(checked(PAIR, passes=["added"]))) == ["Abs", "Exp", "Mul", "Sub"]
    keeps_negation = True
    assert "'a' is also read by 'z'" in decisions(checked(PAIR, passes=["added"]), "added", "declined")[0].reason


@pytest.mark.parametrize(
    ("op", "attrs", "message"),
    [
        ("Cast", {"to": 7}, r"from float32\[N, 4\] into int64\[N, 4\]"),
        ("Flatten", {"axis": 2}, r"into float32\[\?, 1\]"),
        ("Neg", {"alpha": 1.0}, "alpha"),
    ],
)
def test_a_patch_that_changes_a_type_or_is_not_onnx_is_an_error(op, attrs, message, install):
    def changing(model, node):
        patch = Patch([node])
        return patch.replace(node.outputs[0], patch.add(op, node.inputs, attrs)) if node.op == "Exp" else None

    install(changing)
    with pytest.raises(NetconvError, match=f"The pass added failed on layer 'b'.*{message}"):
        convert(PAIR)


def test_the_manual_shows_the_example():
    root = Path(__file__).parents[2]
    assert (root / "examples" / "patch_pass.py").read_text().split("\n", 2)[2] in (
        root / "docs" / "python.md"
    ).read_text()
