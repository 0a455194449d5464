import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from tests.support.graphs import assert_close, make_model, run_onnxruntime


@pytest.fixture
def source(vovnet, tmp_path):
    return shutil.copy(vovnet, tmp_path / "vovnet.onnx")


@pytest.fixture
def converted(source, cli):
    cli("convert", source)
    return source.with_suffix(".json")


def profile(cli, path, *flags):
    report = cli("bench", path, "--per-layer", "--json", "--warmup", 0, "--iters", 1, *flags).json
    return {layer["name"]: layer for layer in report["layers"]}


def test_convert_summarizes(source, cli):
    out = cli("convert", source).out
    assert "91 before, 37 after" in out
    assert f"Wrote {source.with_suffix('.json')} and {source.with_suffix('.h5')}" in out
    passes = {each["name"]: each for each in cli("convert", source, "--json").json["passes"]}
    assert (passes["fold-bn"]["applied"], passes["concat-in-place"]["applied"]) == (27, 4)


@pytest.mark.parametrize("batch", [1, 8])
def test_every_concat_is_optimized_out_and_every_source_layer_has_a_row(source, converted, batch, cli):
    layers = profile(cli, converted, "--batch", batch, "--kernel-family", "cpu")
    assert list(layers) == [node.name for node in onnx.load(source).graph.node]
    expected = {"Concat": "OPTIMIZED_OUT", "Conv": "EXECUTED", "BatchNormalization": "FOLDED", "Relu": "FUSED"}
    for layer in layers.values():
        assert layer["status"] == expected.get(layer["type"], layer["status"])
        assert "plain" not in layer["kernel"]
        assert (layer["device_ms"] > 0) == (layer["status"] == "EXECUTED")


@pytest.mark.parametrize("flag", ["--disable-fusing", "--finegrain_fusing"])
def test_disabling_one_concat(source, converted, flag, tmp_path, cli):
    other = tmp_path / "other.json"
    cli("convert", source, flag, "OSA_10_Concat", "-o", other)
    assert json.loads(other.read_text())["layers"] != json.loads(converted.read_text())["layers"]
    statuses = [layer["status"] for layer in profile(cli, other).values() if layer["type"] == "Concat"]
    assert statuses == ["EXECUTED"] + ["OPTIMIZED_OUT"] * 3
    assert "--disable-fusing selects 'OSA_10_Concat'" in cli("inspect", other, "--layer", "OSA_10_Concat").out
    x = np.random.default_rng(0).standard_normal((2, 3, 64, 64), np.float32)
    np.save(tmp_path / "x.npy", x)
    for path in (converted, other):
        cli("run", path, "--input", f"data={tmp_path / 'x.npy'}", "--output", tmp_path / "y.npz")
        assert_close(np.load(tmp_path / "y.npz")["logits"], run_onnxruntime(onnx.load(source), {"data": x})["logits"])


def test_a_misspelt_layer_writes_nothing(source, cli):
    assert "Did you mean 'OSA_10_Concat'" in cli("convert", source, "--disable-fusing", "OSA_10_concat", status=2).err
    assert list(source.parent.iterdir()) == [source]


def test_convert_never_overwrites_its_source(source, cli):
    before = source.read_bytes()
    cli("convert", source, "-o", source, status=2)
    assert source.read_bytes() == before


def test_inspect_counts(tmp_path, cli):
    model = make_model("(float[N,3,8,8] x) => (float[] y)", "y = Conv(x, w, b)", w=(4, 3, 3, 3), b=(4,))
    onnx.save(model, tmp_path / "m.onnx")
    report = cli("inspect", tmp_path / "m.onnx", "--json", "--batch", 2).json
    assert (report["parameters"], report["flops"]) == (112, 2 * (2 * 4 * 6 * 6) * 27)
    assert report["layers"][0]["shape"] == [2, 4, 6, 6]


def test_layer_names_stay_text(tmp_path, cli):
    model = make_model("(float[2] x) => (float[] y)", "y = Neg(x)")
    model.graph.node[0].name = "[/x][bold]:smile: \x1b[2J"
    onnx.save(model, tmp_path / "m.onnx")
    for command in (["inspect"], ["bench", "--per-layer"]):
        assert r"[/x][bold]:smile: \x1b[2J" in cli(*command, tmp_path / "m.onnx").out


def test_bench_beside_onnxruntime(converted, cli):
    report = cli("bench", converted, "--vs", "onnxruntime", "--batch", 2, "--json").json
    assert (report["warmup"], report["iters"]) == (5, 20)
    assert report["items_per_second"] == pytest.approx(2000 / report["median_ms"])
    (peer,) = report["peers"]
    assert peer["speedup"] == pytest.approx(peer["median_ms"] / report["median_ms"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["bench", "--vs", "torch"], "add --torch"),
        (["bench", "--vs", "onnxrt"], "Did you mean 'onnxruntime'"),
        (["run", "--input", "absent.npy"], "absent.npy: No such file"),
        (["run", "--input-shape", "data=1,3,x"], "such as x=1,3,224,224"),
        (["validate", "--torch", "absent.pt2"], "no file absent.pt2"),
        (["inspect", "--layer", "OSA_50_Concat"], "Did you mean"),
    ],
)
def test_bad_options(converted, arguments, message, cli):
    assert message in cli(arguments[0], converted, *arguments[1:], status=2).err


def test_run_and_bench_need_no_source_and_validate_says_that_it_is_gone(source, converted, cli):
    source.unlink()
    assert cli("run", converted, "--json").json["outputs"] == [{"name": "logits", "dtype": "float32", "shape": [1, 10]}]
    assert "--onnx" in cli("validate", converted, status=2).err


def test_lists(cli):
    defaults = {each["name"]: each["default"] for each in cli("passes", "--json").json["passes"]}
    assert (defaults["fold-bn"], defaults["relu6-to-relu"]) == (True, False)
    assert cli("devices", "--json").json["devices"][0]["index"] == 0


def test_without_a_driver(source, tmp_path):
    environment = {key: value for key, value in os.environ.items() if key != "OCL_ICD_FILENAMES"}
    (tmp_path / "vendors").mkdir()
    environment["OCL_ICD_VENDORS"] = str(tmp_path / "vendors")

    def netconv(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "netconv", *arguments], env=environment, capture_output=True, text=True
        )

    assert netconv("convert", source).returncode == 0
    assert netconv("inspect", source.with_suffix(".json")).returncode == 0
    for finished in (netconv("devices"), netconv("validate", source.with_suffix(".json"))):
        assert finished.returncode == 3
        assert "apt-get install pocl-opencl-icd" in finished.stderr
