"""Each gives one error that names the cause, and exit status 2."""

import json
import resource
import subprocess
import sys

import h5py
import numpy as np
import onnx
import pytest
import torch

from netconv.base import limits
from netconv.formats.files import sha256_of
from tests.support.graphs import make_model

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


def model():
    return make_model("(float[1,200] x) => (float[] y)", "a = MatMul(x, w) y = Relu(a)", w=(200, 200))


def refused(cli, *command):
    finished = cli(*command, status=2)
    assert (finished.out, finished.err.count("Error:")) == ("", 1)
    return finished.err


@pytest.fixture
def pair(tmp_path, cli):
    onnx.save(model(), tmp_path / "m.onnx")
    cli("convert", tmp_path / "m.onnx")
    return tmp_path / "m.json", tmp_path / "m.h5"


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("m.onnx", lambda path: path.write_bytes(b""), "empty"),
        ("m.json", lambda path: path.write_bytes(b""), "empty"),
        ("m.onnx", lambda path: path.write_bytes(model().SerializeToString()[:9999]), "cut short"),
        ("m.json", lambda path: path.write_text('{"format": "netconv", "ver'), "not valid JSON"),
        ("m.onnx", lambda path: path.write_bytes(POINTER), "git lfs pull"),
        ("m.js", lambda path: path.write_bytes(POINTER), "git lfs pull"),
        ("m.pt", lambda path: torch.save({}, path), "torch.onnx.export"),
        ("m.onnx", lambda path: torch.save({}, path, _use_new_zipfile_serialization=False), "torch.onnx.export"),
        ("m.onnx", lambda path: path.write_bytes(model().SerializeToString().replace(b"Relu", b"Rel\xff")), "UTF-8"),
        ("m.json", lambda path: path.write_text(r'{"format": "\ud800"}'), "not valid JSON"),
        ("m.onnx", lambda path: path.mkdir(), "directory"),
        ("m.onnx", lambda path: None, "No such file"),
        (
            "m.onnx",
            lambda path: onnx.save(make_model("(float[1] x) => (float[] y)", "a = Add(x, y) y = Neg(a)"), path),
            "cycle",
        ),
    ],
)
def test_a_file_that_is_no_model(name, write, message, tmp_path, cli):
    write(tmp_path / name)
    for command in (["convert", "-o", tmp_path / "out.json"], ["run"], ["inspect"]):
        error = refused(cli, *command, tmp_path / name)
        assert name in error
        assert message in error
    assert not (tmp_path / "out.json").exists()


@pytest.mark.parametrize(
    ("location", "message"),
    [
        ("gone", "is missing"),
        ("../secret", "outside"),
        ("link", "outside"),
        ("{}/secret", "outside"),
        ("short", "damaged"),
    ],
)
def test_bad_external_data(location, message, tmp_path, cli):
    (folder := tmp_path / "in").mkdir()
    onnx.save(proto := model(), folder / "m.onnx", save_as_external_data=True, location="data")
    (folder / "link").symlink_to((folder / "data").rename(tmp_path / "secret"))
    (folder / "short").write_bytes(b"1234")
    proto.graph.initializer[0].external_data[0].value = location.format(tmp_path)
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    assert message in refused(cli, "convert", folder / "m.onnx")


def test_a_model_and_its_data_that_are_links_into_a_cache(tmp_path, cli):
    for folder in (snapshot := tmp_path / "snapshot", blobs := tmp_path / "blobs"):
        folder.mkdir()
    onnx.save(model(), snapshot / "m.onnx", save_as_external_data=True, location="data")
    for name, blob in (("m.onnx", "1a"), ("data", "2b")):
        (snapshot / name).symlink_to((snapshot / name).rename(blobs / blob))
    cli("convert", snapshot / "m.onnx", "-o", tmp_path / "m.json")
    validated = cli("validate", tmp_path / "m.json")
    assert ("PASS" in validated.out, validated.err) == (True, "")
    outside = (blobs / "2b").rename(tmp_path / "secret")
    (blobs / "2b").symlink_to(outside)
    assert "data" in refused(cli, "convert", snapshot / "m.onnx")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.write_bytes(path.read_bytes()[:5000]), "damaged"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1] + b"\1"), "damaged"),
        (lambda path: path.write_bytes(POINTER), "git lfs pull"),
        (lambda path: h5py.File(path, "w").close(), "another conversion"),
        (lambda path: path.unlink(), "missing"),
    ],
)
def test_bad_weights(damage, message, pair, cli):
    damage(pair[1])
    assert message in refused(cli, "run", pair[0])


def with_weights(pair, fill, **constant):
    with h5py.File(pair[1], "w") as file:
        fill(file)
    document = json.loads(pair[0].read_text())
    document["weights"]["sha256"] = sha256_of([pair[1]])
    document["constants"][0] |= constant
    pair[0].write_text(json.dumps(document))
    return pair[0]


@pytest.mark.parametrize("kind", ["link", "storage", "virtual"])
def test_weights_that_lead_to_another_file(kind, pair, tmp_path, cli):
    other = str(pair[1].rename(tmp_path / "other.h5"))
    layout = h5py.VirtualLayout((200, 200), "f4")
    layout[:] = h5py.VirtualSource(other, "w", (200, 200))
    fill = {
        "link": lambda file: file.update(w=h5py.ExternalLink(other, "w")),
        "storage": lambda file: file.create_dataset("w", (200, 200), "f4", external=other),
        "virtual": lambda file: file.create_virtual_dataset("w", layout),
    }
    assert "not followed" in refused(cli, "run", with_weights(pair, fill[kind]))


def test_a_future_version_a_wrong_edit_and_an_unknown_key(pair, tmp_path, cli):
    text = pair[0].read_text()
    for old, new, message in (('"version": 1', '"version": 4', "Upgrade"), ('["x", "w"]', '["x", "v"]', "Layer 'a'")):
        pair[0].write_text(text.replace(old, new))
        assert message in refused(cli, "run", pair[0])
    (tmp_path / "c.toml").write_text("disable_fuzing = []")
    assert "'disable_fusing'" in refused(cli, "convert", tmp_path / "m.onnx", "--config", tmp_path / "c.toml")


def huge_sparse():
    proto = make_model("(float[1] x) => (float[] y)", "y = Add(x, k)")
    values, indices = onnx.numpy_helper.from_array(np.ones(1, "f4"), "k"), onnx.numpy_helper.from_array(np.array([0]))
    proto.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2**30]))
    return proto


def huge_initializer():
    proto = make_model("(float[1] x) => (float[] y)", "y = Add(x, k)", k=(1,))
    proto.graph.initializer[0].dims[0] = 2**40
    return proto


def doubling_functions(depth):
    header = '<domain: "f", opset_import: ["": 17, "f": 1]>'
    calls = "".join(
        f"{header} f{i} (a) => (d) {{ b = f.f{i + 1}(a) c = f.f{i + 1}(b) d = f.f{i + 1}(c) }}" for i in range(depth)
    )
    main = '<ir_version: 8, opset_import: ["": 17, "f": 1]> g (float[1] x) => (float[] y) { y = f.f0(x) }'
    return onnx.parser.parse_model(f"{main} {calls} {header} f{depth} (a) => (b) {{ b = Neg(a) }}")


HUGE = {
    "initializer": (huge_initializer, "damaged"),
    "sparse": (huge_sparse, "The limit is"),
    "input": (lambda: make_model("(float[N,99999,99999] x) => (float[] y)", "y = Neg(x)"), "elements"),
    "output": (lambda: make_model("(float[1] x) => (float[] y)", "y = Expand(x, s)", s=[2**20, 2**20]), "elements"),
    "constant": (
        lambda: make_model("(float[1] x) => (float[] y)", "k = ConstantOfShape(s) y = Add(x, k)", s=[2**30]),
        "The limit is",
    ),
    "strides": (
        lambda: make_model(
            "(float[1,1,2,2] x) => (float[] y)", "y = ConvTranspose<strides=[9999,9999]>(x, w)", w=(1, 1, 2, 2)
        ),
        "strides multiply",
    ),
    "functions": (lambda: doubling_functions(15), "200,000 layers"),
    "nesting": (lambda: doubling_functions(40), "16 deep"),
}


def under_a_cap(*arguments):
    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))

    command = [sys.executable, "-m", "netconv", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60, preexec_fn=cap)
    assert (done.returncode, done.stderr.count("Error:")) == (2, 1), done.stderr
    return done.stderr


@pytest.mark.parametrize("kind", HUGE)
def test_a_tiny_file_that_declares_too_much(kind, tmp_path):
    build, message = HUGE[kind]
    onnx.save(build(), tmp_path / "m.onnx")
    assert (tmp_path / "m.onnx").stat().st_size < 10_000
    assert message in under_a_cap("run" if kind == "strides" else "convert", tmp_path / "m.onnx")


def test_tiny_weights_that_declare_too_much(pair):
    path = with_weights(
        pair, lambda file: file.create_dataset("w", (2**15, 2**15), "f4", chunks=True), shape=[2**15] * 2
    )
    assert "The limit is" in under_a_cap("inspect", path)


def test_folding_stops_at_its_total_growth(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("netconv.passes.clean.fold_constants.MOST_TOTAL_GROWTH_BYTES", 100_000)
    body = " ".join(f"k{i} = ConstantOfShape<value=float[1]{{2}}>(s) t{i + 1} = Add(t{i}, k{i})" for i in range(9))
    onnx.save(make_model("(float[1] t0) => (float[] t9)", body, s=[10_000]), tmp_path / "m.onnx")
    passes = cli("convert", tmp_path / "m.onnx", "--json").json["passes"]
    (folding,) = [each for each in passes if each["name"] == "fold-constants"]
    assert (folding["applied"], folding["declined"]) == (2, 7)
    monkeypatch.setattr(limits, "MOST_LAYERS", 10)
    assert "more than 10 layers" in refused(cli, "convert", tmp_path / "m.onnx")
