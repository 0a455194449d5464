import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rich.cells import cell_len

from netconv.display.benchmark import comparison_table
from netconv.display.tables import table_lines
from tests.support.graphs import make_model

NAMES = [f"/encoder/layers.11/{'feed_forward/' * 4}{part}" for part in ("MatMul", "Relu", "Softmax")]


def widest(text):
    return max(map(cell_len, text.splitlines()))


@pytest.mark.parametrize("stretch", [1, 3])
@pytest.mark.parametrize(
    "command",
    [
        "inspect",
        "inspect --layer *",
        "bench --per-layer --warmup 0 --iters 1",
        "validate --per-layer",
        "tune --budget 0.1",
        "run",
    ],
)
def test_long_names_fit_and_stay_whole_where_a_line_holds_them(command, stretch, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("netconv.workflows.tuning.workflow.save_tuned", lambda *_: "nowhere")
    model = make_model("(float[4,8] x) => (float[] y)", "a = MatMul(x, w) b = Relu(a) y = Softmax(b)", w=(8, 8))
    for node, name in zip(model.graph.node, NAMES, strict=True):
        node.name = name * stretch
    model.graph.node[-1].output[0] = model.graph.output[0].name = NAMES[-1] * stretch
    onnx.save(model, "m.onnx")
    printed = cli(*command.split(), "m.onnx").out.replace(str(tmp_path), "")
    assert widest(printed) <= 100
    assert stretch > 1 or command.startswith("tune") or NAMES[-1] in printed


@pytest.mark.parametrize("command", ["passes", "devices"])
def test_the_lists_fit(command, cli):
    assert widest(cli(command).out) <= 100


def test_a_comparison_with_every_peer_fits():
    peers = [{"engine": engine, "median_ms": 1234.5, "speedup": 1} for engine in ("onnxruntime", "openvino", "torch")]
    report = {"model": "mobilenet_v2.onnx", "tuned": True, "batch": 16, "median_ms": 1234.5, "peers": peers}
    means = dict.fromkeys(["onnxruntime", "openvino", "torch", "fastest"], 1)
    lines = list(table_lines(*comparison_table({"results": [report] * 2, "mean_speedups": means}), 100, "-"))
    assert lines[0].split()[:2] == ["netconv", "onnxruntime"]
    assert widest("\n".join(lines)) <= 100


@given(st.lists(st.lists(st.text("a層 ", max_size=150), min_size=3, max_size=3), max_size=4), st.integers(40, 100))
def test_no_character_is_lost_and_no_line_is_too_long(rows, width):
    text = "\n".join(table_lines(["x", "y", "z"], rows, width, "-"))
    assert widest(text) <= width
    assert [c for c in text if c in "a層"] == [c for row in rows for cell in row for c in cell if c != " "]
