import numpy as np
import onnx
import pytest
from PIL import Image

from tests.support.graphs import assert_close, make_model

ITEMS = np.random.default_rng(0).standard_normal((7, 4), np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    for name, part in {"a": ITEMS[:3], "b": ITEMS[3], "c": ITEMS[4:]}.items():
        np.save(f"in/{name}.npy", part)
    (tmp_path / "in" / "._a.npy").write_text("what macOS leaves")
    (tmp_path / "in" / "notes.txt").write_text("no input")
    for name, batch in (("dynamic", "N"), ("fixed", 2)):
        onnx.save(make_model(f"(float[{batch},4] x) => (float[] y)", "y = Neg(x)"), f"{name}.onnx")


@pytest.mark.parametrize("model", ["dynamic.onnx", "fixed.onnx"])
@pytest.mark.parametrize("flags", [[], ["--batch", 1], ["--batch", 4], ["--batch", 9]])
def test_run_streams_a_folder(model, flags, cli):
    report = cli("run", model, "--input", "in", "--output", "y.npy", "--json", *flags).json
    assert report["input_files"] == ["a.npy", "b.npy", "c.npy"]
    assert_close(np.load("y.npy"), -ITEMS)


def test_a_folder_of_images_names_each_in_the_top_classes(tmp_path, cli):
    (tmp_path / "photos").mkdir()
    for color, size in (("red", 5), ("blue", 9)):
        Image.new("RGB", (size, size), color).save(f"photos/{color}.png")
    onnx.save(make_model("(float[N,3,H,W] x) => (float[] y)", "y = GlobalAveragePool(x)"), "m.onnx")
    assert "--resize" in cli("run", "m.onnx", "--input", "photos", "--batch", 2, status=2).err
    out = cli("run", "m.onnx", "--input", "photos", "--batch", 2, "--resize", 4, "--top", 1).out
    assert [line.split()[:2] for line in out.splitlines()[-2:]] == [["blue.png", "2"], ["red.png", "0"]]


@pytest.mark.parametrize("name", ["paper.PDF", "weights.h5", "clip.mpg", "figure.eps", "chart.wmf", "weather.grib"])
def test_a_file_that_is_no_input_is_skipped_with_a_notice(name, tmp_path, cli):
    (tmp_path / "in" / name).write_text("%PDF-1.7")
    notice = cli("run", "dynamic.onnx", "--input", "in", "--output", "y.npy").err
    assert (name in notice, "notes.txt" in notice, "._a" in notice) == (True, True, False)
    assert_close(np.load("y.npy"), -ITEMS)


@pytest.mark.parametrize("name", ["b.png", "b.jpg", "b.ppm", "b.qoi"])
@pytest.mark.parametrize("kept_bytes", [0, 5, 300])
def test_a_damaged_image_in_a_folder_is_an_error(name, kept_bytes, tmp_path, cli):
    (tmp_path / "photos").mkdir()
    picture, damaged = Image.effect_noise((32, 32), 64).convert("RGB"), tmp_path / "photos" / name
    picture.save("photos/a.png")
    picture.save(damaged)
    damaged.write_bytes(damaged.read_bytes()[:kept_bytes])
    onnx.save(make_model("(float[N,3,H,W] x) => (float[] y)", "y = Identity(x)"), "m.onnx")
    assert f"{name}: it cannot be read as a picture" in cli("run", "m.onnx", "--input", "photos", status=2).err


def test_a_damaged_file_is_named_and_nothing_is_written(tmp_path, cli):
    (tmp_path / "in" / "c.npy").write_text("cut")
    assert "c.npy" in cli("run", "dynamic.onnx", "--input", "in", "--output", "y.npy", status=2).err
    assert not (tmp_path / "y.npy").exists()


@pytest.mark.parametrize(
    ("feed", "stages"),
    [
        ("resident", ["compute"]),
        ("host", ["upload", "compute", "download"]),
        ("files", ["read", "upload", "compute", "download"]),
    ],
)
def test_each_feed_reports_its_stages(feed, stages, cli):
    report = cli("bench", "dynamic.onnx", "--input", "in", "--batch", 5, "--feed", feed, "--json").json
    assert [stage for stage, ms in report["stages_ms"].items() if ms] == stages
    assert (report["batch"], report["stages_ms"][report["bottleneck"]]) == (5, max(report["stages_ms"].values()))


def test_several_models_and_batches(cli):
    report = cli("bench", "dynamic.onnx", "fixed.onnx", "--batch", "1,3", "--json").json
    assert [(each["model"][0], each["batch"]) for each in report["results"]] == [("d", 1), ("d", 3), ("f", 1), ("f", 3)]


def test_markdown_beside_both_engines(cli):
    lines = cli("bench", "fixed.onnx", "--batch", 3, "--vs", "onnxruntime,openvino", "--markdown").out.splitlines()
    assert lines[0].endswith("| onnxruntime ms | openvino ms | vs onnxruntime | vs openvino | vs fastest |")
    assert (lines[2].startswith("| fixed | 3 |"), lines[2].count("%")) == (True, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["--feed", "files"], "needs a folder"), (["--batch", "0"], "positive"), (["--onnx", "fixed.onnx"], "with --vs")],
)
def test_bad_options(flags, message, cli):
    assert message in cli("bench", "dynamic.onnx", *flags, status=2).err
