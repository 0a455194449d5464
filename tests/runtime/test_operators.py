"""Operators at the options and values where converters are known to go wrong."""

import numpy as np
import onnx
import pytest
import torch

import netconv
from netconv import NetconvError
from tests.support.graphs import assert_agrees, assert_close, checked, convert, make_model, random_feeds, scheduled

IMAGE = "(float[2,3,5,7] x) => (float[] y)"


@pytest.mark.parametrize(
    "coordinates", ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
)
@pytest.mark.parametrize(
    "mode",
    [
        'mode="linear"',
        'mode="cubic"',
        *(f'nearest_mode="{m}"' for m in ("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")),
    ],
)
def test_resize_at_fractional_scales(coordinates, mode):
    attributes = f'<{mode}, coordinate_transformation_mode="{coordinates}">'
    body = f'y = Resize{attributes}(x, "", scales) z = Resize{attributes}(x, "", "", sizes)'
    signature = "(float[2,3,5,10] x) => (float[] y, float[] z)"
    checked(make_model(signature, body, 19, scales=[1, 1, 2.3, 0.7], sizes=[2, 3, 3, 26]))


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, 'y = Upsample<mode="nearest", scales=[1.0,1.0,2.0,1.5]>(x)'),
        (9, 'y = Upsample<mode="linear">(x, scales)'),
        (10, 'y = Resize<mode="linear">(x, scales)'),
        (
            11,
            'y = Resize<coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor">(x, empty, scales)',
        ),
        (7, "y = Slice<starts=[1], ends=[9], axes=[2]>(x)"),
        (7, "y = Pad<pads=[0,0,1,2,0,0,0,1], value=2.0>(x)"),
        (7, "y = LRN<size=3, alpha=0.5>(x)"),
        (11, "y = Hardmax<axis=2>(x)"),
        (11, "y = LogSoftmax(x)"),
        (11, "y = ReduceSum<axes=[1,-1], keepdims=0>(x)"),
    ],
)
def test_old_opsets(opset, body):
    converted = checked(make_model(IMAGE, body, opset, scales=[1, 1, 2, 1.5], empty=np.zeros(0, np.float32)))
    assert "y" in converted.source_layers


def test_group_normalization_of_opset_18_has_a_scale_for_each_group():
    model = make_model(
        "(float[N,6,3] x) => (float[] y)", "y = GroupNormalization<num_groups=2>(x, g, b)", 18, g=[2.0, 3], b=[5.0, 7]
    )
    x = random_feeds(model)["x"]
    groups = x.reshape(3, 2, 9)
    expected = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5) * [[2], [3]] + [
        [5],
        [7],
    ]
    assert_close(netconv.Session(convert(model)).run({"x": x})["y"], expected.reshape(x.shape).astype(np.float32))


@pytest.mark.parametrize("counts_padding", [0, 1])
def test_average_pool_with_ceil_mode(counts_padding):
    options = f"kernel_shape=[2,3], strides=[2,3], pads=[1,0,1,0], ceil_mode=1, count_include_pad={counts_padding}"
    checked(make_model(IMAGE, f"y = AveragePool<{options}>(x)"))


@pytest.mark.parametrize("side", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("layer", ["Conv<{}>(x, w)", "ConvTranspose<{}>(x, w)", "MaxPool<kernel_shape=[2,2], {}>(x)"])
def test_auto_pad(side, layer):
    checked(make_model(IMAGE, "y = " + layer.format(f'auto_pad="{side}", strides=[1,2]'), w=(3, 3, 2, 5)))


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_conv_transpose_is_fast_in_any_rank(rank):
    options = f"strides={[2, 3, 1][:rank]}, dilations={[2, 2, 1][:rank]}, pads={[1] * 2 * rank}, group=2"
    signature = f"(float[2,6{',4' * rank}] x) => (float[] y)"
    model = make_model(signature, f"c = ConvTranspose<{options}>(x, w, b) y = Relu(c)", w=(6, 5, *[3] * rank), b=(10,))
    layers = scheduled(checked(model), random_feeds(model), kernel_family="cpu")
    assert "plain" not in layers["c"].kernel
    assert layers["y"].work.status == "FUSED"


@pytest.mark.parametrize(
    ("start", "end", "step"),
    [(1, 2**63 - 1, 1), (-1, -(2**63), -1), (99, -99, -3), (-99, 3, 2), (4, 2, 1), (2**63 - 1, 0, -2)],
)
def test_slice(start, end, step):
    checked(make_model(IMAGE, "y = Slice(x, start, end, axis, step)", start=[start], end=[end], axis=[-1], step=[step]))


@pytest.mark.parametrize(("allowzero", "target"), [(0, [0, 0, 2]), (1, [0, 7])])
def test_reshape_with_zeros(allowzero, target):
    checked(
        make_model("(float[3,N] x) => (float[] y)", f"y = Reshape<allowzero={allowzero}>(x, t)", t=target),
        {"x": np.zeros((3, 0), np.float32)},
    )


def test_shape_with_start_and_end():
    checked(
        make_model(
            "(float[2,N,5,7] x) => (int64[] y, int64[] z)", "y = Shape<start=-3, end=-1>(x) z = Shape<start=2>(x)"
        )
    )


@pytest.mark.parametrize(
    "op", ["Tanh", "Sigmoid", "Softmax", "LogSoftmax", "Gelu", 'Gelu<approximate="tanh">', "Softplus", "Mish", "Elu"]
)
def test_large_magnitudes(op, device):
    x = np.array([[-1e4, -100, -20, -3, -1e-3, 0, 1e-3, 0.5, 3, 20, 100] * 2], np.float32)
    checked(make_model("(float[1,22] x) => (float[] y)", f"y = {op}(x)", 20), {"x": x}, 1e-7, device)


def test_activations_are_accurate_at_every_value(device):
    x = np.float32([*np.linspace(-86, 90, 40001), -200, -3e38, 3e38])
    source = make_model("(float[N] x) => (float[] y, float[] z)", "y = Sigmoid(x) z = Gelu(x)", 20)
    outputs, exact = netconv.Session(convert(source), device=device.index).run({"x": x}), torch.tensor(x).double()
    np.testing.assert_allclose(outputs["y"], exact.sigmoid(), rtol=1e-6, atol=1e-45)
    assert (abs(outputs["z"] - (exact * torch.special.ndtr(exact)).numpy()) <= 5e-7 * abs(x)).all()


@pytest.mark.parametrize(
    "layer", ["Relu(x)", "Tanh(x)", "Erf(x)", "Sigmoid(x)", "Gelu(x)", "Clip(x, low, high)", "Softmax(x)", "Exp(x)"]
)
def test_nan_is_not_swallowed(layer):
    session = netconv.Session(
        convert(make_model("(float[20] x) => (float[] y)", f"y = {layer}", 20, low=0.0, high=6.0))
    )
    assert np.isnan(session.run({"x": np.full(20, np.nan, np.float32)})["y"]).all()


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3)])
def test_scalars_and_empty_tensors(shape):
    model = make_model("(float[] x) => (float[] y, float[] z)", "y = Add(x, x) z = ReduceSum<keepdims=0>(y)")
    checked(model, {"x": np.ones(shape, np.float32)})


@pytest.mark.parametrize(
    "layer", ["Add(x, one)", "Div(x, three)", "Mod(x, three)", "ReduceMax(x)", "ArgMax(x)", "CumSum(x, zero)", "Abs(x)"]
)
def test_integers_above_2_to_the_24(layer):
    x = np.array([2**24 + 1, 2**40, 2**40 + 1, -(2**53) - 1])
    checked(make_model("(int64[4] x) => (int64[] y)", f"y = {layer}", one=1, three=3, zero=0), {"x": x})


def test_integer_division_by_zero_does_not_end_the_process():
    session = netconv.Session(convert(make_model("(int32[2] x, int32[2] d) => (int32[] y)", "y = Div(x, d)")))
    inputs = {"x": np.array([7, -(2**31)], np.int32), "d": np.array([0, -1], np.int32)}
    assert session.run(inputs)["y"].tolist() == [0, -(2**31)]


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bhid,bhjd->bhij", [(2, 3, 4, 5), (2, 3, 6, 5)]),
        ("...ij,...jk", [(2, 1, 3, 4), (1, 5, 4, 2)]),
        ("ij,jk,kl->li", [(2, 3), (3, 4), (4, 5)]),
        ("iij,k->jk", [(3, 3, 2), (4,)]),
        ("bchw,bnc->bnhw", [(2, 5, 3, 4), (2, 1, 5)]),
    ],
)
def test_einsum(equation, shapes):
    names = "abc"[: len(shapes)]
    signature = ", ".join(f"float{list(shape)} {name}" for name, shape in zip(names, shapes, strict=True))
    checked(make_model(f"({signature}) => (float[] y)", f'y = Einsum<equation="{equation}">({", ".join(names)})'))


@pytest.mark.parametrize(
    ("op", "gates", "options"),
    [
        ("LSTM", 4, ""),
        ("LSTM", 4, ", clip=0.7, input_forget=1"),
        ("GRU", 3, ""),
        ("GRU", 3, ", linear_before_reset=1"),
        ("RNN", 1, ', activations=["LeakyRelu", "Affine"], activation_alpha=[0.2, 0.5], activation_beta=[0.1, 0.1]'),
    ],
)
def test_bidirectional_recurrence_with_lengths(op, gates, options):
    extra = ", h, p" * (op == "LSTM")
    body = f'y, z = {op}<hidden_size=5, direction="bidirectional"{options}>(x, w, r, b, lengths, h{extra})'
    weights = {"w": (2, 5 * gates, 4), "r": (2, 5 * gates, 5), "b": (2, 10 * gates), "h": (2, 3, 5), "p": (2, 15)}
    lengths = np.array([6, 1, 4], np.int32)
    checked(make_model("(float[6,3,4] x) => (float[] y, float[] z)", body, lengths=lengths, **weights), tolerance=1e-4)


def test_a_long_integer_product_is_exact():
    random = np.random.default_rng(0)
    x, w = random.integers(200, 256, (3, 3000), np.uint8), random.integers(200, 256, (3000, 5), np.uint8)
    checked(
        make_model(
            "(uint8[3,3000] x) => (int32[] y)", "y = MatMulInteger(x, w, zero)", w=w, zero=np.array(3, np.uint8)
        ),
        {"x": x},
    )


def test_float16_keeps_the_fast_kernels():
    w = np.random.default_rng(0).standard_normal((4, 3, 3, 3)).astype(np.float16)
    model = make_model("(float16[2,3,5,7] x) => (float16[] y)", "c = Conv(x, w) y = Relu(c)", w=w)
    assert (
        "conv_plain"
        not in scheduled(checked(model, tolerance=2e-3), random_feeds(model), kernel_family="cpu")["c"].kernel
    )


def test_views_launch_nothing():
    body = "a = Neg(x) t = Transpose<perm=[0,2,1,3]>(a) s = Gather<axis=1>(t, one) u = Unsqueeze(s, axes) y = Abs(u)"
    model = make_model(IMAGE, body, one=1, axes=[0])
    assert [name for name, layer in scheduled(checked(model), random_feeds(model)).items() if layer.launches] == [
        "a",
        "y",
    ]


@pytest.mark.parametrize("layer", ["Softmax(x)", "LayerNormalization(x, g, b)"])
def test_one_launch(layer):
    model = make_model(IMAGE, f"y = {layer}", g=(7,), b=(7,))
    assert sum(len(each.launches) for each in scheduled(checked(model), random_feeds(model)).values()) == 1


@pytest.mark.parametrize("index", [3, -4, 2**32])
@pytest.mark.parametrize(
    "layer",
    ["Gather(x, i)", "GatherElements(x, i)", "GatherND(x, i)", "ScatterElements(x, i, u)", "ScatterND(x, i, v)"],
)
def test_an_index_out_of_range_fails_the_run_and_not_the_session(layer, index):
    model = make_model("(float[3,2] x, int64[1,1] i) => (float[] y)", f"y = {layer}", u=(1, 1), v=(1, 2))
    session, x = netconv.Session(convert(model)), random_feeds(model)["x"]
    with pytest.raises(NetconvError, match=r"Layer 'y'.*out of range"):
        session.run({"x": x, "i": np.array([[index]])})
    assert_agrees(session, model, {"x": x, "i": np.array([[-3]])})


def test_an_input_that_decides_a_shape_is_bound_by_value():
    model = make_model("(float[12] x, int64[2] t) => (float[] y)", "r = Reshape(x, t) y = Softmax(r)")
    session = netconv.Session(convert(model))
    for target in ([3, 4], [2, -1], [3, 4]):
        assert_agrees(session, model, {"x": random_feeds(model)["x"], "t": np.array(target)})


def test_if_follows_the_shapes():
    body = """i = Identity(x) s = Shape<end=1>(i) c = Equal(s, one)
              y = If(c) <then_branch = a () => (float[] p) { k = Constant<value=float[2]{2,3}>() p = Mul(i, k) },
                         else_branch = b () => (float[] q) <float[2] k = {5,7}> {
                             d = Greater(s, two)
                             q = If(d) <then_branch = e () => (float[] r) { r = Add(i, k) },
                                        else_branch = f () => (float[] t) { t = Identity(w) }> }>"""
    model = make_model("(float[N,2] x) => (float[] y)", body, one=[1], two=[2], w=(2, 2))
    session = netconv.Session(convert(model))
    for batch in (1, 2, 3, 1):
        assert_agrees(session, model, random_feeds(model, N=batch))


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        ("y = Cast<to=8>(r)", "Cast on strings: 'y'"),
        (
            "y = Loop(count, always, r) <body = g (int64 i, bool go, float[2,2] v) => (bool on, float[2,2] u) "
            "{ on = Identity(go) u = acme.Magic(v) }>",
            "acme.Magic, which is not a standard ONNX operator.*: 'y'",
        ),
    ],
)
def test_a_tail_that_cannot_run_is_refused_with_a_cut_that_works(tail, reason):
    model = make_model("(float[2,2] x) => (float[] y)", f"r = Relu(x) {tail}", count=3, always=True)
    model.graph.output[0].CopyFrom(onnx.helper.make_empty_tensor_value_info("y"))
    with pytest.raises(NetconvError, match=f"(?s){reason}.*--outputs r\\b"):
        netconv.Session(convert(model))
    x = random_feeds(model)["x"]
    assert_close(netconv.Session(convert(model, outputs=["r"])).run({"x": x})["r"], np.maximum(x, 0))


@pytest.mark.parametrize(
    "layer",
    [
        'Resize(k, "", scales)',
        'MaxPool<kernel_shape=[2,2], strides=[2,2], auto_pad="SAME_LOWER">(k)',
        'MaxPool<kernel_shape=[3,3], auto_pad="SAME_UPPER", pads=[0,0,0,0]>(k)',
        'ConvTranspose<strides=[2,2], auto_pad="SAME_LOWER", output_padding=[1,1]>(k, w)',
        "Squeeze(k, nothing)",
    ],
)
def test_where_the_onnx_package_differs_from_the_engines(layer):
    weights = {"k": (1, 1, 5, 10), "w": (1, 1, 3, 3), "scales": [1, 1, 1.5, 0.7], "nothing": np.zeros(0, np.int64)}
    checked(make_model("(float[1] x) => (float[] y)", f"c = {layer} y = Add(c, x)", **weights))


def test_integer_results_that_float32_or_their_own_type_would_spoil():
    model = make_model("(int32[3] x) => (int32[] y, int32[] z)", "y = Pow(x, one) z = ReduceMean(x)", one=1.0)
    checked(model, {"x": np.full(3, 2**30 + 1, np.int32)})


def test_resize_multiplies_by_its_scale_in_float32():
    """As ONNX Runtime does. In float64, as ONNX's shape inference has it, the product is just under 23."""
    model = make_model("(float[1,1,1,10] x) => (float[] y)", 'y = Resize(x, "", scales)', scales=[1.0, 1.0, 1.0, 2.3])
    assert netconv.Session(checked(model)).run(random_feeds(model))["y"].shape == (1, 1, 1, 23)


def test_an_old_float16_clip():
    checked(make_model("(float16[20] x) => (float16[] y)", "y = Clip<min=0.0, max=1.0>(x)", 10))


@pytest.mark.parametrize(("op", "expected"), [("MaxPool", [-1, -3]), ("AveragePool", [-1.5, -3.5])])
def test_a_pool_s_only_window_may_overhang_by_less_than_its_stride(op, expected):
    model = make_model("(float[1,1,1,4] x) => (float[] y)", f"y = {op}<kernel_shape=[2,2], strides=[2,2]>(x)")
    feeds = {"x": np.float32([[[[-1, -2, -3, -4]]]])}
    assert netconv.Session(checked(model, feeds)).run(feeds)["y"].tolist() == [[[expected]]]


def test_an_overhanging_window_that_counts_the_padding_is_refused():
    body = "y = AveragePool<kernel_shape=[2,2], strides=[2,2], count_include_pad=1>(x)"
    with pytest.raises(netconv.NetconvError, match="disagree on the divisor"):
        checked(make_model("(float[1,1,1,4] x) => (float[] y)", body))
