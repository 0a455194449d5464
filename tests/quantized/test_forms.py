"""Each way of writing a quantized model runs in integers, with its groups visible and switchable."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnxruntime.quantization import QuantType, quantize_dynamic

import netconv
from tests.quantized.conftest import images
from tests.support.graphs import (
    assert_close,
    checked,
    convert,
    decisions,
    make_model,
    operators,
    plan_facts,
    random_feeds,
    run_onnxruntime,
    scheduled,
)
from tests.support.quantized_models import with_narrow_weights

SLOW = pytest.mark.slow


def kernels(model, feeds, **options):
    return {name: layer.kernel for name, layer in scheduled(model, feeds, **options).items() if layer.tasks}


def assert_within_steps(ours, expected, steps):
    step = np.diff(np.unique(expected)).min()
    assert np.abs(ours - expected).max() <= (steps + 0.01) * step


@pytest.mark.parametrize(
    ("form", "signed", "per_channel", "family"),
    [
        ("QDQ", True, True, "cpu"),
        ("QOperator", False, False, "cpu"),
        *(
            pytest.param(form, signed, True, "gpu", marks=SLOW)
            for form, signed in (("QDQ", True), ("QOperator", False))
        ),
        *(
            pytest.param(form, signed, False, "cpu", marks=SLOW)
            for form, signed in (("QDQ", False), ("QOperator", True))
        ),
    ],
)
def test_a_network_runs_in_integers(form, signed, per_channel, family, small_network, device):
    # ONNX Runtime's integer kernels saturate on some processors, unless the weights have 7 bits.
    source, feeds = onnx.load(small_network(form, signed, per_channel, reduce_range=form == "QOperator")), images(1)
    model, options = convert(source), {"device": device.index, "kernel_family": family}
    expected = run_onnxruntime(source, feeds)["y"]
    assert_within_steps(netconv.Session(model, **options).run(feeds)["y"], expected, 2)
    launched = kernels(model, feeds, **options)
    assert sum("int8" in kernel for kernel in launched.values()) == 6
    assert len(launched) <= 12, launched
    assert list(model.placement.copied.values()) == [[]]


def test_each_group_has_its_switch(small_network):
    source, feeds = onnx.load(small_network("QDQ")), images(1)
    whole = convert(source)
    assert any(group.endswith("Conv+QuantizeLinear+DequantizeLinear+Add+QuantizeLinear") for group in operators(whole))
    switches = ["fuse-dequantize=pointwise", "fuse-residual=sum", "fuse-quantize=mix", "keep-quantized=concat"]
    model = convert(source, disable_pass=switches)
    for name in ("fuse-dequantize", "fuse-residual", "fuse-quantize", "keep-quantized"):
        assert decisions(whole, name, "applied")
        assert decisions(model, name, "disabled")
    launched = kernels(model, feeds)
    assert "int8" not in launched["pointwise"]
    assert {"sum", "mix_QuantizeLinear"} <= launched.keys()
    assert_within_steps(netconv.Session(model).run(feeds)["y"], run_onnxruntime(source, feeds)["y"], 2)


def test_inspect_names_a_group_after_its_convolution(small_network, cli):
    layers = {layer["name"]: layer for layer in cli("inspect", small_network("QDQ"), "--json").json["layers"]}
    assert layers["stem"]["type"] == "Conv"
    assert "x_DequantizeLinear" in layers["stem"]["fused"]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
def test_an_onnx_file_keeps_the_source_s_quantization(form, small_network, cli, tmp_path):
    cli("convert", source := small_network(form, signed=form == "QDQ"), "-o", tmp_path / "m.onnx")
    before, after = (sorted(n.op_type for n in onnx.load(path).graph.node) for path in (source, tmp_path / "m.onnx"))
    assert after == before


@pytest.mark.parametrize("weight_type", [QuantType.QUInt8, pytest.param(QuantType.QInt8, marks=SLOW)])
def test_dynamic_quantization_at_varied_lengths(weight_type, tmp_path):
    body = "h = MatMul(x, w) b = Add(h, bias) y = Relu(b)"
    onnx.save(make_model("(float[2,n,36] x) => (float[2,n,70] y)", body, w=(36, 70), bias=(70,)), tmp_path / "f.onnx")
    # With 7-bit weights, ONNX Runtime does not saturate.
    quantize_dynamic(
        tmp_path / "f.onnx", tmp_path / "q.onnx", per_channel=True, reduce_range=True, weight_type=weight_type
    )
    model = convert(source := onnx.load(tmp_path / "q.onnx"))
    session = netconv.Session(model)
    for feeds in [*(random_feeds(source, n=n) for n in (5, 9, 1, 40)), {"x": np.zeros((2, 3, 36), np.float32)}]:
        assert_close(session.run(feeds)["y"], run_onnxruntime(source, feeds)["y"])
    assert "MatMulInteger+Cast+Mul+Add+Relu" in operators(model)


@pytest.mark.parametrize(
    ("options", "family"),
    [({}, "cpu"), ({"is_symmetric": False, "block_size": 16}, "gpu"), pytest.param({"bits": 8}, "cpu", marks=SLOW)],
)
def test_narrow_weights_stay_narrow(options, family, device):
    source = with_narrow_weights(
        make_model("(float[n,264] x) => (float[n,300] y)", "y = MatMul(x, w)", w=(264, 300)), **options
    )
    assert [node.op_type for node in source.graph.node] == ["MatMulNBits"]
    model = convert(source)
    before = {name: values.copy() for name, values in model.constants().items()}
    session = netconv.Session(model, device=device.index, kernel_family=family)
    for feeds in (random_feeds(source, n=1), random_feeds(source, n=50)):
        assert_close(session.run(feeds)["y"], run_onnxruntime(source, feeds)["y"])
        views = [view for task in plan_facts(session, feeds).schedule.tasks for view in task.launches[-1].arguments]
        held = sum(view.storage.nbytes for view in views if getattr(view, "is_constant", False))
        assert held < 264 * 300 * (options.get("bits", 4) + 4) / 8
    for name, values in model.constants().items():
        np.testing.assert_array_equal(values.astype(np.float32), before[name].astype(np.float32))


def test_the_file_holds_two_4_bit_weights_in_a_byte(tmp_path):
    w = np.random.default_rng(0).integers(-8, 8, (999, 301)).astype(ml_dtypes.int4)
    body = "v = DequantizeLinear<axis=0, block_size=37>(w, s) y = MatMul(x, v)"
    model = checked(make_model("(float[2,999] x) => (float[2,301] y)", body, 21, w=w, s=(27, 301)))
    netconv.save(model, tmp_path / "m.json")
    assert (tmp_path / "m.h5").stat().st_size < 0.7 * w.size


def contrib(signature, body, **weights):
    model = make_model(signature, body, **weights)
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


U8 = {"p": np.uint8(117)[None].reshape(()), "s": 0.037, "t": 0.0071}
MICROSOFT = {
    "QLinearSoftmax<axis=1, opset=13>(x, s, p, t, p)": {},
    "QLinearSoftmax<axis=1, opset=11>(x, s, p, t, p)": {},
    "QLinearAdd(x, s, p, c, t, p, s)": {"c": np.arange(8, dtype=np.uint8)},
    "QLinearWhere(mask, x, s, p, c, t, p, s, p)": {"mask": np.arange(8) % 3 == 0, "c": np.arange(8, dtype=np.uint8)},
}


@pytest.mark.parametrize("layer", MICROSOFT)
def test_rarer_operators(layer):
    source = contrib("(uint8[2,5,8] x) => (uint8[2,5,8] y)", f"y = com.microsoft.{layer}", **U8, **MICROSOFT[layer])
    feeds = {"x": np.random.default_rng(0).integers(0, 256, (2, 5, 8), np.uint8)}
    ours = netconv.Session(convert(source)).run(feeds)["y"]
    assert np.abs(ours.astype(int) - run_onnxruntime(source, feeds)["y"]).max() <= 1


def test_fused_dynamic_products_and_blocked_tables():
    random = np.random.default_rng(0)
    body = """e = com.microsoft.GatherBlockQuantized<block_size=16>(table, i, scales)
        y = com.microsoft.DynamicQuantizeMatMul(e, w, t, p, bias)"""
    weights = {"table": random.integers(0, 256, (9, 16), np.uint8), "w": random.integers(0, 256, (32, 7), np.uint8)}
    source = contrib("(int64[3] i) => (float[3,7] y)", body, scales=(9, 2), bias=(7,), **weights, **U8)
    checked(source, {"i": np.array([8, 0, 3])})


@settings(max_examples=12)
@given(st.data())
def test_random_layers_between_quantizers_give_the_exact_values(data):
    """Scales that are powers of two leave no room for rounding, so even ties must go the same way."""
    random, dtype = (
        np.random.default_rng(data.draw(st.integers(0, 99))),
        data.draw(st.sampled_from([np.int8, np.uint8])),
    )
    layers = [
        "Conv<pads=[1,1,1,1]>({0}, v)", "Add({0}, {1})", "MaxPool<kernel_shape=[3,3], pads=[1,1,1,1]>({0})",
        "Relu({0})", "Mul({0}, {1})", "Transpose<perm=[0,1,3,2]>({0})", "Sub({1}, {0})",
    ]  # fmt: skip
    body, weights, made = "v = DequantizeLinear<axis=0>(w, ws) t0 = Identity(x)", {}, []
    for n, layer in enumerate([*data.draw(st.lists(st.sampled_from(layers), min_size=2, max_size=4)), None]):
        weights |= {f"s{n}": 2.0 ** -random.integers(3, 5), f"p{n}": np.array(random.choice([99, 100]), dtype)}
        body += f" q{n} = QuantizeLinear(t{n}, s{n}, p{n}) d{n} = DequantizeLinear(q{n}, s{n}, p{n})"
        made.append(f"d{n}")
        body += f" t{n + 1} = {layer.format(made[-1], random.choice(made))}" if layer else ""
    body += f" c = Concat<axis=1>({made[-1]}, {made[-2]}) y = QuantizeLinear(c, s0, p0)"
    weights |= {"w": random.integers(-9, 9, (8, 8, 3, 3), np.int8), "ws": np.float32(2.0 ** -random.integers(5, 7, 8))}
    checked(make_model(f"(float[1,8,5,5] x) => ({np.dtype(dtype)}[1,16,5,5] y)", body, **weights))


def test_a_cast_of_integer_sums_is_a_float_in_every_kernel():
    random, body = np.random.default_rng(0), "i = MatMulInteger(x, w) c = Cast<to=1>(i) y = Mul(c, c)"
    x, w = (random.integers(0, 256, shape, np.uint8) for shape in ((4, 32), (32, 8)))
    checked(make_model("(uint8[4,32] x, uint8[32,8] w) => (float[4,8] y)", body), {"x": x, "w": w})
    model = convert(make_model("(uint8[4,32] x) => (float[4,8] y)", body, w=w))
    (y,) = netconv.Session(model, kernels={"i": "gemm_plain_int8"}).run({"x": x}).values()
    assert_close(y, np.float32((x.astype(int) @ w) ** 2))


@pytest.mark.parametrize("weights", ["quantized = Identity(w)", "quantized = QuantizeLinear<axis=0>(f, ws, zeros)"])
def test_views_between_a_dequantizer_and_its_product(weights):
    body = f"""q = QuantizeLinear(x, s, p) d = DequantizeLinear(q, s, p) flat = Flatten(d)
        {weights} v = DequantizeLinear<axis=0>(quantized, ws) transposed = Transpose(v) y = MatMul(flat, transposed)"""
    w, zeros = np.random.default_rng(0).integers(-128, 128, (40, 36), np.int8), np.zeros(40, np.int8)
    source = make_model("(float[2,4,9] x) => (float[2,40] y)", body, w=w, f=(40, 36), ws=(40,), zeros=zeros, **U8)
    assert "int8" in kernels(checked(source), random_feeds(source))["y"]


def test_half_precision_keeps_a_computed_scale_wide(tmp_path):
    model = make_model(
        "(float[4,36] x) => (float[4,70] y)", "h = MatMul(x, v) y = MatMul(h, w)", v=(36, 36), w=(36, 70)
    )
    onnx.save(model, tmp_path / "f.onnx")
    quantize_dynamic(tmp_path / "f.onnx", tmp_path / "q.onnx", reduce_range=True)
    source, feeds = onnx.load(tmp_path / "q.onnx"), {"x": random_feeds(model)["x"] / 1e4}
    ours = netconv.Session(convert(source), precision="fp16").run(feeds)["y"]
    assert_close(ours, run_onnxruntime(source, feeds)["y"], 2e-2)
