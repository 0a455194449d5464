"""Sessions of one model share its plans and weights, and nothing else."""

import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import netconv
from netconv.analysis.binding import Binder
from netconv.runtime.device.devices import Device
from netconv.runtime.inspection.inspector import inspecting
from netconv.workflows.conversion.workflow import opened
from tests.support.graphs import assert_agrees, assert_close, convert, make_model, random_feeds, run_onnxruntime
from tests.support.small_decoder import PAIRS, empty_caches, small_decoder, step_feeds

DECODER = small_decoder()


def product(scale=1):
    weights = scale * np.random.default_rng(0).standard_normal((64, 64)).astype(np.float32)
    return make_model("(float[N,64] x) => (y)", "y = MatMul(x, w)", w=weights)


def constants_of(session):
    with inspecting(session) as inspector:
        specializations = [
            specialization for segment in inspector.plan().segments for specialization in segment.specializations
        ]
    return {
        buffer.constant for specialization in specializations for buffer in specialization.buffers if buffer.constant
    }


def source_in(form, model, folder):
    if form == "onnx":
        onnx.save(model, folder / "m.onnx")
    elif form == "external data":
        (folder / "m.data").unlink(missing_ok=True)
        copy = onnx.ModelProto.FromString(model.SerializeToString())
        onnx.save(copy, folder / "m.onnx", save_as_external_data=True, location="m.data")
    elif form == "json":
        netconv.save(convert(model), folder / "m.json")
        return folder / "m.json"
    else:
        return convert(model) if form == "model" else model
    return folder / "m.onnx"


@pytest.mark.parametrize("form", ["model", "proto", "onnx", "external data", "json"])
def test_a_further_session_compiles_and_packs_nothing(form, tmp_path, monkeypatch):
    model = product()
    first = netconv.Session(source := source_in(form, model, tmp_path))
    assert_agrees(first, model, random_feeds(model, N=3))
    monkeypatch.setattr(Binder, "bind_segment", lambda *_: pytest.fail("it compiled again"))
    assert_agrees(second := netconv.Session(source), model, random_feeds(model, 1, N=3))
    assert constants_of(second) == constants_of(first) != set()


@pytest.mark.parametrize("form", ["proto", "onnx", "external data", "json"])
def test_a_source_that_has_changed_is_read_again(form, tmp_path):
    sessions = [(model, netconv.Session(source_in(form, model, tmp_path))) for model in (product(), product(2))]
    for model, session in sessions:
        assert_agrees(session, model, random_feeds(model, N=3))


def test_a_file_that_is_replaced_while_it_is_opened_is_read_again(tmp_path, monkeypatch):
    def opened_and_replaced(source):
        model = opened(source)
        source_in("json", product(2), tmp_path)
        return model

    path, feeds = source_in("json", product(), tmp_path), random_feeds(product(), N=3)
    with monkeypatch.context() as patch:
        patch.setattr("netconv.api.open_models.opened", opened_and_replaced)
        first = netconv.Session(path)
    assert_agrees(netconv.Session(path), product(2), feeds)
    assert_agrees(first, product(), feeds)


def test_a_thread_waits_only_for_the_model_that_it_opens(tmp_path, monkeypatch):
    def opened_slowly(source):
        read.append(source)
        if source == path:
            has_begun.set()
            assert may_end.wait(60), "the other model was not opened meanwhile"
        return opened(source)

    path, other, read = source_in("onnx", product(), tmp_path), product(2), []
    has_begun, may_end = threading.Event(), threading.Event()
    monkeypatch.setattr("netconv.api.open_models.opened", opened_slowly)
    with ThreadPoolExecutor(2) as pool:
        waiting = [pool.submit(netconv.Session, path) for _ in range(2)]
        assert has_begun.wait(60)
        assert_agrees(netconv.Session(other), other, random_feeds(other, N=3))
        may_end.set()
        for session in waiting:
            assert_agrees(session.result(), product(), random_feeds(product(), N=3))
    assert read == [path, other]


@pytest.mark.parametrize("name", ["context", "programs"])
def test_threads_that_open_a_device_at_once_get_the_same_objects(name, device):
    """From Python 3.12 on, each of them may call the function of a cached property."""
    fresh, compute = Device(device.index, device.handle), vars(Device)[name].func
    assert compute(fresh) is compute(fresh) is getattr(fresh, name)


def test_a_model_that_has_changed_is_compiled_again():
    source, feeds = product(), random_feeds(product(), N=3)
    first = netconv.Session(model := convert(source))
    weights = model.graph.nodes[0].inputs[1]
    weights.values = 2 * weights.values
    assert_agrees(netconv.Session(model), product(2), feeds)
    assert_agrees(first, source, feeds)


def test_a_model_with_a_further_output_is_compiled_again():
    source = make_model("(float[3] x) => (y)", "a = Softmax(x) y = Softmax(a)")
    first = netconv.Session(model := convert(source))
    model.graph.outputs.append(model.graph.nodes[0].outputs[0])
    assert list(netconv.Session(model).run(random_feeds(source))) == ["y", "a"]
    assert list(first.run(random_feeds(source))) == ["y"]


def test_weights_that_have_changed_in_place_are_packed_again():
    model, feeds = convert(product()), random_feeds(product(), N=3)
    weights = model.graph.nodes[0].inputs[1]
    weights.values = weights.values.copy()
    before = (first := netconv.Session(model)).run(feeds)["y"]
    weights.values[:] = weights.values[:, ::-1]
    assert_close(netconv.Session(model).run(feeds)["y"], before[:, ::-1])
    assert_close(first.run(feeds)["y"], before)


def test_sessions_with_other_options_share_weights_but_not_their_choices():
    source, feeds = product(), random_feeds(product(), N=3)
    model = convert(source)
    plain, seeded, forced = (
        netconv.Session(model, **each) for each in ({}, {"seed": 3}, {"kernels": {"y": "gemm_plain"}})
    )
    for session in (plain, seeded, forced):
        assert_agrees(session, source, feeds)
    assert constants_of(plain) == constants_of(seeded)
    with inspecting(forced) as inspector:
        assert [task.kernel for task in inspector.plan().segments[0].specializations[0].tasks] == ["gemm_plain"]


def test_an_overflow_in_one_session_leaves_the_others_in_half():
    source = make_model("(float[2,64] x) => (y)", "a = MatMul(x, w) y = MatMul(a, w)", w=(64, 64))
    model, feeds = convert(source), random_feeds(source)
    calm, loud = (netconv.Session(model, precision="fp16") for _ in range(2))
    before = calm.run(feeds)["y"]
    loud.run({"x": feeds["x"] * 1e5})
    assert (bool(loud.widened), calm.widened) == (True, [])
    for session in (calm, netconv.Session(model, precision="fp16")):
        np.testing.assert_array_equal(session.run(feeds)["y"], before)


@pytest.mark.measures_memory
def test_the_weights_go_with_the_last_session():
    model = convert(source := product())
    (session := netconv.Session(model)).run(random_feeds(source, N=3))
    constants = list(map(weakref.ref, constants_of(session)))
    del session
    gc.collect()
    assert [constant() for constant in constants] == [None]


@pytest.mark.parametrize("family", [pytest.param("gpu", marks=pytest.mark.slow), "cpu"])
def test_sessions_decode_in_several_threads_at_once(family, device):
    model = convert(DECODER)

    def steps(prompt):
        return [step_feeds(prompt, 0), *(step_feeds(1, past) for past in range(prompt, prompt + 30))]

    def decode(prompt):
        session = netconv.Session(model, state=PAIRS, device=device.index, kernel_family=family)
        return [session.run(feeds)["logits"] for feeds in steps(prompt)]

    prompts = [3, 50, 7, 40]
    with ThreadPoolExecutor(len(prompts)) as pool:
        results = list(pool.map(decode, prompts))
    for prompt, logits in zip(prompts, results, strict=True):
        state = empty_caches()
        for feeds, ours in zip(steps(prompt), logits, strict=True):
            expected = run_onnxruntime(DECODER, state | feeds)
            state = {name: expected[output] for name, output in PAIRS.items()}
            assert_close(ours, expected["logits"])
