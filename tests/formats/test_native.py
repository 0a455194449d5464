import json
from pathlib import Path

import h5py
import numpy as np
import onnx
import pytest

import netconv
from netconv import NetconvError
from netconv.formats.native.schema import Document
from tests.support.graphs import checked, make_model, operators

SCHEMA = Path(__file__).parents[2] / "docs" / "netconv.schema.json"


@pytest.fixture
def saved(tmp_path):
    body = """c = Conv(x, w) r = LeakyRelu<alpha=0.1>(c) n = Neg(r) j = Concat<axis=1>(r, n, x) y = Abs(j)"""
    onnx.save(make_model("(float[N,2,3,3] x) => (float[] y)", body, w=(2, 2, 1, 1)), tmp_path / "m.onnx")
    netconv.save(netconv.convert(tmp_path / "m.onnx", disable_fusing=["n", "y"]), tmp_path / "m.json")
    return tmp_path / "m.json"


def edit(path, change):
    document = json.loads(path.read_text())
    change(document, {layer["name"]: layer for layer in document["layers"]})
    path.write_text(json.dumps(document))


def test_the_published_schema_is_current_and_fits(saved):
    schema = json.loads(SCHEMA.read_text())
    assert schema == Document.model_json_schema()
    import jsonschema  # here, so that the other tests run without it

    jsonschema.validate(json.loads(saved.read_text()), schema)


def test_the_same_input_gives_the_same_bytes_and_a_load_loses_nothing(saved):
    before = [path.read_bytes() for path in (saved, saved.with_suffix(".h5"))]
    for model in (netconv.convert(saved.with_suffix(".onnx"), disable_fusing=["n", "y"]), netconv.load(saved)):
        netconv.save(model, saved)
        assert [path.read_bytes() for path in (saved, saved.with_suffix(".h5"))] == before


def test_h5py_alone_reads_the_weights(saved):
    (weight,) = onnx.load(saved.with_suffix(".onnx")).graph.initializer
    with h5py.File(saved.with_suffix(".h5")) as file:
        np.testing.assert_array_equal(file["w"], onnx.numpy_helper.to_array(weight))


def test_names_that_collide_in_hdf5_or_break_a_kernel():
    names = ["a", "a/b", "/a", ".", "..", "%2E", "*/ [/x] é\n"]
    body = " ".join(f"t{index + 1} = Add(t{index}, k{index})" for index in range(len(names)))
    model = make_model("(float[2] t0) => (float[] t7)", body, **{f"k{index}": (2,) for index in range(len(names))})
    for name, node, weight in zip(names, model.graph.node, model.graph.initializer, strict=True):
        node.name = node.input[1] = weight.name = name
    assert list(checked(model).constants()) == names


def test_infinite_options_stay_strict_json(tmp_path):
    model = make_model("(float[4] x) => (float[] y)", "y = ThresholdedRelu<alpha=1.0>(x)")
    model.graph.node[0].attribute[0].f = -np.inf
    assert checked(model).graph.nodes[0].attrs["alpha"] == -np.inf


def test_a_file_saved_on_windows_loads(saved):
    saved.write_bytes(b"\xef\xbb\xbf" + saved.read_bytes().replace(b"\n", b"\r\n"))
    assert operators(netconv.load(saved)) == ["Conv+LeakyRelu", "Neg", "Concat", "Abs"]


def test_a_concat_can_be_switched_off_by_hand(saved):
    edit(saved, lambda document, layers: layers["j"].update(in_place=False))
    assert netconv.load(saved).placement.copied == {}


def fuse_across_a_second_reader(document, layers):
    document["layers"].remove(layers["n"])
    layers["c"]["fused"].append(layers["n"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d, layers: d.update(version=4), "Upgrade netconv"),
        (lambda d, layers: layers["c"].update(kind="atention"), r"layers\[0\].kind"),
        (lambda d, layers: layers["j"].update(inplace=False), r"layers\[2\].inplace"),
        (lambda d, layers: layers["j"].update(copied=[]), "input 2 in place: 'x' is an input of the model"),
        (lambda d, layers: layers["j"].update(copied=[2, 7]), "positions below 3"),
        (lambda d, layers: layers["y"].update(in_place=True), "only a Concat"),
        (lambda d, layers: layers["y"].update(inputs=["jj"]), "'jj', which nothing defines"),
        (lambda d, layers: layers["y"].update(inputs=["j", "j"]), "Layer 'y'"),
        (lambda d, layers: layers["y"].update(type="abs"), "Did you mean 'Abs'"),
        (lambda d, layers: layers["y"].update(name="n"), "Two layers"),
        (lambda d, layers: layers["n"].update(inputs=["y"]), "cycle"),
        (lambda d, layers: layers["c"].update(options={"pad": [1]}), "Did you mean 'pads'"),
        (lambda d, layers: layers["c"].update(options={"pads": 1}), "must be of type INTS"),
        (lambda d, layers: d["constants"][0].update(shape=[4]), r"\[2, 2, 1, 1\] here"),
        (lambda d, layers: d["outputs"][0].update(dtype="int64"), '"outputs" says int64'),
        (lambda d, layers: d["outputs"][0].update(shape=["N", 9, 3, 3]), r"make 'y' float32\[N, 6"),
        (lambda d, layers: d["inputs"][0].update(shape=[2**70]), r"inputs\[0\].shape"),
        (lambda d, layers: d["source"].update(file="\0"), "source.file"),
        (fuse_across_a_second_reader, "'r' is also read by 'j'"),
    ],
)
def test_a_wrong_edit_is_refused_with_its_place(saved, change, message):
    edit(saved, change)
    with pytest.raises(NetconvError, match=rf"m\.(json|h5).*{message}"):
        netconv.load(saved)


def test_damaged_or_missing_weights_are_refused(saved):
    weights = saved.with_suffix(".h5")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    with pytest.raises(NetconvError, match="damaged"):
        netconv.load(saved)
    weights.unlink()
    with pytest.raises(NetconvError, match="missing"):
        netconv.load(saved)
