"""No command changes a file that it reads, or a foreign one that the user did not name."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest
from PIL import Image

import netconv
from netconv.formats.files import sha256_of
from netconv.formats.onnx import exporting
from tests.support.graphs import make_model

VERSION_1 = Path(__file__).parents[1] / "formats" / "version_1"


def save_source(path, **options):
    onnx.save(make_model("(float[1,3,4,4] x) => (float[] y)", "y = Conv(x, w)", w=(400, 3, 1, 1)), path, **options)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_source("model.onnx")


MODELS = {
    "m.onnx": ["m.onnx", "m.data"],
    "c.json": ["c.json", "c.h5", "m.onnx", "m.data"],
    "d.js": ["d.js", "d.dlp"],
    "e.json": ["e.json", "e.h5", "d.js", "d.dlp"],
}
FEEDS = {
    "--input x.npy": ["x.npy"],
    "--input x=x.npy": ["x.npy"],
    "--input x=a=b.png": ["a=b.png"],
    "--input folder": ["folder/0.npy"],
}
REFERENCE = {"--onnx r.onnx": ["r.onnx", "r.data"]}
PEERS = {
    "--vs onnxruntime --onnx r.onnx": ["r.onnx", "r.data"],
    "--vs torch --torch t.pt2": ["t.pt2"],
    "--vs torch --torch nets.py:make --weights w.pth": ["nets.py", "w.pth"],
    "--vs torch --torch nets:make": ["nets.py"],
}
CONFIG = {"--config c.toml": ["c.toml"]}
# A command up to its output's name, the file that this makes it write, and its other inputs by their flags.
WRITES = [
    ("convert -o out.json", "out.json", CONFIG),
    ("convert -o out.json", "out.h5", CONFIG),
    ("convert -o out.onnx", "out.onnx", CONFIG),
    ("convert -o out.js", "out.js", CONFIG),
    ("convert -o out.js", "out.dlp", CONFIG),
    ("convert --js out.js", "out.js", CONFIG),
    ("convert --js new.js --dlp out.dlp", "out.dlp", CONFIG),
    ("convert --js new.js --h5 out.h5", "out.h5", CONFIG),
    ("convert --model", "model_dp.js", CONFIG),
    ("convert --model", "model_dp.dlp", CONFIG),
    ("run -o out.npz", "out.npz", FEEDS | {"--labels labels.txt": ["labels.txt"]}),
    ("bench --csv out.csv", "out.csv", FEEDS | PEERS),
    ("bench --trace out.json", "out.json", FEEDS | PEERS),
    ("tune -o out.toml", "out.toml", {}),
    ("report -o out.html", "out.html", FEEDS | REFERENCE),
]


@pytest.fixture
def inputs(cli):
    for stem in "mr":
        save_source(f"{stem}.onnx", save_as_external_data=True, location=f"{stem}.data")
    for source, output in (("m.onnx", "c.json"), ("m.onnx", "d.js"), ("d.js", "e.json")):
        cli("convert", source, "-o", output)
    Path("folder").mkdir()
    for name in ("x.npy", "folder/0.npy"):
        np.save(name, np.ones((1, 3, 4, 4), np.float32))
    Image.new("RGB", (4, 4)).save("a=b.png")
    for name in ("c.toml", "labels.txt", "t.pt2", "nets.py", "w.pth"):
        Path(name).write_text("# kept")
    return contents()


@pytest.mark.parametrize("link", [Path.symlink_to, Path.hardlink_to])
@pytest.mark.parametrize(("command", "output", "flags"), WRITES, ids=[f"{row[0]}: {row[1]}" for row in WRITES])
def test_no_output_is_a_link_to_an_input(command, output, flags, link, inputs, cli):
    for arguments, files in (MODELS | {f"m.onnx {flag}": files for flag, files in flags.items()}).items():
        for file in files:
            link(Path(output), file)
            error = cli(*command.split(), *arguments.split(), "--force", status=2).err
            assert (f"{output} is read" in error, file in error) == (True, True)
            Path(output).unlink()
    assert contents() == inputs


@pytest.mark.parametrize(("command", "output", "flags"), [row for row in WRITES if row[0].endswith(row[1])])
def test_no_output_is_an_input(command, output, flags, inputs, cli):
    for arguments, files in (MODELS | {f"m.onnx {flag}": files for flag, files in flags.items()}).items():
        for file in files:
            assert file in cli(*command.split()[:-1], file, *arguments.split(), "--force", status=2).err
    assert contents() == inputs


UNNAMED = [
    ("convert model.onnx", "model.json"),
    ("convert model.onnx", "model.h5"),
    ("convert model.onnx -o net.json", "net.h5"),
    ("convert model.onnx --format onnx", "model.opt.onnx"),
    ("convert model.onnx --format dlprim", "model.js"),
    ("convert model.onnx --format dlprim", "model.dlp"),
    ("convert model.onnx --h5 named.h5", "model.js"),
    ("convert --model model.onnx", "model_dp.js"),
    ("convert --model model.onnx --js named.js", "model_dp.dlp"),
    ("report model.onnx", "model.html"),
]


def write_foreign(path):
    if path.suffix == ".h5":
        with h5py.File(path, "w") as file:
            file["dense/kernel"] = np.ones(3)
    elif path.suffix == ".onnx":
        save_source(path)
    else:
        path.write_text('{"class_name": "Sequential", "name": "netconv"}')


@pytest.mark.parametrize(("command", "file"), UNNAMED)
def test_a_foreign_file_needs_force_and_our_own_does_not(command, file, cli):
    write_foreign(Path(file))
    before = contents()
    error = cli(*command.split(), status=2).err
    assert (file in error, "--force" in error, contents()) == (True, True, before)
    cli(*command.split(), "--force")
    assert Path(file).read_bytes() != before[Path(file)]
    cli(*command.split())
    write_foreign(Path(file))  # beside the other half of our pair, now
    assert "--force" in cli(*command.split(), status=2).err


def test_a_named_file_is_replaced(cli):
    write_foreign(Path("net.json"))
    cli("convert", "model.onnx", "-o", "net.json")
    assert list(netconv.load("net.json").constants()) == ["w"]


def test_two_outputs_need_two_names(cli):
    assert "different names" in cli("bench", "model.onnx", "--csv", "a", "--trace", "./a", status=2).err
    assert "different names" in cli("convert", "model.onnx", "--js", "a", "--dlp", "a", status=2).err


@pytest.mark.parametrize(("form", "description", "weights"), [("netconv", "json", "h5"), ("dlprim", "js", "dlp")])
def test_an_orphan_or_a_damaged_file_of_ours_is_converted_again(form, description, weights, cli):
    cli("convert", "model.onnx", "--format", form)
    before = contents()
    Path(f"model.{description}").unlink()
    Path(f"model.{weights}").write_bytes(before[Path(f"model.{weights}")][:-100])
    cli("convert", "model.onnx", "--format", form)
    Path(f"model.{weights}").unlink()
    cli("convert", "model.onnx", "--format", form)
    assert contents() == before


def test_weights_without_a_mark_are_known_by_their_recorded_digest(cli):
    shutil.copy(VERSION_1 / "model.h5", ".")
    assert "--force" in cli("convert", "model.onnx", status=2).err
    Path("model.json").write_text(json.dumps(json.loads((VERSION_1 / "model.json").read_text()), sort_keys=True))
    cli("convert", "model.onnx")
    assert netconv.load("model.json").constants()["w"].shape == (400, 3, 1, 1)
    Path("model_dp.dlp").write_bytes(b"DLPW")
    Path("a.js").write_text(json.dumps({"netconv_weights": {"model_dp.dlp": sha256_of([Path("model_dp.dlp")])}}))
    assert cli("convert", "--model", "model.onnx", "--js", "b.js", "--json").json["files"] == ["b.js", "model_dp.dlp"]


def test_save(inputs):
    write_foreign(Path("net.h5"))
    with pytest.raises(netconv.NetconvError, match=r"net\.h5 exists"):
        netconv.save(netconv.load("c.json"), "net.json")
    netconv.save(netconv.load("c.json"), "net.json", force=True)
    netconv.save(netconv.load("c.json"), "c.json")
    for source, files in MODELS.items():
        for file in set(files) - {"c.json", "e.json"}:
            Path("link.onnx").symlink_to(file)
            with pytest.raises(netconv.NetconvError, match="is read"):
                netconv.save(netconv.convert(source), "link.onnx", force=True)
            Path("link.onnx").unlink()
    assert inputs.items() < contents().items()


def test_only_the_data_of_the_replaced_onnx_file_is_removed(cli, monkeypatch):
    def convert(source):
        return Path(cli("convert", source, "-o", "o.onnx", "--json").json["files"][-1])

    monkeypatch.setattr(exporting, "MOST_EMBEDDED_BYTES", 1000)
    data, foreign = convert("model.onnx"), Path(f"o.onnx.{'0' * 16}.data")
    foreign.write_text("kept")
    shutil.copy("o.onnx", "copy.onnx")
    cli("convert", "copy.onnx")
    monkeypatch.setattr(exporting, "MOST_EMBEDDED_BYTES", 1 << 20)
    convert("copy.json")  # whose source reads it
    convert("model.onnx")  # which replaces a file that does not
    assert (data.exists(), foreign.exists()) == (True, True)
    data.write_text("kept")
    monkeypatch.setattr(exporting, "MOST_EMBEDDED_BYTES", 1000)
    assert "--force" in cli("convert", "model.onnx", "-o", "o.onnx", status=2).err
    assert data.read_text() == "kept"
