import csv
import json

import numpy as np
import onnx
import pytest

from netconv.runtime.inspection import profiling
from netconv.runtime.inspection.peaks import Peaks
from netconv.runtime.inspection.profiling import LaunchTime
from tests.support.graphs import make_model

QUICK = ["--warmup", 0, "--iters", 1]


def profile(cli, path, *flags):
    return {row["name"]: row for row in cli("bench", path, "--per-layer", *QUICK, *flags, "--json").json["layers"]}


def test_every_source_layer_is_accounted_for(vovnet, cli):
    rows = profile(cli, vovnet)
    assert list(rows) == [node.name for node in onnx.load(vovnet).graph.node]
    conv = rows["OSA_10-1_Conv"]
    assert [rows[f"OSA_10-1_{part}"]["absorbed_by"] for part in ("Conv", "BN", "Relu")] == [None, *[conv["name"]] * 2]
    assert (conv["flops"], conv["bytes"]) == (2 * 16**2 * 64 * 64 * 9, 4 * (2 * 16**2 * 64 + 64 * 64 * 9 + 64))
    assert conv["gflops"] == pytest.approx(conv["flops"] / conv["device_ms"] / 1e6)
    assert sum(row["share"] for row in rows.values()) == pytest.approx(1)
    assert not any(row["flags"] for row in rows.values())


def test_a_forced_slow_kernel_is_ranked_first_and_flagged(vovnet, cli, monkeypatch):
    def by_kernel(plan):
        return [LaunchTime(9 if task.choice.candidate.variant.is_fallback else 1, 0) for task in plan.tasks]

    monkeypatch.setattr(profiling, "time_launches", by_kernel)
    monkeypatch.setattr("netconv.workflows.benchmark.workflow.measure_peaks", lambda device: Peaks(100, 10))
    flags = ["--kernel", "OSA_20-2_Conv=conv_plain"]
    row = profile(cli, vovnet, *flags)["OSA_20-2_Conv"]
    assert (row["rank"], row["flags"][0]["kind"]) == (1, "fallback")
    assert "1. OSA_20-2_Conv" in cli("bench", vovnet, "--per-layer", *QUICK, *flags).out


def test_the_other_flags(tmp_path, cli):
    body = "a = Conv(x, w) b = MatMul(v, v) c = Concat<axis=1>(a, x) y = Flatten(c)"
    model = make_model("(float[1,8,5,5] x, int32[8,8] v) => (float[1,400] y, int32[8,8] b)", body, w=(8, 8, 1, 1))
    onnx.save(model, tmp_path / "m.onnx")
    flags = {name: row["flags"] for name, row in profile(cli, tmp_path / "m.onnx", "--kernel-family", "cpu").items()}
    assert [[flag["kind"] for flag in flags[name]] for name in "abcy"] == [
        ["layout copy"],
        ["fallback"],
        *[["layout copy"]] * 2,
    ]
    assert "floating point only" in flags["b"][0]["reason"]
    narrow = profile(cli, tmp_path / "m.onnx", "--kernel-family", "gpu", "--local-size", "a=1,1,1")["a"]["flags"]
    assert "narrow work-group" in [flag["kind"] for flag in narrow]


def test_csv_starts_with_openvino_s_columns_and_holds_no_formula(tmp_path, cli):
    model = make_model("(float[4] x) => (float[4] y)", "a = Neg(x) y = Relu(a)")
    model.graph.node[0].name = '=1+1,"x"\n'
    onnx.save(model, tmp_path / "m.onnx")
    cli("bench", tmp_path / "m.onnx", *QUICK, "--csv", tmp_path / "p.csv")
    with (tmp_path / "p.csv").open(newline="") as file:
        header, first, second = csv.reader(file)
    assert header[:6] == ["layerName", "execStatus", "layerType", "execType", "realTime (ms)", "cpuTime (ms)"]
    assert first[:4] == ['\'=1+1,"x"\n', "EXECUTED", "Neg", "elementwise"]
    assert second[:7] == ["y", "FUSED", "Relu", "", "0.000000", "0.000000", first[0]]


def test_a_trace_has_four_tracks_in_order(tmp_path, cli, device):
    onnx.save(make_model("(float[N,4] x) => (float[N,4] y)", "a = Neg(x) y = Softmax(a)"), tmp_path / "m.onnx")
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in" / "0.npy", np.ones((2, 4), np.float32))
    flags = ["--feed", "files", "--input", tmp_path / "in", "--device", device.index, "--trace", tmp_path / "t.json"]
    cli("bench", tmp_path / "m.onnx", *QUICK, *flags)
    events = json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["ph"] == "M"}
    spans = sorted((event for event in events if event["ph"] == "X"), key=lambda event: event["ts"])
    assert {tracks[span["tid"]] for span in spans} == {"read", "upload", "kernel", "download"}
    assert [span["name"] for span in spans if span["name"] != "read"] == ["upload", "a", "y", "download"] * 3


def test_a_trace_never_takes_the_model_s_place(vovnet, tmp_path, cli):
    cli("convert", vovnet, "-o", tmp_path / "m.json")
    assert "overwrite" in cli("bench", tmp_path / "m.json", "--trace", tmp_path / "m.json", status=2).err
