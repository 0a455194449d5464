"""A layer gives the same for constant inputs, which the host folds, as for inputs that its kernel reads."""

import itertools

import numpy as np
import onnx
import pytest

import netconv
from netconv.ir.ops.elementwise import ACTIVATION_GRADIENT
from netconv.ir.ops.table import ELEMENTWISE, REDUCTIONS
from tests.support.graphs import checked, convert, make_model, operators

OPSET = onnx.defs.onnx_opset_version()
FLOATS = [0, -0.0, 1e-30, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 7, 100, -100, 300, 7e4, 3e9, -3e9, 1e19, 3e38, -3e38]
FLOATS += [np.inf, -np.inf, np.nan]
FORMS = {
    "BitShift": ['BitShift<direction="LEFT">', 'BitShift<direction="RIGHT">'],
    "Cast": [f"Cast<to={to}>" for to in (1, 2, 3, 4, 5, 6, 7, 9, 10, 12, 13)],
    "Gelu": ["Gelu", 'Gelu<approximate="tanh">'],
    "Mod": ["Mod", "Mod<fmod=1>"],
}


def extremes(dtype):
    if np.dtype(dtype).kind == "f":
        with np.errstate(over="ignore"):
            return np.array(FLOATS, dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([value for value in (low, low + 1, -7, -2, -1, 0, 1, 2, 3, 7, 31, 64, high) if value >= low], dtype)


def assert_agree(layers, feeds, **weights):
    """`layers` have no outputs yet. Float32's own rounding of a small result is no disagreement."""
    body = " ".join(f"y{number} = {layer}" for number, layer in enumerate(layers))
    fed = make_model("() => (float[] y0)", body, OPSET, **weights)
    del fed.graph.output[:]
    fed.graph.output.extend(onnx.ValueInfoProto(name=node.output[0]) for node in fed.graph.node)
    held = onnx.ModelProto.FromString(fed.SerializeToString())
    for name, array in feeds.items():
        tensor = onnx.numpy_helper.from_array(array, name)
        fed.graph.input.append(onnx.helper.make_tensor_value_info(name, tensor.data_type, array.shape))
        held.graph.initializer.append(tensor)
    folded = netconv.Session(convert(held)).run({}).values()
    for layer, ours, kernel in zip(layers, folded, netconv.Session(convert(fed)).run(feeds).values(), strict=True):
        assert (ours.dtype, ours.shape) == (kernel.dtype, kernel.shape), layer
        if ours.dtype.kind == "f":
            np.testing.assert_allclose(ours, kernel, 2e-3 if ours.itemsize == 2 else 2e-5, 1e-6, err_msg=layer)
        else:
            np.testing.assert_array_equal(ours, kernel, err_msg=layer)


def takes(op, dtype):
    schema = onnx.defs.get_schema(op, OPSET)
    name = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))).lower()
    return f"tensor({name})" in schema.inputs[0].types


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float16", marks=pytest.mark.slow), "int8", "int64"])
def test_elementwise_operators_at_extreme_values(dtype):
    a, b = (np.ascontiguousarray(grid) for grid in np.meshgrid(extremes(dtype), extremes(dtype)))
    layers = []
    for op in sorted(ELEMENTWISE - {"BatchNormalization", "BitCast", "Clip", ACTIVATION_GRADIENT}):
        is_binary = onnx.defs.get_schema(op, OPSET).max_input > 1
        layers += [f"{form}(a{', b' if is_binary else ''})" for form in FORMS.get(op, [op]) if takes(op, dtype)]
    assert len(layers) > 25
    assert_agree([*layers, "Clip(a, high, low)"], {"a": a, "b": b}, low=np.array(1, dtype), high=np.array(3, dtype))


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_reductions_and_rankings_at_extreme_values(dtype):
    pairs = np.array(list(itertools.product(extremes(dtype), repeat=2)))
    layers = [f"{op}(x, last)" for op in sorted(REDUCTIONS) if takes(op, dtype)]
    layers += [f"Arg{end}<axis=1, select_last_index={last}>(x)" for end in ("Max", "Min") for last in (0, 1)]
    layers += ["CumSum<exclusive=1, reverse=1>(x, one)", "CumProd(x, one)"]
    layers += ["Softmax(x)", "LogSoftmax(x)", "LpNormalization(x)"] * (dtype == "float32")
    assert_agree(layers, {"x": pairs}, last=[1], one=1)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16"])
def test_quantizing_saturates(dtype):
    x, weights = extremes("float32"), {"scale": 0.5, "zero": np.array(5, dtype)}
    assert_agree(["QuantizeLinear(x, scale, zero)"], {"x": x}, **weights)
    checked(make_model(f"() => ({dtype}[] y)", "y = QuantizeLinear(x, scale, zero)", 21, x=x[:-1], **weights))


@pytest.mark.parametrize(
    "layer",
    [
        "Pad(x, crop, fill)",
        'Pad<mode="reflect">(x, crop)',
        'Pad<mode="wrap">(x, crop)',
        "Slice(x, low, lowest, one, back)",
        "Trilu<upper=0>(x, far)",
        "GatherElements<axis=1>(x, indices)",
        'ScatterElements<axis=1, reduction="max">(x, indices, updates)',
        "OneHot(indices, two, values)",
        'Einsum<equation="ij,ij->ij">(x, row)',
    ],
)
def test_rearrangements_at_their_edges(layer):
    weights = {"crop": [0, -1, 1, 2], "fill": 9.0, "low": [-99], "lowest": [-(2**63)], "one": [1], "back": [-1]}
    weights |= {"far": 2**40, "indices": [[-1, 2], [-4, 0]], "updates": (2, 2), "two": 2, "values": [3.0, 4]}
    assert_agree([layer], {"x": np.arange(12, dtype=np.float32).reshape(3, 4)}, row=(1, 4), **weights)


def test_an_index_out_of_range_is_refused_in_constants_too():
    model = make_model("() => (float[] y)", "y = GatherElements(x, i)", x=(3,), i=[3])
    with pytest.raises(netconv.NetconvError, match=r"Layer 'y'.*out of bounds"):
        convert(model)


def test_the_scores_of_attention_are_those_before_its_soft_cap():
    model = make_model(
        "(float[1] x) => (float[] y)", "o, k, v, s = Attention<softcap=1.0>(c, c, c) y = Add(x, s)", 23, c=(1, 1, 2, 3)
    )
    checked(model)


def test_an_operator_without_a_kernel_may_follow_one_that_only_a_kernel_computes():
    body = "p = MaxPool<kernel_shape=[2]>(k) r = Relu(p) n = NonZero(r) c = Cast<to=1>(n) y = Add(x, c)"
    assert "NonZero" in operators(checked(make_model("(float[1] x) => (float[] y)", body, k=(1, 1, 9))))
