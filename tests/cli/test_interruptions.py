"""However a conversion ends, no pair loads with wrong weights, and no source is overwritten."""

import resource
import signal
import subprocess
import sys

import onnx
import pytest

import netconv
from tests.support.graphs import assert_close, make_model, random_feeds, run_onnxruntime

OLD, NEW = (make_model("(float[1,200] x) => (float[1,200] y)", "y = MatMul(x, w)", w=(200, 200)) for _ in "ab")
NEW.graph.initializer[0].raw_data = NEW.graph.initializer[0].raw_data[4:] + bytes(4)
FEEDS = random_feeds(OLD)
formats = pytest.mark.parametrize("name", ["out.json", "out.js"])

# Sends itself a signal at the given rename.
SIGNALLING = """
import os, sys
from netconv.cli.app import main
replace, renames = os.replace, []
def signalling(*paths):
    renames.append(paths)
    if len(renames) == int(sys.argv[1]):
        os.kill(os.getpid(), int(sys.argv[2]))
    replace(*paths)
os.replace = signalling
main(sys.argv[3:])
"""


@pytest.fixture
def convert_again(name, tmp_path, cli):
    for stem, model in (("old", OLD), ("new", NEW)):
        onnx.save(model, tmp_path / f"{stem}.onnx")
    cli("convert", tmp_path / "old.onnx", "-o", tmp_path / name)
    before = sorted(tmp_path.iterdir())

    def run(*python, cleans_up=True, **options):
        command = [sys.executable, *map(str, python), "convert", tmp_path / "new.onnx", "-o", tmp_path / name]
        done = subprocess.run(command, capture_output=True, text=True, **options)
        assert "Traceback" not in done.stderr
        assert not cleans_up or sorted(tmp_path.iterdir()) == before
        return done

    return run


def assert_is_the_old_model(path):
    assert_close(netconv.Session(netconv.convert(path)).run(FEEDS)["y"], run_onnxruntime(OLD, FEEDS)["y"])


@pytest.mark.parametrize("name", ["out.json", "out.js", "out.onnx"])
def test_a_full_disk(name, convert_again, tmp_path):
    done = convert_again(
        "-m", "netconv", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, 50_000))
    )
    assert (done.returncode, done.stderr) == (2, f"Error: {tmp_path / name}: File too large.\n")
    assert_is_the_old_model(tmp_path / name)


@formats
@pytest.mark.parametrize("sent", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL])
def test_a_signal_before_the_renames_leaves_the_earlier_pair(name, sent, convert_again, tmp_path):
    done = convert_again("-c", SIGNALLING, 1, int(sent), cleans_up=sent != signal.SIGKILL)
    assert done.returncode == (130 if sent == signal.SIGINT else -sent)
    assert_is_the_old_model(tmp_path / name)


@formats
def test_a_kill_between_the_renames_leaves_a_pair_that_is_refused(name, convert_again, tmp_path, cli):
    convert_again("-c", SIGNALLING, 2, int(signal.SIGKILL), cleans_up=False)
    assert "another conversion" in cli("run", tmp_path / name, status=2).err
    cli("convert", tmp_path / "old.onnx", "-o", tmp_path / name)
    assert_is_the_old_model(tmp_path / name)


@pytest.mark.parametrize(
    "flags",
    [
        ["m.onnx", "-o", "m.onnx"],
        ["m.onnx", "-o", "link.onnx"],
        ["m.onnx", "-o", "hard.onnx"],
        ["m.onnx"],  # its external data is named m.h5
        ["m.onnx", "--format", "dlprim", "--dlp", "m.h5"],
        ["c.json"],
        ["c.json", "-o", "m.onnx"],
        ["c.json", "--format", "dlprim", "--h5", "c.h5"],
    ],
)
def test_no_source_is_overwritten(flags, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(onnx.load_from_string(OLD.SerializeToString()), "m.onnx", save_as_external_data=True, location="m.h5")
    cli("convert", "m.onnx", "-o", "c.json")
    (tmp_path / "link.onnx").symlink_to("m.onnx")
    (tmp_path / "hard.onnx").hardlink_to("m.onnx")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert "overwrite the source" in cli("convert", *flags, status=2).err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_nor_are_the_weights_of_a_converted_model_s_source(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(OLD, "m.onnx")
    cli("convert", "m.onnx", "--js", "net.js", "--h5", "net.h5")
    cli("convert", "net.js", "-o", "c.json")
    assert "overwrite the source" in cli("convert", "c.json", "-o", "net.json", status=2).err
    assert "ends in .onnx" in cli("convert", "m.onnx", "--format", "onnx", "-o", "c.json", status=2).err
