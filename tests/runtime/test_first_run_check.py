"""A program that a GPU's driver gets wrong is found before it gives an answer, and the next variant takes its place."""

import re
from dataclasses import replace

import numpy as np
import pytest

import netconv
from netconv.base.errors import DeviceError, NetconvError, OutOfMemoryError
from netconv.kernels.core import launch
from netconv.runtime.checking import checker, plain, verdicts
from netconv.runtime.checking.alone import run_alone
from netconv.runtime.device.devices import find_device
from netconv.runtime.targets import target_of
from netconv.workflows.validation.device_check import CASES, _kernels, _prepare
from tests.support.gpus import pose_as
from tests.support.graphs import assert_agrees, assert_close, make_model, plan_facts, random_feeds, run_onnxruntime

CONV = make_model(
    "(float[1,16,20,20] x) => (float[N,C,H,W] y)", "c = Conv<strides=[2,2]>(x, w) y = Relu(c)", w=(32, 16, 3, 3)
)
FEEDS = random_feeds(CONV)
NOTICE = "Trying the next kernel for 'c', because conv_local failed its first-run check on this driver"
SLOW = pytest.mark.slow


@pytest.fixture(autouse=True)
def _gpu(monkeypatch, tmp_path):
    monkeypatch.delenv("NETCONV_CHECK_KERNELS")
    monkeypatch.setattr(verdicts, "cache_folder", lambda: tmp_path)  # the programs stay where they are
    pose_as("AMD RX 580", find_device(), monkeypatch)


@pytest.fixture
def tried(monkeypatch):
    """The variants that the check has run."""
    names, run = [], checker.run_alone
    monkeypatch.setattr(
        checker, "run_alone", lambda task, *rest: names.append(task.choice.candidate.variant.name) or run(task, *rest)
    )
    return names


@pytest.fixture
def faults(tmp_path):
    """Lists the stored verdicts, with None for each that is right."""
    return lambda: [verdicts.read_verdict(path).fault for path in tmp_path.glob("checks/*")]


def plant(monkeypatch, *templates, old=r"(const \w+ result = )", new=r"\g<1>1.05f * "):
    render = launch.render

    def wrongly(name, *rest, **context):
        source, count = re.subn(old, new, right := render(name, *rest, **context))
        assert count or name not in templates
        return source if name in templates else right

    monkeypatch.setattr(launch, "render", wrongly)


def session(model=CONV, **options):
    """An ONNX model is converted anew, so that the session shares nothing with another, as in a new process."""
    converted = model if isinstance(model, netconv.Model) else netconv.convert(model)
    return netconv.Session(converted, kernel_family="gpu", **options)


def product(body, rows=40, **weights):
    return make_model(f"(float[{rows},96] x) => (y)", f"c = MatMul(x, w) {body}", **{"w": (96, 72), **weights})


def test_a_wrong_kernel_falls_back_and_is_remembered(monkeypatch, caplog, tried):
    plant(monkeypatch, "product_local")
    running = session()
    assert_agrees(running, CONV, FEEDS)
    layer = plan_facts(running, FEEDS).schedule.layers[0]
    assert layer.kernel.startswith("conv_registers")
    assert "conv_local failed its first-run check" in layer.reason
    assert (tried[0], tried[-1]) == ("conv_local", "conv_registers")
    assert caplog.messages[0].startswith(NOTICE)

    notices = caplog.messages
    caplog.clear()
    tried.clear()
    assert_agrees(session(), CONV, FEEDS)
    assert (tried, caplog.messages) == ([], notices)


def test_a_right_kernel_is_checked_once_for_each_driver(monkeypatch, caplog, tried, tmp_path):
    for _ in range(2):
        assert_agrees(session(), CONV, FEEDS)
    assert tried == ["conv_local"]
    (path,) = tmp_path.glob("checks/*")
    path.write_text("{}")
    session().run(FEEDS)
    assert len(tried) == 2
    monkeypatch.setattr(type(find_device()), "identity", "a newer driver")
    session().run(FEEDS)
    assert (len(tried), caplog.text) == (3, "")


def test_a_cache_folder_that_cannot_be_written(tried, tmp_path):
    (tmp_path / "checks").write_text("")
    for _ in range(2):
        assert_agrees(session(), CONV, FEEDS)
    assert len(tried) == 1


def test_the_switches(monkeypatch, tried):
    plant(monkeypatch, "product_local")
    model, expected = netconv.convert(CONV), run_onnxruntime(CONV, FEEDS)["y"]
    unchecked = session(model, check_kernels=False)
    assert_close(unchecked.run(FEEDS)["y"], 1.05 * expected)
    monkeypatch.setenv("NETCONV_CHECK_KERNELS", "0")
    assert_close(session(model).run(FEEDS)["y"], 1.05 * expected)
    monkeypatch.setenv("NETCONV_CHECK_KERNELS", "no")
    with pytest.raises(NetconvError, match="NETCONV_CHECK_KERNELS is 0 or 1"):
        session(model)
    assert tried == []
    monkeypatch.delenv("NETCONV_CHECK_KERNELS")
    assert_agrees(session(model), CONV, FEEDS)  # it does not take what the open session has compiled


def test_a_cpu_is_checked_only_on_request(monkeypatch, device):
    monkeypatch.undo()
    monkeypatch.delenv("NETCONV_CHECK_KERNELS")
    assert checker.is_checked_on(device) == (device.kind == "gpu")
    monkeypatch.setenv("NETCONV_CHECK_KERNELS", "1")
    assert checker.is_checked_on(device)


def test_a_wrong_kernel_that_is_forced_is_an_error(monkeypatch):
    plant(monkeypatch, "product_local")
    with pytest.raises(DeviceError, match="Layer 'c': conv_local failed its first-run check"):
        session(kernels={"c": "conv_local"}).run(FEEDS)


@pytest.mark.parametrize("value", [0, np.nan])
def test_the_first_input_does_not_decide_the_verdict(value, monkeypatch):
    plant(monkeypatch, "product_local")
    running = session()
    running.run({"x": np.full_like(FEEDS["x"], value)})
    assert_agrees(running, CONV, FEEDS)


@pytest.mark.parametrize("value", [0, np.inf])
def test_weights_that_hide_a_fault_give_no_verdict(value, monkeypatch, faults, caplog):
    plant(monkeypatch, "product_local")
    model = make_model(
        "(float[1,16,20,20] x) => (y)",
        "c = Conv<strides=[2,2]>(x, w) y = Relu(c)",
        w=np.full((32, 16, 3, 3), value, np.float32),
    )
    session(model).run(FEEDS)
    assert (faults(), caplog.text) == ([], "")


def test_an_epilogue_that_hides_usual_results(monkeypatch, caplog):
    plant(monkeypatch, "product_local")
    model = product("s = Add(c, b) y = Relu(s)", b=np.full(72, -200, np.float32))
    assert_agrees(session(model), model, {"x": 50 * random_feeds(model)["x"]})
    assert "gemm_local failed" in caplog.text


def test_a_fault_in_the_last_row_alone(monkeypatch, caplog):
    plant(monkeypatch, "product_local", old=r"if \(row < ROWS\)", new="if (row < ROWS - 1)")
    model = product("y = Relu(c)", rows=2001)
    assert_agrees(session(model), model, random_feeds(model))
    assert "gemm_local failed" in caplog.text


def test_a_write_outside_the_output(monkeypatch):
    stray = r"\g<1> y[-1 - (get_global_id(0) & 1)] = 0;"
    plant(monkeypatch, "product_local", old=r"(  a \+= outer \* a_outer[^;]*;)", new=stray)
    body = "r = Abs(z) c = MatMul(x, w) j = Concat<axis=1>(r, c) y = Softmax(j)"
    model = make_model("(float[40,96] x, float[40,8] z) => (y)", body, w=(96, 72))
    with pytest.raises(DeviceError, match="it writes outside its output"):
        session(model, kernels={"c": "gemm_local:32x32x1"}).run(random_feeds(model))


def test_a_layer_that_is_empty_at_first_is_checked_when_it_has_work(monkeypatch, caplog):
    plant(monkeypatch, "product_local", "product_registers")
    body = "k = Greater(s, limit) r = Compress<axis=0>(x, k) y = MatMul(r, w)"
    model = make_model("(float[9,96] x, float[9] s) => (y)", body, w=(96, 72), limit=0.0)
    running, feeds = session(model), random_feeds(model)
    assert (running.run(feeds | {"s": -np.ones(9, np.float32)})["y"].shape, caplog.text) == ((0, 72), "")
    assert_agrees(running, model, feeds)
    assert "failed its first-run check" in caplog.text


def test_a_wrong_plain_kernel_turns_no_other_down(monkeypatch, caplog, faults):
    plant(monkeypatch, "gemm_plain")
    assert_agrees(session(), CONV, FEEDS)
    assert faults() == []
    assert caplog.messages == ["conv_local runs unchecked in layer 'c', because gemm_plain gives wrong results itself."]


@pytest.mark.parametrize("module", [checker, plain])
def test_a_check_that_does_not_fit_leaves_the_run_alone(module, monkeypatch, caplog, faults):
    def refuse(*arguments):
        raise OutOfMemoryError("no room")

    monkeypatch.setattr(module, "run_alone", refuse)
    assert_agrees(session(), CONV, FEEDS)
    assert faults() == []
    assert caplog.messages == ["conv_local runs unchecked in layer 'c', because the check does not fit in memory."]


def test_the_plain_kernel_s_work_is_bounded(monkeypatch, faults):
    products, run = [], plain.run_alone
    monkeypatch.setattr(plain, "run_alone", lambda task, *rest: products.append(task.problem) or run(task, *rest))
    model = make_model("(float[64,20000] x, float[20000,64] z) => (y)", "y = MatMul(x, z)")
    assert_agrees(session(model), model, random_feeds(model))
    (problem,) = products
    assert (problem.flops < 2**25, problem.a.shape[-1] <= 8192, faults()) == (True, True, [None])


def test_a_state_advances_once(monkeypatch, caplog):
    plant(monkeypatch, "product_local")
    model = make_model("(float[40,96] x, float[40,72] h) => (y)", "c = MatMul(x, w) y = Add(c, h)", w=(96, 72))
    running, feeds = session(model, state={"h": "y"}), random_feeds(model)
    running.run(feeds)
    assert_close(running.state()["h"], run_onnxruntime(model, feeds)["y"])
    assert "first-run check" in caplog.text


@SLOW
def test_a_training_step_is_as_without_the_check(faults):
    model = make_model(
        "(float[4,3,9,9] x) => (float[4,8] y)",
        "c = Conv<pads=[1,1,1,1]>(x, w) r = Relu(c) p = GlobalAveragePool(r) y = Flatten(p)",
        w=(8, 3, 3, 3),
    )
    trainers = [netconv.Trainer(model, kernel_family="gpu", lr=0.1, check_kernels=each) for each in (True, False)]
    losses = [[trainer.step(random_feeds(model), np.arange(4)) for _ in range(3)] for trainer in trainers]
    assert losses[0] == losses[1]
    assert set(faults()) == {None}


def test_a_plan_is_compiled_without_the_wrong_kernel(monkeypatch, caplog, tmp_path):
    plant(monkeypatch, "product_local")
    netconv.compile(CONV, tmp_path / "m.plan", kernel_family="gpu", check=False)
    assert NOTICE in caplog.text
    assert_agrees(netconv.Session(tmp_path / "m.plan"), CONV, FEEDS)


def test_wrong_attention_runs_as_separate_layers(monkeypatch, caplog):
    plant(monkeypatch, "attention_teams")
    body = "s = MatMul(q, k) m = Add(s, mask) p = Softmax(m) y = MatMul(p, v)"
    mask = np.triu(np.full((9, 9), -np.inf, np.float32), 1)
    model = make_model("(float[2,9,8] q, float[2,8,9] k, float[2,9,8] v) => (y)", body, mask=mask)
    assert_agrees(session(model), model, random_feeds(model))
    assert "attention_teams failed its first-run check" in caplog.text


@pytest.mark.parametrize(
    "body",
    [
        "y = Floor(c)",
        "y = Reciprocal(c)",
        pytest.param("m = Mul(c, big) y = Tanh(m)", marks=SLOW),
        pytest.param("y = Log(c)", marks=SLOW),
        pytest.param("y = Exp(c)", marks=SLOW),
    ],
)
def test_multiplying_in_half_precision_raises_no_alarm(body, monkeypatch, faults):
    """Nor does an epilogue that magnifies its errors."""
    half = "as_{0}(as_{1}({2}) + 0x1000 & ~0x1FFF)"
    rounded = f"sum += {half.format('float', 'int', 'input')} * {half.format('float4', 'int4', 'weights')}"
    plant(monkeypatch, "product_local", old=r"sum \+= \(input\) \* \(weights\)", new=rounded)
    model = product(body, big=100.0)
    session(model, kernels={"c": "gemm_local:32x32x1"}).run(random_feeds(model))
    assert faults() == [None]


def variant_cases(*quick):
    """The cases of `netconv devices --check` whose kernels have a reference, with each variant that takes them."""
    names = (*quick, "3x3 convolution", "first layer", "depthwise", "dense layer", "attention of 11 rows")
    names += ("maximum of rows", "layer normalization", "depthwise weight gradient", "weights that change")
    names += ("integer convolution", "integer depthwise", "attention scores", "channels in eights")
    cases = {case.name: case for case in CASES}
    return [pytest.param(cases[name], id=name, marks=() if name in quick else SLOW) for name in names]


@pytest.mark.parametrize(
    "case", variant_cases("integer product", "quantized weights", "softmax", "global pool", "weight gradient")
)
def test_each_variant_passes_and_fails_with_a_fault(case, monkeypatch, faults, request):
    model, inputs, _ = _prepare(case)
    target, case = target_of(find_device(), "gpu"), replace(case, tries_every_tile=False)
    runs = [
        (kernel, precision)
        for precision in case.precisions
        for kernel in _kernels(model, case, target, precision)
        if "plain" not in kernel and kernel != "elementwise"
    ]
    runs = runs if request.node.get_closest_marker("slow") else runs[:1]
    for kernel, precision in runs:
        session(model, kernels={"tested": kernel}, precision=precision).run(inputs)
    assert set(faults()) == {None}

    def with_fault(task, *rest):
        stored = run_alone(task, *rest)
        return stored * 1.1 if task.layer.name == "tested" else stored

    monkeypatch.setattr(checker, "run_alone", with_fault)
    monkeypatch.setattr(checker, "read_verdict", lambda path: None)
    for kernel, precision in runs:
        with pytest.raises(DeviceError, match=r"Layer 'tested': \w+ failed its first-run check"):
            session(model, kernels={"tested": kernel}, precision=precision).run(inputs)
