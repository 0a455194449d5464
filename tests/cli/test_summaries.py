"""The summaries that `convert` and `inspect` lead with."""

import os
import re
import subprocess
import sys

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.cells import cell_len

import netconv
from netconv.display.conversion import conversion_blocks
from netconv.display.models import model_blocks
from netconv.workflows.conversion.summary import conversion_summary, describe
from netconv.workflows.conversion.totals import Totals, by_module, by_operator, converted_parts, source_parts
from tests.support.graphs import make_model
from tests.support.plans import SEARCH
from tests.support.public_models import model_path


def assert_fits_a_screen(text):
    lines = text.splitlines()
    assert sum(max(-(-cell_len(line) // 80), 1) for line in lines) < 24, text
    assert all(cell_len(line) <= 80 or line.startswith("Wrote") for line in lines), text


def rows_of(text):
    """The cells of each line of a table, by the first."""
    return {label: cells for label, *cells in (re.split(r"  +", line) for line in text.splitlines())}


def network(scopes, width=64):
    """A MatMul and a Relu in each scope, named as PyTorch's older exporter names them."""
    body = " ".join(f"m{i} = MatMul(v{i}, w{i}) v{i + 1} = Relu(m{i})" for i in range(len(scopes)))
    weights = {f"w{i}": (width, width) for i in range(len(scopes))}
    model = make_model(f"(float[N,{width}] v0) => (float[N,{width}] v{len(scopes)})", body, **weights)
    for position, node in enumerate(model.graph.node):
        node.name = f"{scopes[position // 2]}{node.op_type}_{position}"
    return model


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(network(["/stem/", *(f"/blocks.{i}/dense/" for i in range(28)), "/head/"]), "m.onnx")
    return "m.onnx"


def test_convert_tells_the_sizes_and_only_the_passes_that_acted(source, tmp_path, cli):
    out = cli("convert", source, "--disable-pass", "fuse-activation=head", "--disable-pass", "fold-bn").out
    assert_fits_a_screen(out)
    written = sum((tmp_path / name).stat().st_size for name in ("m.json", "m.h5"))
    assert f"{written / 1000:.1f} kB after" in out
    assert "Applied: fuse-activation 29\nDisabled: fuse-activation 1\nOff: fold-bn\n" in out
    rows = rows_of(out)
    assert rows["head"] == ["2", "2", "16.4 kB"]
    assert (rows["MatMul"], rows["Relu"]) == (["30", "30", "491.5 kB"], ["30", "1"])
    assert "fold-pad" not in out
    assert rows_of(cli("convert", source, "--full").out)["fold-pad"] == ["0", "0", "0"]


def test_a_lossy_pass_is_named_as_one_and_its_weights_count_for_their_layer(source, cli):
    out = cli("convert", source, "--quantize-weights", "int8", "--disable-pass", "fuse-dequantize").out
    assert "Applied, changing results: quantize-weights 30" in out
    assert rows_of(out)["DequantizeLinear"] == ["0", "30"]


def test_inspect_sums_up_by_module_and_lists_the_layers_on_request(source, cli):
    out = cli("inspect", source, "--batch", 2).out
    assert_fits_a_screen(out)
    assert "30 layers, 122,880 parameters, 491,520 FLOPs" in out
    assert (rows_of(out)["stem"], rows_of(out)["MatMul"]) == (["1", "4.1 k", "3.3%"], ["30", "122.9 k", "100.0%"])
    full = cli("inspect", source, "--full").out
    assert all(layer["name"] in full for layer in cli("inspect", source, "--json").json["layers"])
    assert cli("inspect", source, "--full", "--json").out == cli("inspect", source, "--json").out


def test_convert_lists_the_operators_that_are_left_before_those_that_are_gone():
    body = " ".join(f"v{i + 1} = Identity(v{i})" for i in range(9)) + " m = MatMul(v9, w) y = Softmax(m)"
    model = netconv.convert(make_model("(float[1,4] v0) => (y)", body, w=(4, 4)))
    rows = by_operator([*source_parts(model), *converted_parts(model, {})], 3)
    assert [label for label, _ in rows] == ["MatMul", "Softmax", "Identity"]


def test_each_layer_of_the_full_list_has_the_same_lines(tmp_path, cli):
    onnx.save(network(["/a/", f"/{'long/' * 15}", "/b/"]), tmp_path / "m.onnx")
    lines = cli("inspect", tmp_path / "m.onnx", "--full").out.split("\n\n")[-2].splitlines()[3:]
    assert lines[::2] == ["/a/MatMul_0", f"/{'long/' * 15}MatMul_2", "/b/MatMul_4"]
    assert [re.split("  +", line) for line in {*lines[1::2]}] == [
        ["", "MatMul", "[1, 64]", "4,096", "8,192", "fused Relu"]
    ]


def test_inspect_keeps_types_whole_and_shows_the_name_of_every_size(tmp_path, cli):
    sizes = "a_dimension_with_a_long_name_0, a_dimension_with_a_long_name_1, a_dimension_with_a_long_name_2"
    others = ", ".join(f"float[{size}] other_input_{i}" for i, size in enumerate(["n"] * 9 + ["past_length"]))
    onnx.save(make_model(f"(float[{sizes}] x, {others}) => (y)", "y = Neg(x)"), tmp_path / "m.onnx")
    assert_fits_a_screen(out := cli("inspect", tmp_path / "m.onnx").out)
    assert f"x float32[{sizes}]" in " ".join(out.split())
    assert "past_length" in out


def test_a_narrow_terminal_gets_one_line_for_each_row(tmp_path, cli, monkeypatch):
    onnx.save(network([f"/{'long_' * 9}{name}/" for name in "ab" * 15]), tmp_path / "m.onnx")
    monkeypatch.setattr("netconv.display.blocks.shutil.get_terminal_size", lambda: os.terminal_size((56, 24)))
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    rows = rows_of(cli("inspect", tmp_path / "m.onnx").out)
    assert [cells[-1] for label, cells in rows.items() if "long_" in label] == ["50.0%", "50.0%"]


def test_a_name_that_the_output_cannot_encode_is_escaped(tmp_path):
    onnx.save(network(["/層/", "/b/"]), tmp_path / "m.onnx")
    command = [sys.executable, "-m", "netconv", "convert", tmp_path / "m.onnx"]
    assert rb"\u5c64" in subprocess.check_output(command, env=os.environ | {"PYTHONIOENCODING": "cp1252"})


def test_a_model_without_modules_shows_its_largest_layers(tmp_path, cli):
    model = network([""] * 30)
    model.graph.node[40].op_type = "Add"
    onnx.save(model, tmp_path / "m.onnx")
    rows = rows_of(cli("inspect", tmp_path / "m.onnx", "--batch", 64).out)
    assert {"layer", "MatMul_0", "operator"} <= rows.keys()
    assert rows.keys().isdisjoint({"module", "MatMul_40"})


def test_a_training_step_counts_its_states_as_parameters_and_not_as_inputs(source, cli):
    assert_fits_a_screen(cli("convert", source, "--train", "--loss", "mse").out)
    out = cli("inspect", "m.train.json").out
    assert_fits_a_screen(out)
    assert re.search(r"a training step, .*\s122,8\d\d parameters", out, re.DOTALL)
    assert "Outputs: loss float32[]\n" in out


def test_a_shared_weight_counts_once_and_one_in_a_loop_for_its_reader():
    shared = make_model("(float[1,4] x) => (y)", "a = MatMul(x, w) y = MatMul(a, w)", w=(4, 4))
    assert [part.totals.parameters for part in converted_parts(netconv.convert(shared), {})] == [16, 0]
    rows = dict(by_operator(converted_parts(netconv.convert(SEARCH), {}), 99))
    assert rows["MatMul"].parameters == 16


SCOPES = st.lists(st.sampled_from(["a", "b", "0", "1", "層" * 30, "long" * 30, "[/x]\x1b[2J\n"]), max_size=4).map(
    lambda parts: "".join(f"/{part}" for part in parts) + "/"
)


@settings(max_examples=30)
@given(st.lists(SCOPES, min_size=1, max_size=40), st.integers(0, 30), st.sampled_from([None, ["none"]]))
def test_any_model_fits_a_screen_and_its_rows_add_up(tmp_path, scopes, outputs, passes):
    source = network(scopes, width=2)
    for node in source.graph.node[:-1][:outputs]:
        source.graph.output.append(onnx.helper.make_empty_tensor_value_info(node.output[0]))
    model, path = netconv.convert(source, passes=passes), tmp_path / ("name" * 20)
    summary = conversion_summary(model, keeps_groups=True)
    for blocks in (
        conversion_blocks(model, summary, [path], keeps_groups=True, in_full=False),
        model_blocks(path, model, describe(model, {}, None), in_full=False),
    ):
        assert_fits_a_screen(text := "\n".join(line for block in blocks for line in block.lines()))
        assert "\x1b" not in text
    parts = [*source_parts(model), *converted_parts(model, {})]
    size = sum(map(np.size, model.constants().values()))
    for rows in filter(None, (by_module(model, parts, 4), by_operator(parts, 2))):
        assert Totals.of(totals for _, totals in rows)[:3] == (summary["layers_before"], summary["layers_after"], size)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["resnet50", "ssdlite", "ocr_recognition"])
def test_published_models_fit_a_screen(name, tmp_path, cli):
    assert_fits_a_screen(cli("convert", model_path(name), "-o", tmp_path / "m.json").out)
    assert_fits_a_screen(cli("inspect", tmp_path / "m.json").out)
