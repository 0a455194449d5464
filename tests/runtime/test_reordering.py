"""Reordering a state on the device, against NumPy's indexing and ONNX Runtime."""

import itertools
import re

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import netconv
from examples.beam_search import search
from netconv.runtime.device.opencl import cl
from netconv.runtime.execution.copier import Copier
from tests.runtime.test_interrupts import interrupt_at_each_call
from tests.support.c_runner import CError, CSession
from tests.support.graphs import assert_close, convert, make_model, random_feeds, run_onnxruntime
from tests.support.plans import DECODER_SIZES, compiled
from tests.support.reference_decoder import ReferenceDecoder
from tests.support.small_decoder import PAIRS, small_decoder, step_feeds

DECODER = small_decoder()
# Each layout of a cache, a sum, a constant state, a counter, and a state that takes another's old value.
MIXED = make_model(
    """(float[B,2,T,3] x, float[B,2,P,3] usual, float[P,2,B,3] time_first, float[2,B,P,3] stacked, float[2,P,B,3] both,
        float16[B,2,P,3] narrow, float[2,B,3] total, float[2,B,3] delayed, float[B,5] heard, float[1] count)
    => (y, usual2, time_first2, stacked2, both2, narrow2, total2, delayed2, count2)""",
    """usual2 = Concat<axis=2>(usual, x)
    a = Transpose<perm=[2,1,0,3]>(x)  time_first2 = Concat<axis=0>(time_first, a)
    b = Transpose<perm=[1,0,2,3]>(x)  stacked2 = Concat<axis=2>(stacked, b)
    c = Transpose<perm=[1,2,0,3]>(x)  both2 = Concat<axis=1>(both, c)
    d = Cast<to=10>(x)  narrow2 = Concat<axis=2>(narrow, d)
    e = ReduceMax<axes=[2], keepdims=0>(b)  total2 = Add(total, e)  delayed2 = Identity(total)
    count2 = Add(count, one)  y = Neg(heard)""",
    one=1.0,
)
AXES = {"usual": 0, "time_first": 2, "stacked": 1, "both": 2, "narrow": 0, "total": 1, "delayed": 1, "heard": 0}
MIXED_PAIRS = {name: f"{name}2" for name in (*AXES, "count")} | {"heard": "heard"}
MIXED_SIZES = {"B": (1, 5), "T": (1, 70), "P": (0, 500)}

REORDERINGS = st.lists(st.integers(0, 4), min_size=1, max_size=5) | st.lists(st.integers(0, 3), min_size=4, max_size=4)
# A number is a run that appends so many positions, and None a run that is given the state with other values.
ACTIONS = st.lists(st.sampled_from([1, 1, 1, 2, 61, None]) | REORDERINGS, min_size=6, max_size=14)


def follow(actions, run, reorder, read):
    """Compares the state with that of ONNX Runtime and NumPy after each action."""
    state = random_feeds(MIXED, B=2, P=1)
    del state["x"]
    for seed, action in enumerate([None, *actions]):
        rows = len(state["heard"])
        if isinstance(action, list):
            reorder(indices := [index % rows for index in action])
            state |= {name: state[name].take(indices, axis) for name, axis in AXES.items()}
        elif state["usual"].shape[2] < 400:
            feeds = {"x": random_feeds(MIXED, seed, B=rows, T=action or 1)["x"]}
            if action is None:
                feeds |= {name: np.flip(array) * array.dtype.type(-1) for name, array in state.items()}
            run(feeds)
            outputs = run_onnxruntime(MIXED, state | feeds) | {"heard": (state | feeds)["heard"]}
            state = {name: outputs[output] for name, output in MIXED_PAIRS.items()}
        for name, array in state.items():
            np.testing.assert_array_equal(read(name), array, name, strict=True)


@pytest.mark.parametrize("family", [pytest.param("gpu", marks=pytest.mark.slow), "cpu"])
def test_any_order_of_runs_and_reorderings(family, device):
    session = netconv.Session(convert(MIXED), device=device.index, kernel_family=family, state=MIXED_PAIRS)

    @settings(max_examples=25)
    @given(ACTIONS)
    def check(actions):
        session.reset()
        follow(actions, session.run, session.reorder_state, lambda name: session.state()[name])

    check()
    # Beams that part and meet again, while the caches outgrow their capacity and the state is then replaced.
    orders = np.random.default_rng(0).integers(0, 4, (12, 4)).tolist()
    actions = [56, *itertools.chain.from_iterable((order, 1) for order in orders), *orders[:2], None, *orders[2:]]
    follow(actions, session.run, session.reorder_state, lambda name: session.state()[name])


@pytest.mark.slow
def test_any_order_in_a_plan_from_python_and_c(tmp_path):
    path = compiled(MIXED, tmp_path, input_shape=MIXED_SIZES, state=MIXED_PAIRS)
    session, in_c = netconv.Session(path), CSession(path)
    axes = [AXES.get(port.name, -1) for port in session.inputs]

    @settings(max_examples=40)
    @given(ACTIONS)
    def check(actions):
        follow(actions, session.run, session.reorder_state, lambda name: session.state()[name])
        follow(actions, in_c.run, lambda indices: in_c.reorder_state(indices, axes), in_c.read_state)

    check()


def beams_after(count, session):
    return next(itertools.islice(search(session, [3, 1, 4], 4), count, None))


@pytest.fixture(scope="module")
def beam_plan(tmp_path_factory):
    sizes = DECODER_SIZES | {"length": (1, 3)}
    return compiled(DECODER, tmp_path_factory.mktemp("beams"), input_shape=sizes, batch=(1, 4), state="auto")


class WithoutPositions:
    """The small decoder takes no `position_ids`."""

    def __init__(self, session, *axes):
        self.reset = session.reset
        self.run = lambda feeds: session.run({name: feeds[name] for name in ("input_ids", "attention_mask")})
        self.reorder_state = lambda indices: session.reorder_state(indices, *axes)


def test_the_example_finds_onnxruntimes_beams(beam_plan, tmp_path):
    onnx.save(DECODER, tmp_path / "m.onnx")
    expected = beams_after(70, WithoutPositions(ReferenceDecoder(tmp_path / "m.onnx")))
    assert len(np.unique(expected, axis=0)) == 4
    sessions = [(netconv.Session(DECODER, state=PAIRS),), (netconv.Session(beam_plan),), (CSession(beam_plan), [0] * 4)]
    for arguments in sessions:
        np.testing.assert_array_equal(beams_after(70, WithoutPositions(*arguments)), expected)


def started(batch=3, length=5, **options):
    session = netconv.Session(convert(DECODER), state=PAIRS, **options)
    session.run(step_feeds(length, 0, batch))
    return session


def assert_state(session, expected):
    np.testing.assert_equal(session.state(), expected)


def test_half_storage():
    session = started(precision="fp16")
    expected = {name: cache[[2, 2, 0, 1]] for name, cache in session.state().items()}
    session.reorder_state([2, 2, 0, 1])
    assert_state(session, expected)
    feeds = step_feeds(1, 5, 4)
    assert_close(session.run(feeds)["logits"], run_onnxruntime(DECODER, expected | feeds)["logits"], 1e-2)


@pytest.fixture
def copied_bytes(monkeypatch):
    sizes, copy = [], Copier.copy_rects

    def counting(self, copies):
        sizes.append(sum(width * height for width, height in (each.region for each in copies)))
        copy(self, copies)

    monkeypatch.setattr(Copier, "copy_rects", counting)
    return sizes


def test_only_what_the_beams_do_not_share_is_copied(copied_bytes):
    session, position_bytes = started(1, 200), 2 * 16 * 4
    session.reorder_state([0] * 4)
    for past in range(200, 210):
        copied_bytes.clear()
        session.run(step_feeds(1, past, 4))
        session.reorder_state([1, 1, 0, 1])
    assert 0 < sum(copied_bytes) <= 4 * 3 * position_bytes
    copied_bytes.clear()
    session.reorder_state([0, 1, 2, 3])
    assert not sum(copied_bytes)


def test_an_encoders_result_is_copied_only_when_the_batch_grows(copied_bytes):
    model = make_model("(float[B,2] x, float[B,2] heard) => (y)", "y = Add(x, heard)")
    session, x = netconv.Session(model, state={"heard": "heard"}), np.zeros((4, 2), "f")
    session.run({"x": x[:1], "heard": np.array([[1, 2]], "f")})
    for indices in ([0, 0, 0, 0], [3, 1, 1, 0], [2, 2, 2, 1]):
        session.reorder_state(indices)
        assert session.run({"x": x})["y"].tolist() == [[1, 2]] * 4
    assert sum(copied_bytes) == x.nbytes


def recurrent(batch):
    signature = f"(float[T,{batch},3] x, float[2,{batch},4] h0, float[2,{batch},4] c0) => (y, hn, cn)"
    body = 'y, hn, cn = LSTM<hidden_size=4, direction="bidirectional">(x, w, r, , , h0, c0)'
    model = make_model(signature, body, w=(2, 16, 3), r=(2, 16, 4))
    session = netconv.Session(model, state={"h0": "hn", "c0": "cn"})
    session.run({"x": random_feeds(model, **{batch: 2})["x"]})
    return session


@pytest.mark.parametrize(
    ("batch", "axis"), [("batch_size", None), ("s77", 1), ("s77", {"h0": -2, "c0": np.int64(1)}), ("2", 1)]
)
def test_a_batch_that_is_not_the_first_axis(batch, axis):
    session = recurrent(batch)
    expected = {name: state[:, ::-1] for name, state in session.state().items()}
    session.reorder_state(np.array([1, 0], np.uint8), axis=axis)
    assert_state(session, expected)


@pytest.mark.parametrize(
    ("batch", "indices", "axis", "message"),
    [
        ("s77", [1, 0], None, "does not say which axis of the state 'h0' [2, s77, 4] is the batch"),
        ("2", [1, 0], None, "does not say which axis"),
        ("batch_x_heads", [1, 0], {"h0": 1}, "does not say which axis of the state 'c0'"),
        ("2", [1, 0, 0], 1, "is fixed at 2, so it cannot take 3 rows"),
        ("B", [1, 0], 3, "has no axis 3"),
        ("B", [1, 0], {"hn": 1}, "there is no state 'hn'"),
        ("B", [1, 0], {"h0": None, "c0": None}, "No state has a batch"),
        ("B", [1, 0, 0, 0], {"c0": 2}, "'h0' has 2 rows, but 'c0' has 4"),
        ("B", [1, 0], "1", "axis must be"),
        ("B", [0, 2], None, "There is no row 2. The state has 2"),
        ("B", [-1], None, "There is no row -1"),
        *(("B", bad, None, "flat list") for bad in ([], [[0]], [0.0], [True], 0, None, "01", [0, [1]], [2**70])),
    ],
)
def test_a_bad_request_leaves_the_state(batch, indices, axis, message):
    session = recurrent(batch)
    before = session.state()
    with pytest.raises(netconv.NetconvError, match=re.escape(message)):
        session.reorder_state(indices, axis=axis)
    assert_state(session, before)


def test_a_length_that_is_named_like_a_batch_is_not_taken_for_one():
    model = make_model(
        "(float[1,T] x, float[1,N] past) => (y, present)", "present = Concat<axis=1>(past, x) y = Neg(x)"
    )
    session, x = netconv.Session(model, state="auto"), np.arange(3, dtype="f")[None]
    session.run(x)
    with pytest.raises(netconv.NetconvError, match="does not say which axis"):
        session.reorder_state([0])
    session.reorder_state([2, 0], axis=1)
    session.run(x)
    assert_state(session, {"past": np.array([[2, 0, 0, 1, 2]], "f")})


def test_there_must_be_a_state():
    with pytest.raises(netconv.NetconvError, match="keeps no state"):
        netconv.Session(DECODER).reorder_state([0])
    with pytest.raises(netconv.NetconvError, match="until a run has succeeded"):
        netconv.Session(DECODER, state=PAIRS).reorder_state([0])


def test_a_plan_refuses_a_batch_outside_its_range(beam_plan):
    session, in_c = netconv.Session(beam_plan), CSession(beam_plan)
    with pytest.raises(CError, match="until a run has succeeded"):
        in_c.reorder_state([0], [0] * 4)
    for each in (session, in_c):
        each.run(step_feeds(3, 0, 2))
    before = session.state()
    with pytest.raises(netconv.NetconvError, match="compiled for --input-shape batch=1:4"):
        session.reorder_state([0] * 5)
    assert_state(session, before)
    refusals = {"cannot take 5 rows": ([0] * 5, [0] * 4), "no row 2": ([2], [0] * 4), "no axis 4": ([1], [0, 0, 0, 4])}
    for message, arguments in (refusals | {"one or more": ([], [0] * 4), "No state has": ([0], [-1] * 4)}).items():
        with pytest.raises(CError, match=message):
            in_c.reorder_state(*arguments)
        np.testing.assert_equal({name: in_c.read_state(name) for name in PAIRS}, before)


def with_both_buffers_in_use(session):
    """Returns the state, whose rows differ."""
    session.reset()
    session.run(step_feeds(5, 0, 3))
    for length in (5, 6):
        session.reorder_state([1, 2, 0])
        session.run(step_feeds(1, length, 3))
    return session.state()


def assert_whole(session, before):
    assert_state(session, before)
    session.reorder_state([2, 0, 1])  # the spare buffers held most of this, unless the failed call has written to them
    assert_state(session, {name: cache[[2, 0, 1]] for name, cache in before.items()})


def test_a_reordering_that_is_interrupted_at_any_call_leaves_the_state():
    before = with_both_buffers_in_use(session := started())

    def check():
        assert not session._lock.locked()
        assert_whole(session, before)
        with_both_buffers_in_use(session)

    interrupt_at_each_call(lambda: session.reorder_state([1, 1, 0]), check, more_calls_than=20)
    assert_state(session, {name: cache[[1, 1, 0]] for name, cache in before.items()})


def test_a_reordering_that_stops_between_two_copies_leaves_the_state(monkeypatch):
    before, copy, count = with_both_buffers_in_use(session := started()), cl.enqueue_copy, itertools.count()

    def fourth_fails(*arguments, **keywords):
        if next(count) == 3:
            raise KeyboardInterrupt
        return copy(*arguments, **keywords)

    monkeypatch.setattr(cl, "enqueue_copy", fourth_fails)
    with pytest.raises(KeyboardInterrupt):
        session.reorder_state([1, 1, 0])
    assert_whole(session, before)
