"""On a CPU, small layers share a launch. That changes no result, and whatever looks at single layers still can."""

import json
import os
import subprocess
import sys
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest

import netconv
from netconv.kernels.core import launch
from netconv.kernels.merged import merged
from netconv.runtime import engine
from netconv.runtime.compiler import dispatch
from netconv.runtime.compiler.tuning_cache import problem_key
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.opencl import cl
from netconv.runtime.device.programs import ProgramCache
from netconv.runtime.execution.allocation import Allocation
from netconv.runtime.inspection.inspector import inspecting, inspecting_plan
from netconv.runtime.inspection.profiling import time_launches
from netconv.runtime.plan.files import read_plan
from netconv.runtime.targets import target_of
from netconv.workflows.tuning.search import _tuned_config
from tests.support.c_runner import CError, CSession
from tests.support.graphs import assert_agrees, assert_close, convert, make_model, random_feeds, run_onnxruntime
from tests.support.plans import assert_all_agree, compiled, rewritten
from tests.support.random_networks import RandomNetwork
from tests.support.round_trips import assert_same_bits
from tests.support.seeds import seeds
from tests.support.tiny_models import NAMES, tiny_model

pytestmark = pytest.mark.merges

MLP = make_model("(float[1,24] x) => (y)", "a = MatMul(x, v) t = Tanh(a) y = MatMul(t, w)", v=(24, 200), w=(200, 9))
LSTM = make_model(
    "(float[T,2,5] x) => (y, h)",
    'y, h = LSTM<hidden_size=24, direction="bidirectional">(x, w, r)',
    w=(2, 96, 5),
    r=np.random.default_rng(0).normal(0, 0.1, (2, 96, 24)).astype(np.float32),
)


@pytest.fixture(autouse=True)
def _on_a_cpu(cpu_device):
    if find_device() is not cpu_device:
        pytest.skip("the default device is a GPU")


@pytest.fixture
def on_all_cores(monkeypatch):
    """Makes the workers share even the smallest layers."""
    if find_device().description.compute_units < 2:
        pytest.skip("the device has one core")
    for cost in ("_WAIT_PER_WORKER", "_WAKING"):
        monkeypatch.setattr(dispatch, cost, 0)


@pytest.fixture
def launched(monkeypatch):
    """The name of each launch's kernel."""
    seen, enqueue = [], cl.enqueue_nd_range_kernel

    def noting(queue, kernel, *sizes):
        seen.append(kernel.function_name)
        return enqueue(queue, kernel, *sizes)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", noting)
    return seen


def described(session):
    with inspecting_plan(session) as inspector:
        return inspector.describe_last_run()["segments"][0]["specializations"][0]


def workers(session):
    return [each["workers"] for each in described(session)["merged_launches"]]


def test_a_tiny_model_is_one_launch_unless_that_is_switched_off(device, launched):
    model, feeds = convert(MLP), random_feeds(MLP)
    for merges in (True, False):
        assert_agrees(session := netconv.Session(model, device=device.index, merge_launches=merges), MLP, feeds)
        assert described(session)["is_brief"] == merges
    assert [name == "merged" for name in launched] == [True, False, False]


def test_a_synchronous_queue_has_finished_when_it_returns():
    """Recordings and the C runner do not wait for it."""
    if (queue := (device := find_device()).synchronous_queue()) is None:
        pytest.skip("the driver has no such queue")
    kernel, result = device.probe(), device.allocate(4 << 20)
    kernel.set_arg(0, result)
    event = cl.enqueue_nd_range_kernel(queue, kernel, (1 << 20,), (1,))
    assert event.command_execution_status == cl.command_execution_status.COMPLETE


def test_the_plan_shows_the_decision(tmp_path, cli):
    onnx.save(MLP, path := tmp_path / "m.onnx")
    assert "They are merged into 1, since" in cli("inspect", path, "--plan").out
    assert "merged" not in cli("inspect", path, "--plan", "--no-merge-launches").out.replace(str(path), "")


def test_large_layers_keep_their_own_launches():
    model = make_model("(float[768,768] x) => (y)", "a = MatMul(x, w) y = MatMul(a, w)", w=(768, 768))
    assert_agrees(session := netconv.Session(model), model, random_feeds(model))
    assert (workers(session), described(session)["is_brief"]) == ([], False)
    assert "longer than starting" in described(session)["merge_reason"]


def test_recurrent_steps_need_no_launches_of_their_own(launched):
    session = netconv.Session(LSTM)
    for steps in (6, 9, 40):
        launched.clear()
        assert_agrees(session, LSTM, random_feeds(LSTM, T=steps), 1e-4)
        assert len(launched) < 6


def test_a_run_that_has_grown_leaves_the_callers_thread():
    model = make_model("(float[1,T] x) => (y)", "e = Exp(x) y = Softmax(e)")
    session = netconv.Session(model)
    for length, is_brief in ((100, True), (1000, False), (120, True)):
        assert_agrees(session, model, random_feeds(model, T=length), 1e-4)
        assert described(session)["is_brief"] == is_brief


@pytest.mark.parametrize("seed", seeds(1, 12))
def test_workers_that_share_each_layer_give_the_bits_of_separate_launches(seed, device, on_all_cores):
    network = RandomNetwork(seed)
    model = convert(network.model)
    together, apart = (netconv.Session(model, device=device.index, merge_launches=each) for each in (True, False))
    for _ in range(200):  # a race would show in some
        x = network.inputs(2)
        assert_same_bits(together.run(x), apart.run(x))
    assert min(workers(together)) > 1


def test_workers_that_give_up_leave_no_work_undone(on_all_cores, monkeypatch):
    monkeypatch.setattr(merged, "_PAUSES_PER_MICROSECOND", 0)
    network = RandomNetwork(0)
    together, apart = (netconv.Session(convert(network.model), merge_launches=each) for each in (True, False))
    for _ in range(200):
        x = network.inputs(2)
        assert_same_bits(together.run(x), apart.run(x))
    assert min(workers(together)) > 1


@pytest.mark.parametrize(
    ("cores", "most_items"),
    [(3, 500), (8, None), *(pytest.param(*each, marks=pytest.mark.slow) for each in ((1, None), (64, None), (64, 3)))],
)
def test_any_number_of_workers_and_more_items_than_the_counters_hold(cores, most_items, on_all_cores, monkeypatch):
    monkeypatch.setattr(engine, "target_of", lambda *given: replace(target_of(*given), cores=cores))
    if most_items:
        monkeypatch.setattr(merged, "_MOST_ITEMS", most_items)
    session = netconv.Session(convert(LSTM))
    for steps in (30, 2, 300):
        expected = run_onnxruntime(LSTM, feeds := random_feeds(LSTM, T=steps))
        for _ in range(20):
            assert_close(session.run(feeds)["y"], expected["y"], 1e-4)
    assert max(workers(session)) == cores


def test_scalars_and_empty_outputs():
    body = "total = ReduceSum<keepdims=0>(x) y = Mul(total, scale) n = Neg(scale) z = Neg(none)"
    model = make_model("(float[3,4] x, float scale, float[0,2] none) => (y, n, z)", body)
    session = netconv.Session(model)
    for seed in range(6):
        assert_agrees(session, model, random_feeds(model, seed) | {"none": np.ones((0, 2), np.float32)})
    assert workers(session) == [1]


def test_training_takes_the_steps_of_separate_launches():
    x, labels = random_feeds(MLP)["x"], np.array([3])
    together, apart = (netconv.Trainer(MLP, loss="cross-entropy", merge_launches=each) for each in (True, False))
    losses = np.float32([(together.step(x, labels), apart.step(x, labels)) for _ in range(8)])
    assert_close(*losses.T)
    assert losses[-1, 0] < losses[0, 0]
    assert workers(together._current.session)


def test_only_a_forced_local_size_keeps_launches_apart():
    session, feeds = netconv.Session(MLP, local_sizes={"y": (2,)}), random_feeds(MLP)
    assert_agrees(session, MLP, feeds)
    assert "--local-size" in described(session)["merge_reason"]
    with inspecting(session) as inspector:
        task, target = inspector.last_schedule().tasks[-1], inspector.selector.target
    tuned = {problem_key(task.problem, target): _tuned_config(task.choice)}
    with mock.patch.object(engine, "read_tuned", return_value=tuned):
        assert_agrees(session := netconv.Session(convert(MLP)), MLP, feeds)
    with inspecting(session) as inspector:
        assert inspector.last_schedule().tasks[-1].launches[0].local_size[0] == 2
    assert workers(session)


def test_validation_judges_the_merged_launch_and_names_it(monkeypatch, tmp_path):
    def spoiled_launch(*given):
        launch = merged.merged_launch(*given)
        return replace(launch, source=launch.source.replace("tanh(", "1.01f * tanh("))

    onnx.save(MLP, path := tmp_path / "m.onnx")
    monkeypatch.setattr(dispatch, "merged_launch", spoiled_launch)
    for options in ({}, {"per_layer": True}, {"blame": True}):
        result = netconv.validate(path, **options)
        assert (result.passed, result.blame) == (False, None)
        assert "--no-merge-launches" in result.diagnosis.explanation
    assert netconv.validate(path, merge_launches=False).passed


def test_trials_build_no_merged_program(tmp_path, cli, monkeypatch):
    monkeypatch.setattr(dispatch, "merged_launch", merging := mock.Mock(wraps=merged.merged_launch))
    monkeypatch.setattr("netconv.workflows.tuning.workflow.save_tuned", lambda *_: tmp_path)
    onnx.save(MLP, path := tmp_path / "m.onnx")
    cli("tune", path, "--budget=0.1", "--no-rewrites")
    assert merging.call_count == 0
    assert netconv.validate(path, tolerance=1e-12, strict=True, blame=True).blame.trials
    assert merging.call_count == 1


def test_workers_share_the_steps_of_a_loop(on_all_cores):
    session = netconv.Session(LSTM)
    for steps in (30, 2, 300):
        assert_agrees(session, LSTM, random_feeds(LSTM, T=steps), 1e-4)
    assert min(workers(session)) > 1


def test_more_workers_than_threads_finish(tmp_path, on_all_cores):
    """As when a plan runs on a smaller machine."""
    path = compiled(MLP, tmp_path, check=False)
    assert next(read_plan(path).specializations()).dispatch.merged
    np.save(tmp_path / "x.npy", (feeds := random_feeds(MLP))["x"])
    script = "import netconv, numpy, sys; x = numpy.load(sys.argv[2]); s = netconv.Session(sys.argv[1]); "
    script += "print([s.run(x) for _ in range(3)][-1]['y'].tolist())"
    limits = dict.fromkeys(("DPCPP_CPU_NUM_CUS", "POCL_MAX_PTHREAD_COUNT", "POCL_CPU_MAX_CU_COUNT"), "1")
    command = [sys.executable, "-c", script, path, tmp_path / "x.npy"]
    printed = subprocess.check_output(command, env=os.environ | limits, timeout=60)
    assert_close(np.float32(json.loads(printed)), run_onnxruntime(MLP, feeds)["y"])


def chain(length, outputs):
    body = " ".join(f"x{n + 1} = MatMul(x{n}, w{n})" for n in range(length))
    rotations = np.linalg.qr(np.random.default_rng(0).standard_normal((length, 8, 8))).Q.astype(np.float32)
    signature = f"(float[1,8] x0) => ({', '.join(f'x{n}' for n in outputs)})"
    return make_model(signature, body, **{f"w{n}": each for n, each in enumerate(rotations)})


def test_weights_take_no_arguments_and_only_the_programs_size_divides_them(monkeypatch):
    monkeypatch.setattr(dispatch, "_MOST_BLOCKS", 100)
    model = chain(110, [110])
    assert_agrees(session := netconv.Session(model), model, random_feeds(model), 1e-4)
    assert len(workers(session)) == 2
    with inspecting(session) as inspector:
        launches = inspector.plan().segments[0].specializations[0].dispatch.merged
    assert max(len(each.arguments) for each in launches) < 6


def test_arguments_beyond_a_drivers_limit_make_several_launches():
    model = chain(90, range(1, 91))
    assert_agrees(session := netconv.Session(model), model, random_feeds(model), 1e-4)
    assert len(workers(session)) == 2


def test_a_merged_launch_finds_buffers_that_have_moved(tmp_path, monkeypatch):
    model = make_model("(float[T,64] x) => (y)", "a = MatMul(x, w) s = Softmax(a) y = MatMul(s, w)", w=(64, 64))
    feeds = [random_feeds(model, T=rows) for rows in (40, 900, 50, 3000)]
    session, _ = assert_all_agree(compiled(model, tmp_path, input_shape={"T": (40, 3000)}), model, feeds)
    assert workers(session)
    writing = mock.create_autospec(Allocation.write_addresses, side_effect=Allocation.write_addresses)
    monkeypatch.setattr(Allocation, "write_addresses", writing)
    session = netconv.Session(model)
    for each in feeds:
        assert_agrees(session, model, each, 1e-4)
    tables = [call.args[0] for call in writing.call_args_list]
    assert len(tables) > len(set(tables))


def test_a_device_with_memory_of_its_own_takes_the_separate_launches(tmp_path, monkeypatch, launched):
    path = compiled(MLP, tmp_path, check=False)
    monkeypatch.setitem(vars(find_device()), "shares_memory", False)
    for source in (path, convert(MLP)):
        launched.clear()
        assert_agrees(netconv.Session(source), MLP, random_feeds(MLP))
        assert len(launched) == 2


def test_a_flag_names_its_own_layer():
    body = "e = Exp(x) s = Softmax(e) picked = Gather<axis=1>(s, i) y = Softmax(picked)"
    session = netconv.Session(make_model("(float[1,8] x, int64[2] i) => (y)", body))
    session.run({"x": np.ones((1, 8), np.float32), "i": np.array([0, 7])})
    assert workers(session) == [1]
    with pytest.raises(netconv.NetconvError, match=r"Layer 'picked'.*out of range"):
        session.run({"x": np.ones((1, 8), np.float32), "i": np.array([0, 8])})


def test_a_profile_times_each_layer_and_a_forced_kernel_is_merged(launched):
    session, feeds = netconv.Session(MLP, kernels={"y": "gemm_plain"}), random_feeds(MLP)
    assert_agrees(session, MLP, feeds)
    with inspecting(session) as inspector:
        assert len(time_launches(inspector.replay(feeds))) == 2
        assert "gemm_plain_1(" in inspector.plan().segments[0].specializations[0].dispatch.merged[0].source
    assert_agrees(session, MLP, random_feeds(MLP, 2))
    assert launched[-2:] == ["gemm_plain", "merged"]


@pytest.mark.parametrize("text", ["get_global_size(0)", "barrier(0)", "#pragma OPENCL FP_CONTRACT OFF"])
def test_a_kernel_that_would_change_its_meaning_is_not_called(text):
    plain = launch.Launch("k", "KERNEL void k(PARAMETERS) { get_global_id(0); }", (), (1,), (1,))
    assert merged.can_be_called(plain)
    assert not merged.can_be_called(replace(plain, source=plain.source + text))


def test_a_merged_kernel_that_fails_to_build_gives_way(monkeypatch, caplog, tmp_path):
    get = ProgramCache.get
    monkeypatch.setattr(ProgramCache, "__contains__", lambda *_: False)
    monkeypatch.setattr(
        ProgramCache, "get", lambda own, text: get(own, "#error no luck" if "merged(" in text else text)
    )
    assert_agrees(netconv.Session(convert(MLP)), MLP, random_feeds(MLP))
    assert "--no-merge-launches, because their merged one failed to build" in caplog.text
    with pytest.raises(netconv.NetconvError, match=r"no luck.*Compile with --no-merge-launches"):
        compiled(MLP, tmp_path)


def test_a_merged_kernel_that_fails_to_launch_gives_way(monkeypatch, caplog):
    enqueue = cl.enqueue_nd_range_kernel

    def refuse(queue, kernel, global_size, local_size):
        return enqueue(queue, kernel, global_size, (1 << 30,) if kernel.function_name == "merged" else local_size)

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", refuse)
    session = netconv.Session(convert(MLP))
    for seed in range(5):
        assert_agrees(session, MLP, random_feeds(MLP, seed))
    assert caplog.text.count("their merged one failed to launch") == 1


def with_dispatch(path, change):
    def changed(plan):
        (segment,) = plan.plan.segments
        own = tuple(replace(each, dispatch=change(each.dispatch)) for each in segment.specializations)
        return replace(plan, plan=replace(plan.plan, segments=(segment._replace(specializations=own),)))

    return rewritten(path, path.with_name("changed.plan"), changed)


def spoiled(planned):
    (only,) = planned.merged
    return planned._replace(merged=(only._replace(source=only.source.replace("tanh(", "1.01f * tanh(")),))


def test_the_runners_check_covers_the_merged_launch(tmp_path):
    path = compiled(MLP, tmp_path)
    _, in_c = assert_all_agree(path, MLP, [random_feeds(MLP, seed) for seed in range(5)])
    assert in_c.check() == 2
    with pytest.raises(CError, match=r"merged launch from layer 'a'.*wrong result.*--no-merge-launches"):
        CSession(with_dispatch(path, spoiled), find_device()).check()


def test_a_device_with_more_cores_than_planned_takes_the_separate_launches(tmp_path, on_all_cores):
    path = with_dispatch(compiled(MLP, tmp_path, check=False), lambda each: spoiled(each)._replace(most_cores=1))
    assert_all_agree(path, MLP, [random_feeds(MLP)], tolerance=1e-5)


def test_a_plan_of_a_loop_gives_the_same_bits_in_c(tmp_path):
    path = compiled(LSTM, tmp_path, input_shape={"T": (2, 50)}, check=False)
    session, _ = assert_all_agree(path, LSTM, [random_feeds(LSTM, T=steps) for steps in (2, 50, 7)])
    assert workers(session)


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_stream_through_a_tiny_model(name, device):
    model, random = tiny_model(name), np.random.default_rng(0)
    source, session = onnx.load(model.path), netconv.Session(model.path, state=model.states, device=device.index)
    given = model.random_inputs(random)
    state = {name: given[name] for name in model.states}
    for step in range(8):
        frame = {name: array for name, array in model.random_inputs(random).items() if name not in state}
        expected = run_onnxruntime(source, frame | state)
        for output, array in session.run(frame if step else frame | state).items():
            assert_close(array, expected[output], 2e-4)
        state = {name: expected[output] for name, output in model.states.items()}
    assert workers(session)
