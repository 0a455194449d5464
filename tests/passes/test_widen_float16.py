"""Float16 sources: they fold and fuse as float32 ones do, and keep the rounding that a graph can rely on."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import netconv
from netconv.analysis.binding import Binder
from netconv.kernels.core.target import target_for
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.schedule import make_schedule
from netconv.runtime.compiler.selection import KernelSelector
from netconv.runtime.engine import first_settings, resolved_options
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.options import RuntimeOptions
from tests.support.control_graphs import ControlGraph
from tests.support.float16 import all_in_float16, half_feeds, half_weights, in_float16, without_casts
from tests.support.gpus import GPUS
from tests.support.graphs import (
    assert_agrees,
    assert_close,
    checked,
    convert,
    decisions,
    make_model,
    norm_weights,
    operators,
    random_feeds,
    run_onnxruntime,
    scheduled,
)
from tests.support.plans import assert_all_agree, compiled
from tests.support.random_graphs import RandomGraph
from tests.support.seeds import seeds
from tests.support.small_decoder import PAIRS, empty_caches, small_decoder, step_feeds

RANDOM = np.random.default_rng(0)
TOLERANCE = 5e-3


def halves(*shape, scale=0.2):
    return np.asarray(scale * RANDOM.standard_normal(shape), np.float16)


def mobile_block():
    body = """e = Conv(x, expanding) n = BatchNormalization(e, gamma, beta, mean, variance) r = Relu(n)
        d = Conv<group=64, pads=[1,1,1,1]>(r, depthwise) s = Add(d, three) c = Clip(s, zero, six) m = Mul(d, c)
        h = Mul(m, sixth) p = Conv(h, projecting) y = Add(p, x)"""
    shapes = {"expanding": (64, 32, 1, 1), "depthwise": (64, 1, 3, 3), "projecting": (32, 64, 1, 1)}
    weights = {name: np.float32(0.2 * RANDOM.standard_normal(shape)) for name, shape in shapes.items()}
    numbers = {"three": 3.0, "zero": 0.0, "six": 6.0, "sixth": 1 / 6}
    return make_model("(float[1,32,8,8] x) => (float[1,32,8,8] y)", body, **weights, **numbers, **norm_weights(64))


BLOCK = mobile_block()


def exported(converted, folder):
    netconv.save(converted, folder / "out.onnx")
    return onnx.load(folder / "out.onnx")


def stored_types(converted, feeds, **options):
    layers = scheduled(converted, feeds, **options)
    return {name: layer.tasks[-1].problem.output.view.dtype.name for name, layer in layers.items() if layer.tasks}


@pytest.mark.parametrize("keep_io_types", [False, True])
def test_a_mobile_block_folds_and_fuses_as_in_float32(keep_io_types, tmp_path):
    model = in_float16(BLOCK, keep_io_types=keep_io_types)
    feeds = random_feeds(model)
    converted = checked(model, feeds, TOLERANCE)
    (whole,) = operators(convert(BLOCK))
    assert "HardSwish" in whole
    assert operators(converted) == ([whole] if keep_io_types else ["Cast", f"{whole}+Cast"])
    assert half_weights(converted) == {"expanding", "projecting"}
    assert not any(layer.tasks for layer in scheduled(converted, feeds).values() if layer.work.type == "Cast")
    written = exported(converted, tmp_path)
    assert {tensor.data_type for tensor in written.graph.initializer} == {onnx.TensorProto.FLOAT16}
    types = [node.op_type for node in written.graph.node]
    assert (types.count("Cast"), types.count("BatchNormalization")) == (2 * keep_io_types, 0)
    assert_close(run_onnxruntime(written, feeds)["y"], run_onnxruntime(model, feeds)["y"], TOLERANCE)


def test_a_layer_is_switched_off():
    converted = checked(in_float16(BLOCK), tolerance=TOLERANCE, disable_pass="widen-float16=p")
    (layer,) = (node for node in converted.graph.nodes if node.name == "p")
    assert {tensor.dtype.name for tensor in layer.inputs + layer.outputs} == {"float16"}


def products(rows=8, width=64):
    body = "a = MatMul(x, u) b = MatMul(a, v) c = MatMul(b, w) y = MatMul(c, u)"
    weights = {name: np.float32(halves(width, width)) for name in "uvw"}
    return make_model(f"(float[{rows},{width}] x) => (float[{rows},{width}] y)", body, **weights)


def test_half_storage_is_the_default_where_the_source_has_float16():
    model = in_float16(products(), node_block_list=["b"])
    converted, feeds = checked(model, tolerance=TOLERANCE), random_feeds(model)
    assert stored_types(converted, feeds) == {"a": "float16", "b": "float32", "c": "float16", "y": "float16"}
    assert stored_types(converted, feeds, precision="fp32")["a"] == "float32"
    assert netconv.validate(model, precision="fp32").tolerance == 3e-2


@pytest.mark.parametrize(("gpu", "suffix"), [("Intel HD 630", "_half"), ("NVIDIA A100", "_tensor")])
def test_a_gpu_gets_the_kernels_of_precision_fp16(gpu, suffix):
    def kernels(model, precision):
        converted = convert(model)
        options = resolved_options(converted, RuntimeOptions(precision=precision))
        settings = first_settings(converted, KernelSelector(target_for(GPUS[gpu], "gpu")), options)
        schedule = make_schedule(converted, Binder(converted, LOWERINGS).bind({}), settings.selector, settings.half)
        return [task.choice.candidate.variant.name for task in schedule.tasks]

    model = products(rows=1024, width=256)
    ours, wanted = kernels(in_float16(model), None), kernels(model, "fp16")
    assert len(ours) == len(wanted)
    assert ours[1:] == wanted[1:]  # the first layer reads the input, whose type differs
    assert all(name.endswith(suffix) for name in ours[1:])


def test_a_plan_takes_the_model_s_precision(tmp_path):
    model = in_float16(products())
    path = compiled(model, tmp_path)
    assert_all_agree(path, model, [random_feeds(model)], tolerance=TOLERANCE)
    assert netconv.validate(path).ran.precision == "fp16"


def test_a_planted_fault_is_found_at_its_layer(tmp_path):
    onnx.save(in_float16(products()), tmp_path / "m.onnx")
    converted = netconv.convert(tmp_path / "m.onnx")
    (weights,) = (tensor for tensor in converted.tensors() if tensor.name == "v")
    weights.values = 1.5 * weights.values
    layers = netconv.validate(converted, per_layer=True).layers
    assert [layer.name for layer in layers if not layer.isolated.passed] == ["b"]


def test_a_decoder_fuses_attention_and_appends_to_float16_caches_in_place():
    whole = small_decoder(vocabulary=4096, width=64)
    model = in_float16(whole)
    converted = convert(model)
    assert without_casts(converted) == without_casts(convert(whole))
    assert half_weights(converted) == {"table", "wq", "wk", "wv"}
    session, caches = netconv.Session(converted, state=PAIRS), half_feeds(empty_caches(width=64))
    for new, past in ((3, 0), (1, 3), (1, 4)):
        expected = run_onnxruntime(model, step_feeds(new, past) | caches)
        assert_close(session.run(step_feeds(new, past))["logits"], expected["logits"], TOLERANCE)
        caches = {name: expected[output] for name, output in PAIRS.items()}
    with inspecting(session) as inspector:
        (segment,) = inspector.plan().segments
    assert {output.aliases for output in segment.specializations[-1].outputs} >= PAIRS.keys()


def test_a_norm_in_float32_between_casts_is_one_kernel(tmp_path):
    body = """h = Relu(x) wide = Cast<to=1>(h) s = Mul(wide, wide) m = ReduceMean<axes=[-1]>(s) e = Add(m, epsilon)
        r = Sqrt(e) n = Div(wide, r) narrow = Cast<to=10>(n) g = Mul(narrow, gains) y = MatMul(g, w)"""
    model = make_model("(float16[2,64] x) => (float16[2,64] y)", body, epsilon=1e-6, gains=halves(64), w=halves(64, 64))
    feeds = {"x": halves(2, 64, scale=1e3)}  # whose squares overflow half
    converted = checked(model, feeds, TOLERANCE)
    assert "Mul+ReduceMean+Add+Sqrt+Div+Mul" in operators(converted)
    inferred = onnx.shape_inference.infer_shapes(exported(converted, tmp_path)).graph.value_info
    types = {info.name: info.type.tensor_type.elem_type for info in inferred}
    assert (types["s"], types["g"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


@pytest.mark.parametrize("between", ["Identity(h)", "Transpose<perm=[1,0]>(h)"])
def test_a_cast_to_float16_and_back_rounds_and_overflows(between):
    body = f"a = Neg(x) h = Cast<to=10>(a) v = {between} w = Cast<to=1>(v) y = Neg(w)"
    x = np.float32([[1.0001, 1e6], [1e6, 1e-9]])
    actual = netconv.Session(convert(make_model("(float[2,2] x) => (y)", body))).run({"x": x})["y"]
    np.testing.assert_array_equal(actual, [[1, np.inf], [np.inf, 0]])


def test_outputs_and_layers_that_jump_see_rounded_values():
    body = "y = Mul(x, x) overflows = IsInf(y) same = Equal(y, near) whole = Cast<to=7>(y) low = Floor(y)"
    x = np.float16([300, 1.001, 45.8, 3.316])
    with np.errstate(over="ignore"):
        y = x * x
    model = make_model("(float16[4] x) => (y, overflows, same, whole, low)", body, opset=20, near=y)
    converted = convert(model)
    outputs = netconv.Session(converted).run({"x": x})
    for name, expected in {"y": y, "overflows": np.isinf(y), "same": y == y, "low": np.floor(y)}.items():
        np.testing.assert_array_equal(outputs[name], expected)
    np.testing.assert_array_equal(outputs["whole"][1:], y[1:].astype(np.int64))
    assert len(decisions(converted, "widen-float16", "declined")) == 3


@pytest.mark.parametrize(
    "end",
    [
        "f = Cast<to=1>(m) y = Floor(f)",
        "f = Cast<to=1>(m) t = Transpose(f) y = Cast<to=7>(t)",
        "h = OneHot(m, depth, values) y = ArgMax<axis=1, keepdims=0>(h)",
    ],
)
def test_a_jump_sees_rounded_values_behind_a_cast_too(end):
    weights = {"tenth": np.array(0.1, np.float16), "depth": 8, "values": [0.0, 1.0]}
    model = make_model("(float16[3] x) => (y)", f"m = Mul(x, tenth) {end}", **weights)
    x = np.float16([10, 30, 60])  # in float32, each product is just below a whole number
    np.testing.assert_array_equal(netconv.Session(convert(model)).run({"x": x})["y"], [1, 3, 6])


def test_masks_of_the_lowest_half_need_no_second_run():
    body = """q = MatMul(x, w) t = Transpose<perm=[1,0]>(q) s = MatMul(q, t) masked = Add(s, mask)
        twice = Add(masked, mask) p = Softmax(twice) y = MatMul(p, q)"""
    model = make_model("(float16[6,64] x, float16[6,6] mask) => (y)", body, w=halves(64, 64))
    converted = convert(model)
    assert "MatMul+Add+Add+Softmax+MatMul" in without_casts(converted)
    session = netconv.Session(converted)
    assert_agrees(session, model, {"x": halves(6, 64), "mask": np.float16(-65504 * np.tri(6, k=-1).T)}, TOLERANCE)
    assert not session.widened


def test_a_folded_weight_that_overflows_half_stays_float32(tmp_path):
    weights = {"w": halves(64, 64, scale=500), "gains": halves(64, scale=500)}
    model = make_model("(float16[2,64] x) => (float16[2,64] y)", "p = MatMul(x, w) y = Mul(p, gains)", **weights)
    feeds = {"x": halves(2, 64, scale=1e-3)}
    converted = checked(model, feeds, TOLERANCE)
    assert len(decisions(converted, "restore-half", "declined")) == 1
    expected = run_onnxruntime(model, feeds)["y"]
    assert_close(run_onnxruntime(exported(converted, tmp_path), feeds)["y"], expected, TOLERANCE)


def test_weights_that_two_branches_share_are_stored_once(tmp_path):
    body = """y = If(c) <then_branch = a () => (float16[2,64] p) { t = MatMul(x, w) p = Relu(t) },
        else_branch = b () => (float16[2,64] q) { u = MatMul(x, w) q = Add(u, bias) }>"""
    model = make_model("(float16[2,64] x, bool c) => (float16[2,64] y)", body, w=halves(64, 64), bias=halves(64))
    converted = convert(model)
    assert without_casts(converted) == ["Gemm", "If", "MatMul+Relu"]
    assert {name for name, values in converted.constants().items() if values.size > 64} == {"w"}
    assert half_weights(converted) == {"w"}
    written = exported(converted, tmp_path)
    assert "Cast" not in onnx.printer.to_text(written)
    for condition in (True, False):
        feeds = random_feeds(model) | {"c": np.array(condition)}
        assert_agrees(netconv.Session(converted), model, feeds, TOLERANCE)
        assert_close(run_onnxruntime(written, feeds)["y"], run_onnxruntime(model, feeds)["y"], TOLERANCE)


def test_quantized_layers_between_float16_sum_integers(tmp_path):
    body = """r = Relu(x) q = QuantizeLinear(r, scale, zero) d = DequantizeLinear(q, scale, zero)
        f = DequantizeLinear(w, small) p = MatMul(d, f) o = QuantizeLinear(p, scale, zero)
        y = DequantizeLinear(o, scale, zero)"""
    x, w = RANDOM.integers(-60, 60, (4, 64)), RANDOM.integers(-9, 9, (64, 32)).astype(np.int8)
    numbers = {"scale": np.array(1 / 16, np.float16), "small": np.array(2**-7, np.float16), "zero": np.array(128, "u1")}
    converted = convert(make_model("(float16[4,64] x) => (float16[4,32] y)", body, opset=21, w=w, **numbers))
    feeds = {"x": np.float16(x / 16)}
    expected = np.float16(np.rint(np.maximum(x, 0) @ w / 128) / 16)
    np.testing.assert_array_equal(netconv.Session(converted).run(feeds)["y"], expected)
    assert scheduled(converted, feeds)["p"].tasks[0].problem.a.dtype.kind in "iu"
    assert_close(run_onnxruntime(exported(converted, tmp_path), feeds)["y"], expected, 2e-2)


def test_four_bit_weights_with_float16_scales_stay_quantized():
    body = "p = com.microsoft.MatMulNBits<K=512, N=128, bits=4, block_size=32>(x, w, scales) y = Relu(p)"
    weights = {"w": RANDOM.integers(0, 256, (128, 16, 16), np.uint8), "scales": halves(128 * 16)}
    model = make_model("(float16[1,512] x) => (float16[1,128] y)", body, **weights)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    converted = checked(model, tolerance=TOLERANCE)
    (layer,) = without_casts(converted)
    assert layer == "DequantizeLinear+MatMul+Relu"
    assert len(half_weights(converted)) == 1


def test_a_float16_source_is_quantized_as_a_float32_one_and_its_scales_are_not_rounded(tmp_path):
    model = in_float16(BLOCK)
    samples = [random_feeds(model, seed) for seed in range(8)]
    converted = convert(model, quantize="int8", calibration=samples)
    assert converted.layers_rewritten_by("quantize")
    written = exported(converted, tmp_path)
    types = {tensor.name: tensor.data_type for tensor in written.graph.initializer}
    scales = {types[node.input[1]] for node in written.graph.node if node.op_type.endswith("Linear")}
    assert scales == {onnx.TensorProto.FLOAT}
    assert [node.op_type for node in written.graph.node].count("Cast") <= 2 + len(half_weights(converted))
    expected = run_onnxruntime(model, samples[0])["y"]
    assert_close(run_onnxruntime(written, samples[0])["y"], expected, 5e-2)
    assert_close(netconv.Session(converted).run(samples[0])["y"], expected, 5e-2)


def assert_near_float32(outputs, whole, model, feeds):
    """Each output must be about as near to the float32 model's as ONNX Runtime's float16 result is."""
    exact, theirs = run_onnxruntime(whole, feeds), run_onnxruntime(model, half_feeds(feeds))
    for name, expected in exact.items():
        assert (outputs[name].shape, outputs[name].dtype) == (theirs[name].shape, theirs[name].dtype)
        allowed = 1e-2 * np.abs(expected).max(initial=0) + 4 * np.abs(theirs[name] - expected).max(initial=0)
        assert np.abs(outputs[name] - expected).max(initial=0) <= allowed, name


@pytest.mark.parametrize("saturate", [0, 1])
def test_a_cast_keeps_its_way_of_overflowing(saturate, tmp_path):
    body = f"n = Neg(x) y = CastLike<saturate={saturate}>(n, like)"
    model = make_model("(float16[1] x, float8e4m3fn[1] like) => (float8e4m3fn[1] y)", body, opset=21)
    like = np.zeros(1, onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN))
    (found,) = ReferenceEvaluator(exported(convert(model), tmp_path)).run(None, {"x": np.float16([1e4]), "like": like})
    np.testing.assert_equal(found.astype(np.float32), [-448 if saturate else np.nan])


@pytest.mark.parametrize("seed", seeds(3, 100))
def test_random_graphs(seed, tmp_path):
    graph = RandomGraph(seed)
    whole = graph.model()
    model = in_float16(whole)
    converted, feeds = convert(model), half_feeds(graph.feeds)
    assert_near_float32(netconv.Session(converted).run(feeds), whole, model, graph.feeds)
    assert_near_float32(run_onnxruntime(exported(converted, tmp_path), feeds), whole, model, graph.feeds)


@pytest.mark.parametrize("seed", seeds(1, 40))
def test_random_loops_and_branches(seed, tmp_path):
    graph = ControlGraph(seed)
    converted, feeds = convert(all_in_float16(graph.model)), graph.feeds(6, 9)
    # ONNX Runtime refuses many nested float16 graphs, so the exported one runs here, as it is.
    for model in (converted, convert(exported(converted, tmp_path), passes=[])):
        outputs = netconv.Session(model).run(half_feeds(feeds))
        for name, expected in half_feeds(run_onnxruntime(graph.model, feeds)).items():
            assert_close(outputs[name], expected, 3e-2)
