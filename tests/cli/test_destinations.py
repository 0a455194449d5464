"""Outputs that are links, pipes, devices, private, read-only or oddly named."""

import io
import json
import ntpath
import os
import resource
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import netconv
from netconv.formats.writing.replacing import replacing
from tests.support.graphs import make_model

QUICK = "--warmup 0 --iters 1"


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(make_model("(float[1,4] x) => (float[1,2] y)", "a = MatMul(x, w) y = Relu(a)", w=(4, 2)), "m.onnx")


every_writer = pytest.mark.parametrize(
    ("command", "name"),
    [
        ("convert m.onnx -o", "out.json"),
        ("convert m.onnx -o", "out.onnx"),
        ("convert m.onnx -o", "out.js"),
        ("convert m.onnx --h5", "out.h5"),
        ("run m.onnx -o", "out.npz"),
        (f"bench m.onnx {QUICK} --csv", "out.csv"),
    ],
)


@every_writer
def test_a_link_and_a_mode_stay(command, name, cli):
    Path("store").mkdir()
    (target := Path("store", f"real{Path(name).suffix}")).touch(0o600)
    Path(name).symlink_to(target)
    cli(*command.split(), name)
    assert (Path(name).readlink(), target.stat().st_size > 0) == (target, True)
    assert {path.stat().st_mode & 0o777 for path in Path("store").iterdir()} == {0o600}
    if command.endswith("onnx -o") and command.startswith("convert"):
        for path in (name, target):
            assert len(netconv.convert(path).constants()) == 1


@every_writer
def test_a_pipe_and_the_null_device_are_written_into(command, name, cli):
    os.mkfifo(name)
    reader = os.open(name, os.O_RDONLY | os.O_NONBLOCK)
    cli(*command.split(), name)  # each output fits into the pipe's buffer
    assert (Path(name).is_fifo(), len(os.read(reader, 1 << 16)) > 100) == (True, True)
    os.close(reader)
    Path("null").symlink_to(os.devnull)
    before = set(Path().iterdir())
    cli(*command.split(), "null")
    assert (Path("null").is_symlink(), Path("null").is_char_device(), set(Path().iterdir())) == (True, True, before)


def test_stdout_holds_the_output_alone_and_is_appended_to(cli):
    Path("stdout").symlink_to("/dev/stdout")
    command = [sys.executable, "-m", "netconv", "run", Path("m.onnx").resolve(), "-o", Path.cwd() / "stdout"]
    Path("log").write_bytes(b"kept")
    with Path("log").open("ab") as log:
        done = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, cwd=Path(__file__).parents[2])
    content = Path("log").read_bytes()
    assert (content[:4], b"Wrote" in content, b"Wrote" in done.stderr) == (b"kept", False, True)
    assert np.load(io.BytesIO(content[4:]))["y"].shape == (1, 2)
    assert "needs another for its weights" in cli("convert", "m.onnx", "-o", "stdout", status=2).err
    assert "--validate" in cli("convert", "m.onnx", "--format", "onnx", "-o", "stdout", "--validate", status=2).err


@every_writer
def test_a_read_only_file_is_refused(command, name, cli):
    Path(name).touch(0o444)
    assert f"{name} is read-only" in cli(*command.split(), name, "--force", status=2).err
    assert sorted(Path().iterdir()) == [Path("m.onnx"), Path(name)]


def test_the_temporary_of_a_private_file_is_private():
    Path("out").touch(0o640)
    with replacing(Path("out")) as temporary:
        assert temporary.stat().st_mode & 0o077 == 0
    assert Path("out").stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(("form", "weights"), [("netconv", ".h5"), ("dlprim", ".dlp"), ("onnx", "")])
def test_names_with_a_version_are_read_back_and_share_no_weights(form, weights, cli):
    for name, batch in (("net.v1", 1), ("net.v2", 3)):
        written = cli("convert", "m.onnx", "--format", form, "--batch", batch, "-o", name, "--validate", "--json")
        assert written.json["files"][-1] == name + weights
    assert cli("run", "net.v1", "--json").json["outputs"][0]["shape"] == [1, 2]
    assert cli("inspect", "net.v2", "--json").json["inputs"][0]["shape"] == [3, 4]
    if form == "netconv":
        assert list(netconv.load("net.v1").constants()) == ["w"]


def test_files_on_another_drive_are_recorded_by_their_whole_paths(cli, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os.path, "relpath", lambda *_: ntpath.relpath("C:/m.onnx", "D:/"))
        cli("convert", "m.onnx")
        cli("convert", "m.onnx", "--js", "d.js", "--dlp", "far/w.dlp")
    assert json.loads(Path("m.json").read_text())["source"]["file"] == str(Path("m.onnx").resolve())
    assert list(json.loads(Path("d.js").read_text())["netconv_weights"]) == [str(Path("far/w.dlp").resolve())]
    cli("validate", "m.json")
    cli("validate", "d.js", "--onnx", "m.onnx")


@pytest.mark.parametrize(
    ("holding", "is_writing"),
    [("file = h5py.File('m.h5', 'r+')", True), ("fcntl.flock(file := open('m.h5'), fcntl.LOCK_EX)", False)],
)
def test_weights_that_another_process_has_locked(holding, is_writing, cli):
    cli("convert", "m.onnx")
    script = f"import fcntl, h5py; {holding}; print(flush=True); input()"
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        error = cli("inspect", "m.json", status=2 if is_writing else 0).err
        holder.communicate(b"\n")
    assert ("m.h5 is locked" in error, "damaged" in error) == (is_writing, False)


def test_a_full_cache_folder_keeps_no_litter(tmp_path):
    script = "import sys, netconv.base.cache_folder as c; c.write_whole(c.Path(sys.argv[1]), bytes(9))"
    done = subprocess.run(
        [sys.executable, "-B", "-c", script, tmp_path / "cache" / "program"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4, 4)),
    )
    assert (b"File too large" in done.stderr, list(Path("cache").iterdir())) == (True, [])
