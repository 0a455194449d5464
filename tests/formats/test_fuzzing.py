"""Whatever a file holds, a reader either takes it or raises netconv's own error."""

import contextlib
import copy
import json

import onnx
import pytest
import tomli_w
from hypothesis import given, settings
from hypothesis import strategies as st

import netconv
from netconv.formats.protos.parsing import parse_onnx
from netconv.runtime.compiler.support import check_support, why_it_cannot_run
from netconv.workflows.conversion.options import ConvertOptions
from tests.formats.test_dlprim import EVERY_OPERATOR, handwritten, weights_for_it, write_dlp
from tests.support.graphs import make_model

WORDS = ["", "x", "t", "a", "Conv", "If", "Concat", "relu", "inf", "re:(", "fold-bn=a", "\0", "../m.h5", "float32"]
SCALARS = st.sampled_from([0, 1, -1, 2, 7, 2**31, -(2**63), 0.5, 1e300, True, *WORDS]) | st.text(max_size=4)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(st.sampled_from(WORDS), inner, max_size=2),
    max_leaves=5,
)
thorough = settings(max_examples=300)


def places(value):
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(item, dict | list):
            yield from places(item)


def mutated(data, document):
    """With a value dropped, replaced by anything, or replaced by another of the document's."""
    document = copy.deepcopy(document)
    for _ in range(data.draw(st.integers(1, 2))):
        found = list(places(document))
        (owner, key), (other, other_key) = (found[data.draw(st.integers(0, len(found) - 1))] for _ in "ab")
        action = data.draw(st.sampled_from(["drop", "any", "other"]))
        if action == "drop":
            del owner[key]
        else:
            owner[key] = data.draw(VALUES | st.none()) if action == "any" else copy.deepcopy(other[other_key])
    return document


def damaged(data, content):
    start = data.draw(st.integers(0, len(content)))
    return (
        content[:start]
        + data.draw(st.binary(max_size=3))
        + content[start + data.draw(st.sampled_from([1, 3, 10**6])) :]
    )


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fuzzing")
    onnx.save(EVERY_OPERATOR, folder / "m.onnx")
    netconv.save(netconv.convert(folder / "m.onnx"), folder / "m.json")
    write_dlp(folder / "net.dlp", weights_for_it())
    return folder


@thorough
@given(st.data())
def test_the_model_s_json(folder, data):
    document = json.loads((folder / "m.json").read_text())
    fuzzed = mutated(data, {key: document.pop(key) for key in ("opset", "weights", "inputs", "layers", "constants")})
    (folder / "fuzzed.json").write_text(json.dumps(document | fuzzed))
    with contextlib.suppress(netconv.NetconvError):
        model = netconv.load(folder / "fuzzed.json")
        check_support(model)
        why_it_cannot_run(model)
        assert model.graph.outputs


@thorough
@given(st.dictionaries(st.sampled_from([*ConvertOptions.model_fields, "disable-pass"]), VALUES, max_size=2), st.data())
def test_the_config(folder, table, data):
    text = tomli_w.dumps(table).encode()
    (folder / "c.toml").write_bytes(data.draw(st.sampled_from([text, damaged(data, text)])))
    with contextlib.suppress(netconv.NetconvError):
        assert netconv.convert(folder / "m.onnx", config=folder / "c.toml").graph.outputs


@thorough
@given(st.data())
def test_a_dlprimitives_description(folder, data):
    (folder / "net.js").write_text(json.dumps(mutated(data, json.loads(json.dumps(handwritten())))))
    with contextlib.suppress(netconv.NetconvError):
        assert netconv.convert(folder / "net.js").graph.outputs


@given(st.data())
def test_dlprimitives_weights(folder, data):
    (folder / "w.js").write_text(json.dumps(handwritten()))
    content = (folder / "net.dlp").read_bytes()
    (folder / "w.dlp").write_bytes(damaged(data, content[:400]) + content[400:] * data.draw(st.booleans()))
    with contextlib.suppress(netconv.NetconvError):
        assert netconv.convert(folder / "w.js").graph.outputs


@given(st.data())
def test_cutting_the_weights_out_reads_what_protobuf_reads(folder, data):
    content = make_model("(float[1,130] x) => (float[] y)", "y = MatMul(x, w)", w=(130, 130)).SerializeToString()
    (folder / "d.onnx").write_bytes(damaged(data, content[:90]) + content[90:] if data.draw(st.booleans()) else content)
    try:
        ours = parse_onnx(folder / "d.onnx", with_weights=False)
    except netconv.NetconvError:
        return
    onnx.load_external_data_for_model(ours, str(folder))
    theirs = onnx.load(folder / "d.onnx")
    assert (ours.graph.node, ours.graph.input) == (theirs.graph.node, theirs.graph.input)
    assert [each.raw_data for each in ours.graph.initializer] == [each.raw_data for each in theirs.graph.initializer]
