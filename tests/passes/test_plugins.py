"""The example pass, installed as another package would install it."""

import shutil
from pathlib import Path

import onnx
import pytest

import netconv.passes
from netconv.passes.registry import all_passes
from tests.support.graphs import checked, decisions, make_model, operators

ROOT = Path(__file__).parents[2]
MODEL = make_model("(float[4] x) => (float[] y)", "a = Div(x, k) b = Softmax(a) y = Div(b, k)", k=(4,))


@pytest.fixture
def install(tmp_path, monkeypatch, request):
    def run(*replacements):
        module = "plugin_" + "".join(filter(str.isalnum, request.node.name))
        code = Path(shutil.copy(ROOT / "examples" / "custom_pass.py", tmp_path / f"{module}.py"))
        code.write_text(code.read_text().replace(*replacements or ("", "")))
        (info := tmp_path / "acme-1.dist-info").mkdir()
        (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[netconv.passes]\ndiv-to-mul = {module}:DIV_TO_MUL\n")
        monkeypatch.syspath_prepend(tmp_path)
        all_passes.cache_clear()

    yield run
    all_passes.cache_clear()


def test_it_gets_disable_lists_and_the_log(install, cli):
    install()
    assert "div-to-mul" in cli("passes").out
    converted = checked(MODEL, disable_pass=["div-to-mul=y"])
    assert operators(converted) == ["Mul", "Softmax+Div"]
    assert [decisions(converted, "div-to-mul", outcome)[0].layers for outcome in ("applied", "disabled")] == [
        ("a",),
        ("y",),
    ]


def test_blame_finds_it(install, tmp_path, cli):
    install("1 / divisor", "(1 + (node.name == 'y')) / divisor")
    onnx.save(MODEL, tmp_path / "m.onnx")
    report = cli("validate", tmp_path / "m.onnx", "--blame", "--json", status=1).json
    assert report["blame"]["rewrites"] == [{"pass": "div-to-mul", "layer": "y"}]
    assert (report["diagnosis"]["stage"], report["diagnosis"]["layer"]) == ("pass", "b")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("import numpy", "import nonesuch", "package acme cannot be loaded"),
        ('"div-to-mul"', '"simplify"', "a name of its own"),
        ("Stage.FOLD", "Stage.FUSE", "CLEAN or FOLD"),
        ("1 / divisor", "1 / 0", "--disable-pass div-to-mul"),
    ],
)
def test_a_broken_one_is_named(old, new, message, install, tmp_path, cli):
    install(old, new)
    onnx.save(MODEL, tmp_path / "m.onnx")
    assert message in cli("convert", tmp_path / "m.onnx", status=2).err


def test_the_manual_shows_the_example():
    assert netconv.passes.__all__ == ["Constant", "Node", "Pass", "Patch", "Refusal", "Rewrite", "Stage", "Tensor"]
    code = (ROOT / "examples" / "custom_pass.py").read_text().split("\n", 2)[2]
    assert code in (ROOT / "docs" / "python.md").read_text()
