"""`convert --quantize int8`: what it writes, how close that is, and its decisions. ONNX Runtime runs the files."""

import tracemalloc

import numpy as np
import onnx
import onnxruntime
import pytest
from PIL import Image

import netconv
from netconv import NetconvError
from netconv.formats.onnx.message import to_onnx
from netconv.peers.openvino import openvino_runner
from netconv.workflows.calibration import workflow as calibration
from tests.support.graphs import decisions, make_model, random_feeds, run_onnxruntime, scheduled
from tests.support.random_networks import RandomNetwork
from tests.support.seeds import seeds

NORMAL = np.random.default_rng(0).standard_normal


def normal(*shape):
    return np.float32(NORMAL(shape))


def quantized(model, samples, **options):
    return netconv.convert(model, quantize="int8", calibration=[samples], **options)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def error_of(converted, model, x):
    expected, found = (run_onnxruntime(each, {"x": x}) for each in (model, to_onnx(converted)))
    return max(distance(found[name], expected[name]) for name in expected)


def run_optimized(path, feeds):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or it saturates without VNNI
    return onnxruntime.InferenceSession(path, options).run(None, feeds)


def save_items(folder, items):
    folder.mkdir()
    for number, item in enumerate(items):
        np.save(folder / f"{number:04}.npy", item)
    return folder


@pytest.mark.parametrize("seed", seeds(4, 150))
def test_a_random_network_stays_close_in_every_engine(seed, tmp_path):
    network = RandomNetwork(seed)
    samples, x = network.inputs(64), network.inputs(16)
    expected = run_onnxruntime(network.model, {"x": x}).values()
    netconv.save(quantized(network.model, samples, opset="source"), path := tmp_path / "q.onnx")
    onnx.checker.check_model(proto := onnx.load(path), full_check=True)
    rounded = {node.output[0] for node in proto.graph.node if node.op_type == "QuantizeLinear"}
    assert {node.op_type for node in proto.graph.node if rounded.intersection(node.input)} == {"DequantizeLinear"}
    results = [run_onnxruntime(proto, {"x": x}).values(), openvino_runner(proto, {"x": x.shape})({"x": x})]
    if not network.shares_weights:  # on which ONNX Runtime's exact mode fails
        results.append(run_optimized(path, {"x": x}))
    for outputs in results:
        assert max(map(distance, outputs, expected)) < 0.08


@pytest.mark.parametrize("seed", seeds(4, 150))
def test_moving_and_folding_quantizers_changes_no_more_than_ties(seed):
    network = RandomNetwork(seed)
    samples, x = network.inputs(16), network.inputs(16)
    moved = quantized(network.model, samples, disable_pass="share-quantized")
    plain = quantized(network.model, samples, disable_pass="share-quantized,quantize-early,fold-quantize")
    for found, expected in zip(*(run_onnxruntime(to_onnx(m), {"x": x}).values() for m in (moved, plain)), strict=True):
        assert np.median(np.abs(found - expected)) < 1e-5 * np.abs(expected).max()


@pytest.mark.parametrize("seed", seeds(1, 25))
def test_every_quantized_layer_sums_integers(seed):
    network = RandomNetwork(seed)
    converted, x = quantized(network.model, network.inputs(64), disable_pass="keep-float"), network.inputs(4)
    layers = scheduled(converted, {"x": x}).values()
    products = [layer for layer in layers if layer.work.type in ("Conv", "Gemm") and layer.tasks]
    assert products
    assert all(any(task.choice.candidate.variant.name.endswith("_int8") for task in layer.tasks) for layer in products)
    expected = run_onnxruntime(to_onnx(converted), {"x": x})
    for name, found in netconv.Session(converted).run(x).items():
        assert distance(found, expected[name]) < 0.01


def test_a_residual_network_stores_no_float_between_its_groups():
    body = """a = Conv(x, wa) ra = Relu(a) p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(ra)
        b = Conv(p, wb) rb = Clip(b, zero, six) c = Conv(rb, wc) s = Add(c, p) rs = Relu(s)
        d = Conv(rs, wd) rd = Relu(d) j = Concat<axis=1>(rs, rd) y = Conv(j, we)"""
    shapes = {"wa": (8, 3, 1, 1), "we": (8, 16, 1, 1), **dict.fromkeys(["wb", "wc", "wd"], (8, 8, 1, 1))}
    model = make_model("(float[N,3,8,8] x) => (y)", body, zero=0.0, six=6.0, **shapes)
    converted = quantized(model, normal(32, 3, 8, 8), disable_pass="keep-float")
    assert [group[-1].outputs[0].dtype for group in converted.layers()][:-1] == [np.uint8] * 7
    assert not {"Relu", "Clip"} & {node.op for node in converted.graph.nodes}
    assert error_of(converted, model, normal(8, 3, 8, 8)) < 0.05


def unlike_channels():
    """A depthwise layer undoes the sizes of its channels, as one does after BatchNorm is folded into it."""
    sizes = np.float32(np.geomspace(0.01, 30, 16)).reshape(-1, 1, 1, 1)
    body = "a = Conv(x, wa) h = HardSwish(a) y = Conv<group=16>(h, wd)"
    return make_model("(float[N,8,6,6] x) => (y)", body, wa=normal(16, 8, 1, 1) * sizes, wd=normal(16, 1, 3, 3) / sizes)


def test_channels_of_unlike_sizes_each_keep_their_precision():
    model, x = unlike_channels(), normal(16, 8, 6, 6)
    converted = quantized(model, normal(64, 8, 6, 6), disable_pass="keep-float")
    found, expected = (run_onnxruntime(each, {"x": x})["y"] for each in (to_onnx(converted), model))
    assert max(distance(found[:, channel], expected[:, channel]) for channel in range(16)) < 0.1
    assert "factors up to" in decisions(converted, "quantize", "applied")[1].reason


def test_a_layer_that_integers_would_ruin_stays_in_float_unless_that_is_switched_off():
    """The second layer takes the small difference of two large channels."""
    common, own = normal(16, 8), 0.003 * normal(32, 8)
    weights = {"wa": (np.vstack([common, common]) + own).T, "wb": np.float32(np.vstack([np.eye(16), -np.eye(16)]))}
    model = make_model(
        "(float[N,8] x) => (y)", "a = MatMul(x, wa) b = MatMul(a, wb) y = MatMul(b, wc)", wc=(16, 400), **weights
    )
    samples, x = normal(200, 8), normal(50, 8)
    converted = quantized(model, samples)
    assert ("b",) in [made.layers for made in decisions(converted, "keep-float", "applied")]
    assert [made.layers for made in decisions(converted, "quantize", "applied")][-1] == ("y",)
    assert error_of(converted, model, x) < 0.05
    assert error_of(quantized(model, samples, disable_pass="keep-float=a,b"), model, x) > 0.3


def test_one_layer_can_be_left_as_it_is():
    converted = quantized(unlike_channels(), normal(16, 8, 6, 6), disable_pass=["quantize=y", "keep-float"])
    assert [made.layers for made in decisions(converted, "quantize", "disabled")] == [("y",)]
    assert [tensor.name for tensor in converted.graph.nodes[-1].inputs] == ["h", "wd"]


def test_small_values_that_round_to_zero_leave_no_offset():
    def inputs(count):
        rare = np.random.default_rng(count).random((count, 256)) < 0.02
        return np.float32(np.where(rare, 10, 0.015))

    model = make_model("(float[N,256] x) => (y)", "y = MatMul(x, w)", w=np.ones((256, 8), np.float32))
    converted, x = quantized(model, inputs(400), disable_pass="keep-float"), inputs(300)
    found = run_onnxruntime(to_onnx(converted), {"x": x})["y"]
    assert abs((found - x.sum(1, keepdims=True)).mean()) < 0.05 * 256 * 0.015


def test_a_stray_file_does_not_set_the_ranges():
    model, samples = make_model("(float[N,16] x) => (y)", "y = MatMul(x, w)", w=(16, 16)), normal(200, 16)
    samples[7] *= 255  # as a picture that was not scaled
    assert error_of(quantized(model, samples, disable_pass="keep-float"), model, normal(50, 16)) < 0.04


def test_a_dead_channel_keeps_its_bias_where_that_is_stored_as_an_integer(tmp_path):
    weights = normal(8, 4, 1, 1)
    weights[0] *= 1e-9
    body = "a = Conv(x, w, b) y = Conv(a, v)"
    model, x = (
        make_model("(float[N,4,5,5] x) => (y)", body, w=weights, b=np.float32([5] * 8), v=(4, 8, 1, 1)),
        normal(8, 4, 5, 5),
    )
    netconv.save(quantized(model, normal(32, 4, 5, 5), opset=21), tmp_path / "q.onnx")
    (found,) = run_optimized(tmp_path / "q.onnx", {"x": x})
    assert distance(found, run_onnxruntime(model, {"x": x})["y"]) < 0.02


def test_a_first_axis_that_is_time_is_not_cut_into_items():
    body = "a = MatMul(x, w) s = CumSum(a, first) y = MatMul(s, v)"
    model = make_model("(float[T,1,16] x) => (y)", body, w=(16, 16), v=(16, 16), first=np.array(0))
    converted = netconv.convert(model, quantize="int8", calibration=[normal(50, 1, 16) for _ in range(16)])
    assert len(decisions(converted, "quantize", "applied")) == 2
    assert error_of(converted, model, normal(50, 1, 16)) < 0.03


def test_a_graph_network_is_calibrated_on_whole_graphs():
    model = make_model("(float[N,16] x, float[N,N] a) => (y)", "m = MatMul(a, x) y = MatMul(m, w)", w=(16, 16))
    graphs = [{"x": normal(nodes, 16), "a": normal(nodes, nodes)} for nodes in range(3, 20)]
    converted = netconv.convert(model, quantize="int8", calibration=graphs)
    assert "no float32 constant" in decisions(converted, "quantize", "declined")[0].reason
    assert distance(*(run_onnxruntime(each, graphs[9])["y"] for each in (to_onnx(converted), model))) < 0.03


@pytest.mark.parametrize("end", ["l = Log(s) y = Add(c, l)", "y = Div(c, s)", "t = Add(s, s) l = Log(t) y = Add(c, l)"])
def test_no_layer_that_magnifies_small_values_reads_them_rounded(end):
    body = f"a = Conv(x, w) s = Softplus(a) c = Conv(s, v) {end}"
    model = make_model("(float[N,8,5,5] x) => (y)", body, w=(8, 8, 1, 1), v=(8, 8, 1, 1))
    assert error_of(quantized(model, normal(64, 8, 5, 5)), model, normal(8, 8, 5, 5)) < 0.05


@pytest.mark.parametrize("kind", ["mask", "units", "offset", "plain"])
def test_a_table_stays_float_if_bytes_would_lose_what_it_holds(kind):
    table = normal(128, 128)
    tables = {
        "mask": np.where(np.tri(128), table, -1e9),
        "units": table * np.resize([500, 0.1], 128),
        "offset": table + 300 * (np.arange(128) == 5),
        "plain": table,
    }
    model = make_model("(int64[N] ids) => (y)", "y = Gather(table, ids)", table=np.float32(tables[kind]))
    converted = netconv.convert(model, quantize_weights="int8")
    assert len(decisions(converted, "quantize-weights", "applied" if kind == "plain" else "declined")) == 1


def test_an_infinite_item_is_left_out_and_an_input_of_zeros_stays_in_float():
    model = make_model(
        "(float[N,8] x, float[N,8] h) => (y)", "a = MatMul(x, w) b = MatMul(h, v) y = Add(a, b)", w=(8, 8), v=(8, 8)
    )
    samples = normal(32, 8)
    samples[3, 0] = np.inf
    converted = quantized(model, {"x": samples, "h": np.zeros_like(samples)})
    assert [made.layers for made in decisions(converted, "quantize", "applied")] == [("a",)]
    assert "always zero" in decisions(converted, "quantize", "declined")[0].reason


@pytest.mark.parametrize(("width", "tolerance"), [("int4", 0.15), ("int8", 0.02)])
def test_narrow_weights_inside_a_branch_run_in_both_engines(width, tolerance, tmp_path):
    branches = "then_branch = a () => (p) { p = MatMul(x, w) }, else_branch = b () => (n) { n = Neg(x) }"
    model = make_model("(float[2,64] x, bool use) => (float[2,64] y)", f"y = If(use) <{branches}>", w=(64, 64))
    feeds = {"x": normal(2, 64), "use": np.array(True)}
    netconv.save(converted := netconv.convert(model, quantize_weights=width), tmp_path / "q.onnx")
    for found in (netconv.Session(converted).run(feeds)["y"], *run_optimized(tmp_path / "q.onnx", feeds)):
        assert 0 < distance(found, run_onnxruntime(model, feeds)["y"]) < tolerance


def decoder():
    signature = "(int64[B,T] ids, float[B,P,64] past) => (float[B,T,300] logits, float[B,Q,64] present)"
    body = """e = Gather(table, ids) k = MatMul(e, w) present = Concat<axis=1>(past, k)
        m = ReduceMean<axes=[1]>(present) h = Add(e, m) t = Transpose(table) logits = MatMul(h, t)"""
    return make_model(signature, body, table=(300, 64), w=normal(64, 64) / 8)


@pytest.mark.parametrize(("options", "tolerance"), [({"quantize": "int8"}, 0.03), ({"quantize_weights": "int4"}, 0.2)])
def test_a_decoder_is_calibrated_on_prompts_of_any_length_without_its_cache(options, tolerance, tmp_path):
    prompts = [np.random.default_rng(length).integers(300, size=length) for length in range(20, 60)]
    converted = netconv.convert(model := decoder(), calibration=save_items(tmp_path / "d", prompts), **options)
    assert all(values.dtype != np.float32 for values in converted.constants().values() if values.size > 1000)
    assert sum(values.size == 300 * 64 for values in converted.constants().values()) == 1
    feeds = {"ids": np.arange(40)[None], "past": np.zeros((1, 0, 64), np.float32)}
    found, expected = (run_onnxruntime(each, feeds)["logits"] for each in (to_onnx(converted), model))
    assert distance(found, expected) < tolerance


def test_a_folder_of_images_is_prepared_as_the_flags_say_and_the_model_records_them(tmp_path, cli):
    (tmp_path / "d" / "cats").mkdir(parents=True)
    pictures = np.random.default_rng(0).integers(256, size=(12, 6, 6, 3), dtype=np.uint8)
    for number, picture in enumerate(pictures):
        Image.fromarray(picture).save(tmp_path / "d" / "cats" / f"{number}.png")
    onnx.save(model := make_model("(float[4,3,6,6] x) => (y)", "y = Conv(x, w)", w=(8, 3, 3, 3)), tmp_path / "m.onnx")
    (tmp_path / "c.toml").write_text('quantize = "int8"\ncalibration = "d"\nmean = 0.5\nstd = [0.1, 0.2, 0.05]')
    flags = ["--quantize", "int8", "--calibration", tmp_path / "d", "--mean", "0.5", "--std", "0.1,0.2,0.05"]
    cli("convert", tmp_path / "m.onnx", *flags, "-o", tmp_path / "a.json")
    cli("convert", tmp_path / "m.onnx", "--config", tmp_path / "c.toml", "-o", tmp_path / "b.json")
    first, second = (netconv.load(tmp_path / name) for name in ("a.json", "b.json"))
    assert first.source.options == second.source.options
    assert (tmp_path / "a.h5").read_bytes() == (tmp_path / "b.h5").read_bytes()
    x = np.float32((pictures[:4] / 255 - 0.5) / [0.1, 0.2, 0.05]).transpose(0, 3, 1, 2)
    assert error_of(first, model, x) < 0.02


def test_memory_does_not_grow_with_the_files(tmp_path):
    model = make_model("(float[N,16,32,32] x) => (y)", "y = Conv(x, w)", w=(16, 16, 3, 3))
    peaks = []
    for count in (32, 32, 320):
        folder = save_items(tmp_path / str(len(peaks)), normal(count, 16, 32, 32))
        tracemalloc.start()
        netconv.convert(model, quantize="int8", calibration=folder)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < peaks[1] + 1e6  # the further files hold 19 MB


def test_blame_calibrates_once_and_finds_the_layer(tmp_path, cli, monkeypatch):
    weights = {
        "wa": np.float32(np.tile(np.eye(8), 2) + 1e-3 * normal(8, 16)),
        "wb": np.float32(np.vstack([np.eye(8), -np.eye(8)])),
    }
    model = make_model(
        "(float[N,8] x) => (y)", "r = MatMul(x, w) a = MatMul(r, wa) y = MatMul(a, wb)", w=(8, 8), **weights
    )
    onnx.save(model, tmp_path / "m.onnx")
    folder = save_items(tmp_path / "d", [normal(64, 8)])
    cli("convert", tmp_path / "m.onnx", "--quantize", "int8", "--calibration", folder, "--disable-pass", "keep-float")
    gather, calls = calibration.gather_statistics, []
    monkeypatch.setattr(calibration, "gather_statistics", lambda *given: calls.append(1) or gather(*given))
    report = cli(
        "validate",
        tmp_path / "m.json",
        "--input",
        folder / "0000.npy",
        "--tolerance",
        0.1,
        "--blame",
        "--json",
        status=1,
    )
    assert [each["layer"] for each in report.json["blame"]["rewrites"]] == ["a", "y"]
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int8"}, "needs sample inputs"),
        ({"enable_pass": "quantize"}, "needs sample inputs"),
        ({"calibration": "."}, "goes with --quantize or --quantize-weights"),
        ({"quantize": "int8", "calibration": "no such folder"}, "no such folder is none"),
        ({"quantize": "int8", "calibration": []}, "empty"),
        ({"quantize": "int8", "calibration": 5}, "folder or an iterable"),
        ({"quantize": "int8", "calibration": [normal(2, 9)]}, "Entry 0.*'x'"),
        ({"quantize": "int8", "calibration": [normal(2, 8) * np.nan]}, "NaN"),
        ({"quantize": "int8", "calibration": [normal(2, 8)], "mean": 0.5}, "apply to a folder of images"),
        ({"mean": 0.5}, "--mean goes with --calibration"),
        ({"quantize_weights": "int8", "keep_int8": "y"}, "goes with --quantize-weights int4"),
        ({"quantize_weights": "int4", "keep_int8": "z"}, "--keep-int8: no layer matches"),
    ],
)
def test_bad_options_get_one_clear_error(options, message):
    with pytest.raises(NetconvError, match=message):
        netconv.convert(make_model("(float[N,8] x) => (y)", "y = MatMul(x, w)", w=(8, 8)), **options)


def test_a_quantized_source_and_a_float_format_are_refused(small_network, tmp_path):
    x = normal(4, 3, 24, 24)
    with pytest.raises(NetconvError, match="quantized already"):
        quantized(small_network("QDQ"), x)
    with pytest.raises(NetconvError, match="Leave out --quantize,"):
        netconv.save(quantized(small_network(), x), tmp_path / "m.js")


def test_inspect_does_not_list_a_layer_as_folded_into_itself(cli, tmp_path):
    source = make_model("(float[4,64] x) => (y)", "y = MatMul(x, w)", w=(64, 32))
    onnx.save(source, tmp_path / "m.onnx")
    model = netconv.convert(tmp_path / "m.onnx", quantize="int8", calibration=[random_feeds(source)])
    netconv.save(model, tmp_path / "m.json")
    layers = {layer["name"]: layer for layer in cli("inspect", tmp_path / "m.json", "--json").json["layers"]}
    assert layers["y"]["fused"]
    assert layers["y"]["folded"] == []
