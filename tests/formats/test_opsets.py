"""Operators whose meaning, or whose definition's accuracy, differs between opsets."""

import numpy as np
import onnx
import pytest
import torch

import netconv
from tests.support.graphs import assert_close, convert, make_model, operators, random_feeds, run_onnxruntime

ROWS = np.float32([[[[1, 2, 3, 4], [5, 6, 7, 8]]]])


@pytest.fixture
def export(tmp_path):
    def written(model, opset):
        onnx.save(model, tmp_path / "m.onnx")
        netconv.save(netconv.convert(tmp_path / "m.onnx", opset=opset), tmp_path / "out.onnx")
        onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)
        return onnx.load(tmp_path / "out.onnx")

    return written


@pytest.mark.parametrize("opset", [9, 13, 16])
@pytest.mark.parametrize("axis", [-1, 1])
def test_a_decomposed_layer_norm_survives_a_large_mean(axis, opset, export):
    size = (3, 4)[-1 if axis == -1 else 0 :]
    body = f"y, mean, inverse = LayerNormalization<axis={axis}>(x, scale, bias)"
    signature = "(float[N,3,4] x) => (float[N,3,4] y, float[] mean, float[] inverse)"
    model = make_model(signature, body, scale=size, bias=size)
    x = 8192 + np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    scale, bias = (torch.tensor(onnx.numpy_helper.to_array(weight)).double() for weight in model.graph.initializer)
    expected = torch.native_layer_norm(torch.tensor(x).double(), size, scale, bias, 1e-5)
    for actual, exact in zip(run_onnxruntime(export(model, opset), {"x": x}).values(), expected, strict=True):
        assert_close(actual, exact.float().numpy())


@pytest.mark.parametrize("opset", [11, 18])
def test_a_decomposed_group_norm_survives_a_large_mean(opset, export):
    body = "y = GroupNormalization<num_groups=2>(x, scale, bias)"
    model = make_model("(float[N,4,2,2] x) => (float[N,4,2,2] y)", body, 21, scale=(4,), bias=(4,))
    x = 8192 + np.arange(32, dtype=np.float32).reshape(2, 4, 2, 2)
    scale, bias = (torch.tensor(onnx.numpy_helper.to_array(weight)).double() for weight in model.graph.initializer)
    expected = torch.nn.functional.group_norm(torch.tensor(x).double(), 2, scale, bias)
    assert_close(run_onnxruntime(export(model, opset), {"x": x})["y"], expected.float().numpy())


@pytest.mark.parametrize(
    ("scales", "expected", "layers"),
    [
        ([1, 1, 0.6, 0.6], [[1, 3]], 1),
        ([1, 1, 1, 1.5], [[1, 1, 2, 3, 3, 4], [5, 5, 6, 7, 7, 8]], 1),
        ([1, 1, 1.5, 0.6], [[1, 3], [1, 3], [5, 7]], 2),
    ],
)
def test_the_nearest_pixel_of_opset_10_is_the_next_one_where_it_shrinks(scales, expected, layers, export):
    signature, expected = "(float[1,1,2,4] x) => (float[] y)", np.float32([[expected]])
    model = make_model(signature, "y = Resize(x, scales)", 10, scales=np.float32(scales))
    converted = convert(model)
    assert operators(converted) == ["Resize"] * layers
    assert_close(netconv.Session(converted).run({"x": ROWS})["y"], expected)
    for written in (model, export(model, None), export(model, "source")):
        assert_close(run_onnxruntime(written, {"x": ROWS})["y"], expected)
    computed = make_model(signature.replace("x)", "x, float[4] scales)"), "y = Resize(x, scales)", 10)
    for opset in (None, "source"):
        assert_close(run_onnxruntime(export(computed, opset), {"x": ROWS, "scales": np.float32(scales)})["y"], expected)


def test_a_split_of_any_length_keeps_its_shorter_last_part(export):
    model = make_model("(float[N] x) => (float[] a, float[] b, float[] c)", "a, b, c = Split<num_outputs=3>(x)", 18)
    written = export(model, 13)
    for length, sizes in ((6, [2, 2, 2]), (8, [3, 3, 2])):
        assert [len(part) for part in run_onnxruntime(written, random_feeds(model, N=length)).values()] == sizes


FLOORED = 'y = Resize<coordinate_transformation_mode="asymmetric", nearest_mode="floor">(x, "", scales)'


@pytest.mark.parametrize(
    ("inputs", "body", "opset", "reason"),
    [
        ("float[1,1,2,4] x", FLOORED, 10, "up where it shrank"),
        ("float[1,1,2,4] x", FLOORED, 9, "could not shrink"),
        ("float[1,1,2,2] x", "y = MaxPool<kernel_shape=[1,1], strides=[2,2], ceil_mode=1>(x)", 17, "in the padding"),
        ("float[N] x", "y, z = Split<num_outputs=2>(x)", 12, "had to be a constant"),
        ("float[N] x, float[M] other", "y = Max(x, other)", 7, "did not broadcast"),
        ("float[2] x", "d = Cast<to=11>(x) c = Pad(d, pads, tenth) y = Cast<to=1>(c)", 10, "its value was a float32"),
    ],
)
def test_what_an_old_opset_would_change_is_refused(inputs, body, opset, reason, export):
    weights = {"scales": np.float32([1, 1, 0.6, 0.6]), "pads": [1, 1], "tenth": np.array(0.1)}
    with pytest.raises(netconv.NetconvError, match=reason):
        export(make_model(f"({inputs}) => (float[] y)", body, 22, **weights), opset)


@pytest.mark.parametrize(
    ("body", "opset"),
    [
        ("y = Squeeze<axes = [2]>(x)", 11),
        ("y = Softmax<axis = 1>(x)", 11),
        ("y = Clip<min = 0.5>(x)", 6),
        ("y = Transpose<perm = [0, 2, 1]>(x)", 21),
        ("y = LeakyRelu<alpha = 0.5>(x)", 21),
    ],
)
def test_an_attribute_of_a_wrong_type_is_an_error(body, opset):
    source = make_model("(float[1, 2, 1] x) => (float[] y)", body, opset=opset)
    (attribute,) = source.graph.node[0].attribute
    for kind in set(attribute.AttributeType.values()) - {attribute.type}:
        attribute.type = kind
        with pytest.raises(netconv.NetconvError, match=f"Layer 'y'.*{attribute.name!r} must have the type"):
            netconv.convert(source)
