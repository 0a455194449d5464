"""Dimensions by name, guessed sizes, sweeps and decoding."""

import numpy as np
import onnx
import pytest

import netconv
from tests.support.graphs import make_model
from tests.support.small_decoder import PAIRS, small_decoder

QUICK = ["--warmup", 1, "--iters", 4]


@pytest.fixture
def decoder(tmp_path):
    onnx.save(small_decoder(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def input_shapes(cli, path):
    return [entry["shape"] for entry in cli("inspect", path, "--json").json["inputs"]]


def test_a_dimension_is_pinned_in_every_input(decoder, cli):
    cli("convert", decoder, "--input-shape", "batch=4", "--input-shape", "input_ids[1]=1")
    shapes = input_shapes(cli, decoder.with_suffix(".json"))
    assert shapes == [[4, 1], [4, "past + length"], [4, 2, "past", 8], [4, 2, "past", 8]]
    netconv.save(netconv.convert(decoder, input_shape={"past": 0}), decoder.with_suffix(".json"))
    assert input_shapes(cli, decoder.with_suffix(".json"))[2] == ["batch", 2, 0, 8]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input-shape", "lenght=4"], "Did you mean 'length'"),
        (["--input-shape", "length=4,5"], "takes one size"),
        (["--input-shape", "length=4", "--input-shape", "input_ids=1,5"], "contradicts"),
        (["--sweep", "lenght=1:4"], "Did you mean 'length'"),
        (["--sweep", "length=9:4"], "rising range"),
        (["--sweep", "length=1:9999999999"], "at most"),
        (["--sweep", "length=1:4", "--decode", 3], "neither together"),
        (["--decode", 3, "--state", "past=present"], "no input 'past'"),
    ],
)
def test_refusals(flags, message, decoder, cli):
    assert message in cli("bench", decoder, *flags, status=2).err


@pytest.mark.parametrize("mask_length", ['"past + length"', '"past + 1"', "total", "?"])
def test_guessed_sizes_fit_each_other(mask_length, tmp_path, cli):
    onnx.save(small_decoder(mask_length), tmp_path / "m.onnx")
    assert "=128" in cli("validate", tmp_path / "m.onnx").err
    assert "=1,12." in cli("validate", tmp_path / "m.onnx", "--input-shape", "length=5", "--input-shape", "past=7").err


@pytest.mark.parametrize("command", ["run", "validate", "bench", "report"])
def test_commands_take_state(command, decoder, cli):
    assert "Keeping as state" in cli(command, decoder, "--state", "auto").err


def test_a_mask_that_is_only_looked_up_covers_the_past(tmp_path, cli):
    model = make_model(
        "(float[B,new] x, int64[B,total] mask, float[B,past] cache) => (y, both)",
        """both = Concat<axis=1>(cache, x) n = Shape<start=1>(both) end = Squeeze(n) all = Range(zero, end, one)
        y = Gather<axis=1>(mask, all)""",
        zero=0,
        one=1,
    )
    onnx.save(model, tmp_path / "m.onnx")
    assert "mask=1,128" in cli("validate", tmp_path / "m.onnx").err


def test_a_folder_is_one_stream(tmp_path, cli):
    model = make_model("(float[2] x, float[2] state) => (y, new_state)", "new_state = Add(state, x) y = Neg(new_state)")
    onnx.save(model, tmp_path / "m.onnx")
    (tmp_path / "in").mkdir()
    for number in range(3):
        np.save(tmp_path / "in" / f"{number}.npy", np.float32([number, 1]))
    for given, expected in (("in", [0, 1, 1, 2, 3, 3]), ("in/2.npy", [2, 1])):
        cli("run", tmp_path / "m.onnx", "--input", tmp_path / given, "--state", "auto", "-o", tmp_path / "y.npy")
        assert (-np.load(tmp_path / "y.npy")).tolist() == expected


def test_sweep(decoder, cli):
    report = cli("bench", decoder, "--sweep", "length=1:40", *QUICK, "--vs", "onnxruntime", "--json").json
    assert report["sweep"] == {"dimension": "length", "least": 1, "most": 40}
    assert report["peers"][0]["speedup"] == report["peers"][0]["total_ms"] / report["total_ms"]


def test_sweep_gives_each_run_its_size(tmp_path, cli, monkeypatch):
    onnx.save(make_model("(float[?,3,?,?] x) => (y)", "y = Relu(x)"), tmp_path / "m.onnx")
    shapes, run = [], netconv.Session.run
    monkeypatch.setattr(netconv.Session, "run", lambda self, feeds: shapes.append(feeds["x"].shape) or run(self, feeds))
    printed = cli("bench", tmp_path / "m.onnx", "--input-shape", "x=2,3,4,5", "--sweep", "x[3]=10:99", *QUICK).out
    assert "total ms" in printed
    assert {shape[:3] for shape in shapes} == {(2, 3, 4)}
    assert len({shape[3] for shape in shapes if 10 <= shape[3] <= 99}) == 5


def test_decode(decoder, cli):
    flags = ["--decode", 6, "--input-shape", "length=3", "--batch", 2]
    report = cli("bench", decoder, *flags, "--vs", "onnxruntime", "--json").json
    assert (report["state"], len(report["tokens"]), len(report["tokens"][0])) == (PAIRS, 7, 2)
    assert (report["peers"][0]["same_tokens"], report["as_arrays"]["same_tokens"]) == (True, True)
    assert "All chose the same tokens" in cli("bench", decoder, *flags).out
