"""`InferenceSession` beside ONNX Runtime's own."""

import queue
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

import netconv
import netconv.onnxruntime as ort
from netconv.runtime.device import threads
from tests.support.graphs import make_model, norm_weights
from tests.support.ort_sessions import NETCONV, affine, assert_outputs, assert_runs_alike, opened, reference, rows

CPU = "CPUExecutionProvider"
SEQUENCES = make_model(
    "(seq(float[?]) items, optional(float[2]) extra) => (seq(float[?]) longer, bool has)",
    "longer = SequenceInsert(items, last)\nhas = OptionalHasElement(extra)",
    last=(3,),
)
WITH_DEFAULT = make_model("(float[N, 4] x, float[4] b) => (float[N, 4] y)", "y = Add(x, b)", b=(4,))
STRINGS = make_model("(float[N, 4] x) => (string[N, 4] y)", "y = Cast<to = 8>(x)")


def described(session):
    lists = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
    meta = session.get_modelmeta()
    return [[str(each) for each in listed] for listed in lists], [
        getattr(meta, n) for n in vars(ort.ModelMetadata)["__annotations__"]
    ]


def with_metadata():
    model = affine()
    model.producer_name, model.domain, model.doc_string, model.model_version = "maker", "org", "text", 2**40
    onnx.helper.set_model_props(model, {"labels": "a\nü"})
    return model


@pytest.mark.parametrize(
    "model",
    [
        with_metadata(),
        SEQUENCES,
        WITH_DEFAULT,
        make_model("(float16[?, M, 3] x, double s) => (int64[?, ?] y, double[] t)", "y = NonZero(x)\nt = Neg(s)"),
        make_model("(uint8[] x, bool[N, 2] b) => (uint8[] y, bool[] c)", "y = Identity(x)\nc = Transpose(b)"),
    ],
)
def test_a_model_is_described_as_onnx_runtime_does(model):
    for _ in ("converted", "cached"):
        assert described(opened(model)) == described(reference(model))


def test_the_forms_of_a_model_and_of_a_call(tmp_path):
    model, feed = affine(), rows(2)
    onnx.save(model, path := tmp_path / "m.onnx")
    for source in (path, str(path), path.read_bytes()):
        session = ort.InferenceSession(source, providers=[CPU])
        assert session.get_providers()[0] == NETCONV
        for names in (None, [], ["z"], ["z", "y"]):
            assert_runs_alike(session, model, feed, names)
    for given in (
        feed["x"].tolist(),
        np.asfortranarray(feed["x"]),
        onnxruntime.OrtValue.ortvalue_from_numpy(feed["x"]),
    ):
        assert_runs_alike(session, model, {"x": given})
    answers = queue.Queue()
    session.run_async(["y"], feed, lambda *answer: answers.put(answer), "mine")
    outputs, *rest = answers.get(timeout=60)
    assert rest == ["mine", ""]
    assert_outputs(outputs, reference(model).run(["y"], feed))


def test_output_names_may_come_from_an_iterator():
    assert_outputs(opened(affine()).run(iter("zy"), rows(2)), reference(affine()).run(["z", "y"], rows(2)))


def test_a_scalar_input_takes_any_shape():
    model = make_model("(float[N, 4] x, float s) => (float[N, 4] y, float t)", "y = Mul(x, s)\nt = Neg(s)")
    for _ in ("converted", "cached"):
        session = opened(model)
        for shape in [(), (1,), (2, 1), ()]:
            assert_runs_alike(session, model, rows(2) | {"s": np.full(shape, 3, np.float32)})


@pytest.mark.parametrize("name", ["m", "m.json", "m.pt2"])
def test_a_file_is_onnx_whatever_its_suffix(name, tmp_path):
    (path := tmp_path / name).write_bytes(affine().SerializeToString())
    assert_runs_alike(opened(path), affine(), rows(2))


def test_onnx_runtimes_own_format_needs_the_fallback(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = path = str(tmp_path / "m.ort")
    reference(affine(), options)
    with pytest.raises(netconv.NetconvError, match=r"(?s)own format.*fallback=True"):
        opened(path)
    assert_runs_alike(opened(path, fallback=True), affine(), rows(2))


@pytest.mark.parametrize(("providers", "options"), [(CPU, None), ([CPU], []), ([CPU], [None]), ([], [{}])])
def test_loose_forms_of_providers_are_taken(providers, options, caplog):
    assert ort.InferenceSession(affine().SerializeToString(), None, providers, options).get_providers()[0] == NETCONV
    assert not caplog.messages


def test_the_rarer_questions_get_answers():
    def answers(session):
        lists = session.get_input_memory_infos(), session.get_output_memory_infos(), session.get_input_epdevices()
        hint = session.set_ep_dynamic_options({"ep.dynamic.workload_type": "Efficient"})
        return *map(len, lists), hint, session.get_tuning_results(), session.get_profiling_start_time_ns()

    assert answers(opened(affine())) == answers(reference(affine()))
    assert {"SessionOptions", "InferenceSession"} <= set(ort.__all__)


def test_sequences_and_optionals():
    items = [np.float32([1, 2]), np.float32([3])]
    for feed in ({"items": items}, {"items": items, "extra": items[0]}, {"items": items, "extra": None}):
        assert_runs_alike(opened(SEQUENCES), SEQUENCES, feed)


def test_an_initializer_can_be_overridden(caplog):
    session = opened(WITH_DEFAULT)
    for feed in (rows(2), rows(2) | {"b": np.float32([1, 2, 3, 4])}, rows(2)):
        assert_runs_alike(session, WITH_DEFAULT, feed)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("names", "feed"),
    [
        (None, {}),
        (None, rows(2) | {"other": np.zeros(1)}),
        (None, {"x": np.zeros((2, 4))}),
        (None, {"x": np.zeros((2, 5), np.float32)}),
        (None, {"x": np.zeros(4, np.float32)}),
        (["other"], rows(2)),
    ],
)
def test_a_bad_call_raises_onnx_runtimes_error(names, feed):
    with pytest.raises(Exception, match=r"(?i)input|output") as expected:
        reference(affine()).run(names, feed)
    with pytest.raises(expected.type) as raised:
        opened(affine()).run(names, feed)
    assert isinstance(raised.value, netconv.NetconvError)


@pytest.mark.parametrize(
    ("body", "index"), [("y = Gather(x, i)", [7]), ("y = Reshape(x, i)", [5])], ids=["index", "shape"]
)
def test_a_failing_layer_raises_onnx_runtimes_error(body, index):
    model, feed = make_model("(float[4] x, int64[1] i) => (float[?] y)", body), {"x": np.ones(4, "f"), "i": index}
    with pytest.raises(Exception, match="Non-zero status") as expected:
        reference(model).run(None, feed)
    with pytest.raises(expected.type, match="'y'"):
        opened(model).run(None, feed)


@pytest.mark.parametrize("contents", [None, b"not a model at all", affine().SerializeToString()[:-20]])
def test_a_bad_file_raises_onnx_runtimes_error(contents, tmp_path):
    path = tmp_path / "m.onnx"
    if contents:
        path.write_bytes(contents)
    with pytest.raises(Exception, match=r"m\.onnx") as expected:
        onnxruntime.InferenceSession(path)
    with pytest.raises(expected.type, match=r"m\.onnx"):
        opened(path)


@pytest.mark.parametrize("option", [{"fallbak": True}, {"fallback": "perhaps"}, {"seed": -1}, {"precision": "fp8"}])
def test_a_wrong_provider_option_is_an_error(option):
    with pytest.raises(netconv.NetconvError, match=next(iter(option))):
        opened(affine(), **option)


def test_a_misspelt_provider_gets_a_notice(caplog):
    ort.InferenceSession(affine().SerializeToString(), providers=[("NetConvExecutionProvider", {"fallback": True})])
    assert f"Did you mean {NETCONV!r}" in caplog.text


def test_providers_can_be_changed(device):
    session = opened(affine())
    session.set_providers([NETCONV], [{"device": str(device.index), "precision": "fp16"}])
    assert session.get_provider_options()[NETCONV]["precision"] == "fp16"
    outputs, expected = session.run(None, rows(2)), reference(affine()).run(None, rows(2))
    assert_outputs(outputs, expected, 1e-2)
    assert not np.allclose(outputs[0], expected[0], rtol=1e-6, atol=0)


def training_mode():
    body = "y, m, v = BatchNormalization<training_mode = 1>(x, gamma, beta, mean, variance)"
    return make_model("(float[N, 4] x) => (float[N, 4] y)", body, **norm_weights(4))


@pytest.mark.parametrize("model", [STRINGS, training_mode()], ids=["strings", "training"])
def test_only_a_fallback_that_was_asked_for_runs_an_unsupported_model(model, caplog):
    for _ in ("converted", "cached"):
        with pytest.raises(netconv.NetconvError, match="fallback=True"):
            opened(model)
    session = opened(model, fallback=True)
    assert NETCONV not in session.get_providers()
    assert "ONNX Runtime runs this model" in caplog.text
    assert_runs_alike(session, model, rows(3))


def test_an_adapter_is_never_ignored(tmp_path):
    parameters = onnxruntime.AdapterFormat()
    parameters.set_parameters({"b": onnxruntime.OrtValue.ortvalue_from_numpy(values := np.float32([1, 2, 3, 4]))})
    parameters.export_adapter(path := str(tmp_path / "m.onnx_adapter"))
    adapter, options = onnxruntime.LoraAdapter(), ort.RunOptions()
    adapter.Load(path)
    options.add_active_adapter(adapter)
    with pytest.raises(netconv.NetconvError, match="adapter"):
        opened(WITH_DEFAULT).run(None, rows(2), options)
    session = opened(WITH_DEFAULT, fallback=True)
    assert_outputs(session.run(None, rows(2), options), [rows(2)["x"] + values])
    assert NETCONV not in session.get_providers()


def test_terminate_ends_a_run():
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.Fail, match="terminate"):
        opened(affine()).run(None, rows(2), options)


def test_session_options_change_the_model_as_in_onnx_runtime(tmp_path):
    opened(affine()).run(None, rows(2))  # a cached plan must not serve the changed model
    options, weights = ort.SessionOptions(), ort.OrtValue.ortvalue_from_numpy(np.eye(4, dtype=np.float32))
    options.add_initializer("w", weights)
    options.add_free_dimension_override_by_name("N", 2)
    session, expected = opened(affine(), options), reference(affine(), options)
    assert described(session) == described(expected)
    assert_outputs(session.run(None, rows(2)), expected.run(None, rows(2)))
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    opened(affine(), options)
    assert onnx.load(tmp_path / "optimized.onnx").graph.node


def test_threads_share_a_session():
    session, expected = opened(affine()), reference(affine())
    feeds = [rows(1 + seed % 5, seed=seed) for seed in range(60)]
    with ThreadPoolExecutor(6) as pool:
        for feed, outputs in zip(feeds, pool.map(lambda feed: session.run(None, feed), feeds), strict=True):
            assert_outputs(outputs, expected.run(None, feed))


@pytest.mark.parametrize(
    ("size", "asked", "option", "limits"), [(4, 1, None, []), (4, 2, None, [2]), (4, 0, 1, [1]), (1024, 1, None, [1])]
)
def test_one_thread_for_a_small_model_does_not_limit_the_process(size, asked, option, limits, monkeypatch):
    loaded = []
    monkeypatch.setattr(threads, "_limit", 0)
    monkeypatch.setattr(threads, "usable_cores", lambda: 8)
    monkeypatch.setattr(threads, "has_loaded_drivers", lambda: False)
    monkeypatch.setattr(threads, "_load_with", lambda device, count: loaded.append(count))
    options = ort.SessionOptions()
    options.intra_op_num_threads = asked
    opened(affine(size=size), options, threads=option)
    assert loaded == limits


COUNTS_BUSY_THREADS = """
import sys, time, numpy, netconv.onnxruntime as ort
options = ort.SessionOptions()
options.intra_op_num_threads = 1
session = ort.InferenceSession(sys.argv[1], options, [("NetconvExecutionProvider", {"device": sys.argv[2]})])
feed = {"x": numpy.ones((1024, 1024), "f")}
session.run(None, feed)
busy, started = time.process_time(), time.perf_counter()
for _ in range(100):
    session.run(None, feed)
print((time.process_time() - busy) / (time.perf_counter() - started))
ort.InferenceSession(sys.argv[1], None, [("NetconvExecutionProvider", {"device": sys.argv[2]})])
"""


@pytest.mark.slow
def test_one_thread_does_the_work_under_a_limit_of_one(device, tmp_path):
    if device.kind != "cpu" or device.handle.max_compute_units < 2:
        pytest.skip("there are no threads to count")
    onnx.save(affine(size=1024), path := tmp_path / "m.onnx")
    command = [sys.executable, "-c", COUNTS_BUSY_THREADS, path, str(device.index)]
    finished = subprocess.run(command, capture_output=True, text=True, check=True)
    assert float(finished.stdout) < 1.5  # load on the machine can only lower it
    assert "asks for all of the CPU's threads and gets 1" in finished.stderr
