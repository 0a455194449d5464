"""A plan is data: it can be turned into bytes, and run where neither the compiler nor onnx is loaded."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import netconv
from netconv.runtime.device.devices import find_device
from netconv.runtime.execution.standalone import StandalonePlan
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.plan.serialization import from_bytes, to_bytes
from netconv.runtime.plan.specialization import PackedConstant
from tests.support import round_trips
from tests.support.graphs import assert_close, convert, make_model, random_feeds, run_onnxruntime
from tests.support.small_decoder import PAIRS, empty_caches, small_decoder, step_feeds

SEARCH = make_model(
    "(float[N,4] x, int64 n) => (y)",
    """m = Greater(x, zero)  r = ReduceMax<axes=[1], keepdims=0>(x)  k = Greater(r, zero)  c = Compress<axis=0>(x, k)
    y = Loop(n, yes, c) <body = b (int64 i, bool go, float[?,4] v) => (bool on, float[?,4] u) {
        p = MatMul(v, w)  u = Tanh(p)  on = Identity(go) }>""",
    zero=0.0,
    yes=True,
    w=(4, 4),
)
RUN_ALONE = """
import sys
import numpy as np
from netconv.runtime.device.devices import find_device
from netconv.runtime.execution.standalone import StandalonePlan
from netconv.runtime.plan.serialization import from_bytes

plan = from_bytes(open("m.plan", "rb").read())
np.save("y.npy", StandalonePlan(plan, find_device()).run(dict(np.load("inputs.npz")))["y"])
unwanted = ("onnx", "jinja2", "netconv.runtime.compiler", "netconv.ir", "netconv.analysis", "netconv.kernels")
print([name for name in sys.modules if name.startswith(unwanted)])
"""


def plan_after(model, *feeds, **options):
    session = netconv.Session(convert(model), **options)
    for each in feeds:
        session.run(each)
    with inspecting(session) as inspector:
        return inspector.plan()


def search_feeds(rows, seed=0):
    return random_feeds(SEARCH, seed, N=rows) | {"n": np.array(3)}


def test_a_plan_runs_at_new_sizes_without_the_compiler_or_onnx(tmp_path):
    (tmp_path / "m.plan").write_bytes(to_bytes(plan_after(SEARCH, *map(search_feeds, (5, 6, 7, 8)))))
    np.savez(tmp_path / "inputs.npz", **(feeds := search_feeds(9, seed=1)))
    assert subprocess.check_output([sys.executable, "-c", RUN_ALONE], cwd=tmp_path, text=True).strip() == "[]"
    assert_close(np.load(tmp_path / "y.npy"), run_onnxruntime(SEARCH, feeds)["y"])


def test_a_decoder_keeps_its_state_in_a_plan_from_bytes():
    decoder = small_decoder()
    steps = [step_feeds(5, 0) | empty_caches(), *(step_feeds(1, past) for past in range(5, 70))]
    session = netconv.Session(convert(decoder), state=PAIRS)
    expected = [session.run(feeds) for feeds in steps]
    with inspecting(session) as inspector:
        standalone = StandalonePlan(from_bytes(to_bytes(inspector.plan())), inspector.device)
    for feeds, outputs in zip(steps, expected, strict=True):
        round_trips.assert_same_bits(standalone.run(feeds), outputs)


def test_a_size_without_a_specialization_is_refused():
    model = make_model("(float[N,4] x) => (y)", "y = Neg(x)")
    standalone = StandalonePlan(plan_after(model, random_feeds(model, N=3)), find_device())
    with pytest.raises(netconv.NetconvError, match=r"not compiled for 'x' as \[5, 4\]"):
        standalone.run(random_feeds(model, N=5))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "damaged"),
        (lambda data: data[:200] + bytes([data[200] ^ 1]) + data[201:], "damaged"),
        (lambda data: data[:12] + b"\2" + data[13:], "version 2"),
        (lambda data: b"", "not a netconv plan"),
    ],
)
def test_damaged_bytes_are_refused(damage, message):
    with pytest.raises(netconv.NetconvError, match=message):
        from_bytes(damage(to_bytes(plan_after(SEARCH, search_feeds(5)))))


def test_the_round_trip_check_sees_a_changed_constant():
    model = make_model("(float[2,4] x) => (y)", "y = MatMul(x, w)", w=(4, 4))
    feeds = random_feeds(model)
    standalone = StandalonePlan(plan := plan_after(model, feeds), find_device())
    run = round_trips.Run(standalone.executor, feeds, standalone.run(feeds), {})
    round_trips.repeat(run)
    (specialization,) = plan.segments[0].specializations
    buffers = [
        b._replace(constant=PackedConstant(-b.constant.array)) if b.constant else b for b in specialization.buffers
    ]
    segment = plan.segments[0]._replace(specializations=(replace(specialization, buffers=tuple(buffers)),))
    with pytest.raises(AssertionError, match="other bits"):
        round_trips.repeat(
            replace(run, executor=StandalonePlan(replace(plan, segments=(segment,)), find_device()).executor)
        )
