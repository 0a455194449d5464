"""A run like the last few is repeated from a recording. A caller can tell only by the time."""

import weakref

import numpy as np
import pytest
import torch

import netconv
from netconv.onnxruntime import InferenceSession
from netconv.runtime.execution.executor import Executor
from netconv.runtime.inspection.inspector import inspecting
from tests.runtime.test_interrupts import interrupt_at_each_call
from tests.support.graphs import assert_agrees, assert_close, make_model, random_feeds, run_onnxruntime
from tests.support.plans import compiled

pytestmark = pytest.mark.merges

DOUBLING = make_model("(float[N,4] x) => (y)", "y = Add(x, x)")
SUMMING = make_model("(float[N,4] x, float[N,4] total) => (y, next)", "next = Add(total, x) y = Neg(next)")
ONES = np.ones((2, 4), np.float32)


@pytest.fixture
def ordinary(monkeypatch, cpu_device):
    """Gets an entry for each run that no recording makes."""
    runs, attempt = [], Executor.attempt
    monkeypatch.setattr(Executor, "attempt", lambda *given: runs.append(1) or attempt(*given))
    return runs


def recorded(model, feeds, ordinary, **options):
    session = netconv.Session(model, **{"device": "cpu"} | options)
    for _ in range(4):
        session.run(feeds)
    ordinary.clear()
    session.run(feeds)
    assert not ordinary
    return session


@pytest.mark.parametrize(
    "given",
    [
        lambda x: x,
        lambda x: {"x": x},
        lambda x: (x,),
        torch.from_numpy,
        np.asfortranarray,
        lambda x: x.repeat(2, 1)[:, ::2],
    ],
)
def test_every_form_of_input(given, ordinary, device):
    session = recorded(DOUBLING, ONES, ordinary, device=device.index)
    x = random_feeds(DOUBLING, N=2)["x"]
    assert_close(session.run(given(x))["y"], 2 * x)
    assert not ordinary


def test_arrays_stay_the_callers_own(ordinary):
    session, x = recorded(DOUBLING, ONES, ordinary), 3 * ONES
    first, held = session.run(x)["y"], weakref.ref(x)
    del x
    assert held() is None
    session.run(ONES)["y"][...] = 0
    assert_close(first, 6 * ONES)
    assert first.flags.owndata


@pytest.mark.parametrize(
    "wrong",
    [ONES.astype("f8"), ONES.astype(">f4"), ONES[0], ONES[:, :1], {"z": ONES}, {"x": ONES, "z": ONES}, {}, None],
)
def test_wrong_inputs_are_still_refused(wrong, ordinary):
    with pytest.raises(netconv.NetconvError, match="The model expects"):
        recorded(DOUBLING, ONES, ordinary).run(wrong)


@pytest.mark.parametrize("seed", range(2))
def test_any_order_of_calls_gives_what_numpy_does(seed, ordinary, tmp_path):
    """The state is set, read, reordered and reset, the batch changes, and a profile borrows the launcher."""
    state = {"total": "next"}
    if seed:
        session = netconv.Session(compiled(SUMMING, tmp_path, state=state, batch=(1, 3), device="cpu"))
    else:
        session = netconv.Session(SUMMING, state=state, device="cpu")
    random, total = np.random.default_rng(seed), 0 * ONES
    for action in [20, *random.integers(40, size=400)]:
        x = random.integers(-9, 9, total.shape).astype(np.float32)
        feeds = {"x": x}
        if action == 0:
            session.reset()
            total = 0 * x
        elif action == 1:
            session.reorder_state(rows := random.integers(len(total), size=random.integers(1, 4)))
            total, feeds["x"] = total[rows], x[rows]
        elif action == 2:
            feeds["total"] = total = x + 1
        elif action == 3:
            assert_close(session.state()["total"], total)
        elif action == 4 and not seed:
            with inspecting(session) as inspector:
                inspector.replay({"x": x + 5})
        total = total + feeds["x"]
        assert_close(session.run(feeds)["y"], -total)
    assert len(ordinary) < 200


def test_a_state_that_does_not_fit_still_gets_its_advice(ordinary):
    session = recorded(SUMMING, ONES, ordinary, state={"total": "next"})
    with pytest.raises(netconv.NetconvError, match="reset it"):
        session.run(np.ones((3, 4), np.float32))
    assert_close(session.run(ONES)["y"], -6 * ONES)


def test_an_interrupt_at_any_call_leaves_the_state(ordinary):
    session = recorded(SUMMING, ONES, ordinary, state={"total": "next"})

    def check():
        assert not session._lock.locked()
        assert_close(session.state()["total"], 5 * ONES)

    assert_close(interrupt_at_each_call(lambda: session.run(ONES), check)["y"], -6 * ONES)
    assert not ordinary


def test_an_input_whose_elements_decide_a_shape(ordinary):
    model = make_model("(float[2,4] x, int64[2] shape) => (y)", "n = Neg(x) y = Reshape(n, shape)")
    session = recorded(model, {"x": ONES, "shape": np.array([4, 2])}, ordinary)
    assert session.run({"x": ONES, "shape": np.array([1, 8])})["y"].shape == (1, 8)


def test_outputs_that_are_parts_inputs_or_constants(ordinary):
    body = "n = Neg(x) a, b = Split<axis=1>(n) same = Identity(x) c = Identity(k) size = Shape(x) again = Identity(a)"
    model = make_model("(float[1,4] x) => (a, b, same, c, size, again)", body, k=(3,))
    assert_agrees(recorded(model, ONES[:1], ordinary), model, random_feeds(model))
    assert not ordinary


def test_outputs_that_are_parts_of_the_state(ordinary):
    body = "next = Add(total, x) y = Identity(next) new, rest = Split<axis=1>(next) old, more = Split<axis=1>(total)"
    model = make_model("(float[1,4] x, float[1,4] total) => (y, rest, more, next)", body)
    x = np.float32([[1, 2, 3, 4]])
    outputs = recorded(model, x, ordinary, state={"total": "next"}).run(x)
    assert [each.tolist() for each in outputs.values()] == [[[6, 12, 18, 24]], [[18, 24]], [[15, 20]]]


def test_any_byte_but_zero_is_true(ordinary):
    model = make_model("(bool[3] x) => (y)", "y = Cast<to=1>(x)")
    session = recorded(model, np.zeros(3, bool), ordinary)
    assert session.run(np.uint8([0, 1, 255]).view(bool))["y"].tolist() == [0, 1, 1]


def test_random_operators_go_on_drawing(cpu_device):
    session = netconv.Session(make_model("(float[2,4] x) => (y)", "y = RandomNormalLike(x)"), device="cpu")
    assert len({session.run(ONES)["y"].tobytes() for _ in range(8)}) == 8


def test_an_index_out_of_range_is_an_error_and_no_later_run_is(ordinary):
    model = make_model("(int64[2] i) => (y)", "y = Gather(table, i)", table=(5, 4))
    session = recorded(model, np.array([0, 1]), ordinary)
    with pytest.raises(netconv.NetconvError, match="out of range"):
        session.run(np.array([0, 5]))
    assert_agrees(session, model, {"i": np.array([4, 2])})


def test_an_overflow_of_half_is_still_seen(ordinary):
    model = make_model("(float[2,4] x) => (y)", "a = MatMul(x, w) y = MatMul(a, w)", w=(4, 4))
    session = recorded(model, ONES, ordinary, precision="fp16")
    assert_agrees(session, model, {"x": 1e6 * ONES}, 1e-2)
    assert session.widened


def test_under_onnx_runtimes_interface(ordinary):
    session = InferenceSession(SUMMING.SerializeToString())
    for seed in range(8):
        expected = run_onnxruntime(SUMMING, feeds := random_feeds(SUMMING, seed))
        for names in (["next", "y"], ["y"]):
            for name, array in zip(names, session.run(names, feeds), strict=True):
                assert_close(array, expected[name])
    assert len(ordinary) == 3
    with pytest.raises(Exception, match="Invalid output name: z"):
        session.run(["z"], feeds)
