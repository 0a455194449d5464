import numpy as np
import onnx
import pytest

import netconv
from netconv import NetconvError
from tests.support.graphs import assert_agrees, checked, convert, make_model, operators, random_feeds


def chain(length=3):
    body = " ".join(f"t{index + 1} = Add(t{index}, k)" for index in range(length))
    return make_model(f"(float[N,2000] t0) => (float[] t{length})", body, k=(2000,))


def test_weights_also_listed_as_inputs():
    model = chain()
    model.graph.input.append(onnx.helper.make_tensor_value_info("k", onnx.TensorProto.FLOAT, [2000]))
    assert [tensor.name for tensor in checked(model).graph.inputs] == ["t0"]


@pytest.mark.parametrize("name", ["", "same"])
def test_reversed_unnamed_or_same_named_nodes(name):
    model, odd = chain(1200), chain(1200)
    odd.graph.node.reverse()
    for node in odd.graph.node:
        node.name = name
    converted = convert(odd)
    assert len(converted.source_layers) == 1200
    assert_agrees(netconv.Session(converted), model, random_feeds(model))


@pytest.mark.parametrize("written", [{"dim_value": -1}, {"dim_value": 0}, {"dim_param": "?"}])
def test_ways_of_writing_a_dynamic_size(written):
    model = chain()
    model.graph.input[0].type.tensor_type.shape.dim[0].CopyFrom(onnx.TensorShapeProto.Dimension(**written))
    assert_agrees(netconv.Session(convert(model)), chain(), random_feeds(chain(), N=2))


def test_a_stale_declared_shape_is_ignored():
    model = make_model("(float[N,4] x) => (float[1,4] y)", "n = Neg(x) s = Shape(n) y = Reshape(n, s)")
    model.graph.value_info.append(onnx.helper.make_tensor_value_info("n", onnx.TensorProto.FLOAT, [1, 4]))
    assert netconv.Session(convert(model)).run({"x": np.ones((5, 4), np.float32)})["y"].shape == (5, 4)


def test_external_data_from_another_folder(tmp_path, cli):
    source = tmp_path / "in" / "m.onnx"
    source.parent.mkdir()
    onnx.save(chain(), source, save_as_external_data=True, location="m.data")
    cli("convert", source, "-o", tmp_path / "out" / "m.json", "--validate")
    data = source.with_name("m.data")
    data.write_bytes(bytes(len(data.read_bytes())))
    assert "has changed" in cli("validate", tmp_path / "out" / "m.json", status=1).err
    data.unlink()
    assert "m.data is missing" in cli("convert", source, status=2).err


def test_sparse_weights_stay_float32():
    model = make_model("(float[2,3] x) => (float[] y)", "y = Add(x, k)")
    values = onnx.numpy_helper.from_array(np.array([5, 7], np.float32), "k")
    indices = onnx.numpy_helper.from_array(np.array([[0, 1], [1, 2]]))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, indices, [2, 3]))
    assert checked(model).constants()["k"].tolist() == [[0, 5, 0], [0, 0, 7]]


def test_local_functions_are_inlined():
    model = onnx.parser.parse_model(
        """<ir_version: 8, opset_import: ["": 17, "local": 1]> g (float[3] x) => (float[] y) { y = local.twice(x) }
           <domain: "local", opset_import: ["": 17]> twice (a) => (b) { b = Add(a, a) }"""
    )
    assert operators(checked(model)) == ["Add"]


def test_one_error_lists_every_unsupported_operator():
    model = make_model("(float[2,2] x) => (float[] y)", "a = Cast<to=8>(x) b = acme.Trick(x) y = acme.Magic(a, b)")
    model.opset_import.append(onnx.helper.make_opsetid("acme", 1))
    with pytest.raises(NetconvError, match=r"(?s)strings: 'a'.*Trick.*: 'b'.*acme\.Magic.*: 'y'"):
        netconv.Session(convert(model))


def test_a_model_of_other_domains_alone_is_whole():
    model = make_model("(float[2] x) => (float[2] y)", "y = ai.onnx.ml.Binarizer(x)")
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    with pytest.raises(NetconvError, match=r"ai\.onnx\.ml\.Binarizer.*: 'y'"):
        netconv.Session(convert(model))
