"""State on the device, against ONNX Runtime with the state passed as arrays."""

import sys

import numpy as np
import pytest

import netconv
from netconv.runtime.execution.copier import Copier
from netconv.runtime.session import engine_and_lock
from tests.support.graphs import assert_close, convert, make_model, plan_facts, random_feeds, run_onnxruntime
from tests.support.small_decoder import PAIRS, empty_caches, small_decoder, step_feeds

DECODER = small_decoder()


def assert_follows(session, model, pairs, state, steps, tolerance=1e-5):
    """Returns the last state."""
    for feeds in steps:
        expected, actual = run_onnxruntime(model, state | feeds), session.run(feeds)
        state = {name: expected.pop(output) for name, output in pairs.items()}
        assert (list(actual), session.state().keys()) == (list(expected), pairs.keys())
        for name, value in (actual | session.state()).items():
            assert_close(value, (expected | state)[name], tolerance)
    return state


def steps_of(counts, batch=1, past=0):
    return [step_feeds(new, past + sum(counts[:index]), batch) for index, new in enumerate(counts)]


@pytest.mark.parametrize("family", ["gpu", "cpu"])
def test_a_cache_grows_past_its_capacity_and_starts_anew(family, device, caplog):
    session = netconv.Session(convert(DECODER), device=device.index, kernel_family=family, state="auto")
    assert "'past_key_values.0.key' from 'present.0.key'" in caplog.text
    assert session.state() == {}
    assert_follows(session, DECODER, PAIRS, empty_caches(), steps_of([5, 1, 1, 55, 1, 1, 1, 200, 1]))
    session.reset()
    assert_follows(session, DECODER, PAIRS, empty_caches(3), steps_of([1, 1, 1], batch=3))


@pytest.mark.measures_memory
@pytest.mark.parametrize("family", ["cpu", "gpu"])
def test_a_cache_is_freed_once_it_is_outgrown_or_reset(family):
    session = netconv.Session(convert(DECODER), kernel_family=family, state=PAIRS)
    executor, buffers = engine_and_lock(session)[0].executor, []
    for feeds in steps_of([63, 1, 1]):
        session.run(feeds)
        buffers.append(next(iter(executor.state.values())).place[0])
    del buffers[1]  # the same as the first, as 64 tokens still fit

    def held():  # a buffer takes no weak reference
        return [sys.getrefcount(buffers[index]) > 2 for index in (0, 1)]

    assert held() == [False, True]
    session.reset()
    assert held() == [False, False]
    assert_follows(session, DECODER, PAIRS, empty_caches(), steps_of([5, 1, 1]))


def test_half_precision():
    session = netconv.Session(convert(DECODER), state=PAIRS, precision="fp16")
    assert_follows(session, DECODER, PAIRS, empty_caches(), steps_of([5, 1, 1]), 1e-2)


def test_a_step_copies_only_what_is_new():
    feeds = random_feeds(DECODER, batch=1, past=300) | step_feeds(1, 300)
    tasks = plan_facts(netconv.Session(convert(DECODER), state=PAIRS), feeds).schedule.tasks
    assert sum(task.problem.output.view.size for task in tasks if task.layer.type == "Concat") <= 2 * 16


APPENDING = {
    "beside a search": "present = Concat<axis=1>(past, x)  y = ReduceSum(present)  z = NonZero(x)",
    "after a search": """z = NonZero(x)  n = Size(z)  f = Cast<to=1>(n)  t = Transpose(z)  v = GatherND(x, t)
        s = ReduceSum(v)  new = Add(x, s)  present = Concat<axis=1>(past, new)  y = ReduceSum(present)""",
    "read by a later segment": """present = Concat<axis=1>(past, x)  z = NonZero(x)  t = Transpose(z)
        v = GatherND(present, t)  y = Exp(v)""",
    "read by an earlier segment": """old = Mul(past, past)  s = ReduceSum(old)  m = Less(x, s)  z = NonZero(m)
        t = Transpose(z)  v = GatherND(x, t)  y = ReduceSum(v)  new = Add(x, y)  present = Concat<axis=1>(past, new)""",
    "in a branch": """s = ReduceSum<keepdims=0>(x)  c = Less(s, big)  z = NonZero(x)
        present = If(c) <then_branch = a () => (p) { p = Concat<axis=1>(past, x) },
                         else_branch = b () => (q) { q = Neg(past) }>  y = ReduceSum(present)""",
}


def appending_model(name):
    return make_model("(float[2,T,3] x, float[2,P,3] past) => (y, z, present)", APPENDING[name], big=1e9)


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("name", APPENDING)
def test_a_cache_grows_in_place_in_a_model_of_several_segments(name, family, monkeypatch):
    model, pairs = appending_model(name), {"past": "present"}
    session = netconv.Session(convert(model), state=pairs, kernel_family=family)
    sizes = [5, 1, 1, 60, 1, 1, 1, 1]
    steps = [{"x": random_feeds(model, seed, T=size)["x"] / 100} for seed, size in enumerate(sizes)]
    state = assert_follows(session, model, pairs, {"past": np.zeros((2, 0, 3), np.float32)}, steps, 1e-4)
    with monkeypatch.context() as patch:
        patch.setattr(Copier, "copied", lambda *_: pytest.fail("it copied the cache"))
        for feeds in steps[-3:]:
            state = {"past": run_onnxruntime(model, state | feeds)["present"]}
            session.run(feeds)
    tasks = plan_facts(session, steps[-1]).schedule.tasks
    assert all(task.problem.output.view.size <= 18 for task in tasks if task.layer.type in ("Concat", "Copy"))
    assert_follows(session, model, pairs, state, steps[:2], 1e-4)


@pytest.mark.parametrize("other", ["Neg(x)", "NonZero(x)"])
@pytest.mark.parametrize(
    "body",
    [
        "new_a = Concat<axis=1>(a, x)  new_b = Identity(new_a)",
        "new_a = Concat<axis=1>(a, x)  new_b = Identity(a)",
        """c = Less(k, one)  new_a, new_b = If(c) <
        then_branch = t () => (p, q) { p = Concat<axis=1>(a, x)  q = Identity(a) },
        else_branch = e () => (r, s) { r = Identity(b)  s = Identity(a) }>""",
    ],
    ids=["equal", "earlier", "swapped"],
)
def test_a_cache_never_grows_into_another_state(body, other):
    signature = "(float[2,1] x, float k, float[2,P] a, float[2,Q] b) => (z, new_a, new_b)"
    model, pairs = make_model(signature, f"{body}  z = {other}", one=1.0), {"a": "new_a", "b": "new_b"}
    state = {"a": np.ones((2, 2), np.float32), "b": np.zeros((2, 3), np.float32)}
    steps = [{"x": random_feeds(model, n)["x"], "k": np.array(k, np.float32)} for n, k in enumerate([0, 0, 2, 0, 2, 0])]
    steps[0] |= state
    assert_follows(netconv.Session(convert(model), state=pairs), model, pairs, state, steps)


def test_a_given_state_is_set_and_copied():
    session = netconv.Session(convert(DECODER), state=PAIRS)
    assert_follows(session, DECODER, PAIRS, empty_caches(), steps_of([4]))
    saved = session.state()
    session.run(step_feeds(9, 4))
    given = {name: value.copy() for name, value in saved.items()}
    state = assert_follows(session, DECODER, PAIRS, saved, [step_feeds(1, 4) | given])
    for name, value in given.items():
        np.testing.assert_array_equal(value, saved[name])
        value[...] = np.nan
    assert_follows(session, DECODER, PAIRS, state, steps_of([1], past=5))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (step_feeds(1, 4) | {"input_ids": np.array([[50]])}, "out of range"),
        (step_feeds(100, 4) | {"input_ids": np.full((1, 100), 50)}, "out of range"),
        (step_feeds(1, 0) | empty_caches() | {"input_ids": np.array([[50]])}, "out of range"),
        (step_feeds(1, 7), "reset it"),
        (step_feeds(1, 4, batch=2), "reset it"),
        ({}, "missing"),
    ],
)
def test_a_failed_run_leaves_the_state(bad, message):
    session = netconv.Session(convert(DECODER), state=PAIRS)
    state = assert_follows(session, DECODER, PAIRS, empty_caches(), steps_of([3, 1]))
    with pytest.raises(netconv.NetconvError, match=message):
        session.run(bad)
    assert_follows(session, DECODER, PAIRS, state, steps_of([1, 2], past=4))


STREAMS = {
    "recurrent": (
        "(float[T,B,3] x, float[1,B,4] h0, float[1,B,4] c0) => (y, hn, cn)",
        "y, hn, cn = LSTM<hidden_size=4>(x, w, r, , , h0, c0)",
        {"w": (1, 16, 3), "r": (1, 16, 4)},
        {"h0": "hn", "c0": "cn"},
    ),
    "sliding window": (
        "(float[B,3,T] x, float[B,3,2] cache_in) => (y, cache_out)",
        "all = Concat<axis=2>(cache_in, x) y = Conv(all, w) cache_out = Slice(all, start, end, axis)",
        {"w": (5, 3, 3), "start": [-2], "end": [2**62], "axis": [2]},
        {"cache_in": "cache_out"},
    ),
    "swapped": (
        "(float[B,T] x, float[B,1] state_a, float[B,1] state_b) => (y, new_state_a, new_state_b)",
        "y = Add(x, state_a) new_state_a = Identity(state_b) new_state_b = ReduceMax<axes=[1]>(y)",
        {},
        {"state_a": "new_state_a", "state_b": "new_state_b"},
    ),
    "delayed input": (
        "(float[B,2] x, float[B,2] state) => (y, stateN)",
        "y = Sub(x, state) stateN = Identity(x)",
        {},
        {"state": "stateN"},
    ),
}


@pytest.mark.parametrize("name", STREAMS)
def test_streams_start_from_zeros(name):
    signature, body, weights, pairs = STREAMS[name]
    model = make_model(signature, body, **weights)
    session = netconv.Session(convert(model), state="auto")
    for batch in (2, 1):
        steps = [{"x": random_feeds(model, seed, B=batch, T=size)["x"]} for seed, size in enumerate([3, 1, 7, 7, 2])]
        zeros = {key: np.zeros_like(value) for key, value in random_feeds(model, B=batch).items() if key in pairs}
        assert_follows(session, model, pairs, zeros, steps)
        session.reset()


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"past_key_values.0.ky": "present.0.key"}, "Did you mean 'past_key_values.0.key'"),
        ({"past_key_values.0.key": "present"}, "no output 'present'"),
        ({"input_ids": "logits"}, "cannot take 'logits'"),
        (dict.fromkeys(PAIRS, "present.0.key"), "several inputs"),
        ("all", "auto"),
    ],
)
def test_bad_pairs(state, message):
    with pytest.raises(netconv.NetconvError, match=message):
        netconv.Session(convert(DECODER), state=state)


def test_auto_without_usual_names():
    with pytest.raises(netconv.NetconvError, match=r"Name each pair.*x_in=x_out"):
        netconv.Session(convert(make_model("(float[2] x_in) => (x_out)", "x_out = Neg(x_in)")), state="auto")


def test_a_branch_empties_a_cache():
    model = make_model(
        "(float[2,T] x, float[2,P] cache, bool flush) => (y, new_cache)",
        """y = Neg(x) new_cache = If<then_branch = a () => (e) { e = Identity(nothing) },
        else_branch = b () => (c) { c = Concat<axis=1>(cache, x) }>(flush)""",
        nothing=np.zeros((2, 0), np.float32),
    )
    steps = [{"x": random_feeds(model)["x"], "flush": np.array(flush)} for flush in (False, False, True, False)]
    session, empty = netconv.Session(convert(model), state="auto"), {"cache": np.zeros((2, 0), np.float32)}
    assert assert_follows(session, model, {"cache": "new_cache"}, empty, steps)["cache"].shape == (2, 3)


@pytest.mark.parametrize("name", ["encoder_frames", "frames"])
def test_a_state_may_become_empty_whatever_its_name(name):
    body = f"""y = Concat<axis=1>({name}, x) rest = Slice(y, two, far, one) places = NonZero(x)"""
    model = make_model(f"(float[1,T] x, float[1,P] {name}) => (y, rest, places)", body, two=[2], far=[99], one=[1])
    steps = [{"x": random_feeds(model, seed, T=size)["x"]} for seed, size in enumerate([3, 1, 4])]
    session, empty = netconv.Session(convert(model), state={name: "rest"}), {name: np.zeros((1, 0), np.float32)}
    assert_follows(session, model, {name: "rest"}, empty, steps)


@pytest.mark.parametrize("name", ["past_encoder_key", "past_cross_key"])
def test_a_merged_decoder_keeps_the_cache_that_it_only_reads(name):
    body = f"""y, present = If<
        then_branch = later () => (a, b) {{ a = ReduceSum({name}) b = Identity(nothing) }},
        else_branch = first () => (c, d) {{ c = ReduceSum(x) d = Neg(x) }}>(has_past)"""
    signature = f"(float[1,T] x, float[1,P] {name}, bool has_past) => (y, present)"
    model = make_model(signature, body, nothing=np.zeros((1, 0), np.float32))
    session, x = netconv.Session(convert(model), state={name: "present"}), np.float32([[1, 2, 3]])
    sums = [session.run({"x": x, "has_past": np.array(step > 0)})["y"].item() for step in range(3)]
    assert sums == [6, -6, -6]


@pytest.mark.parametrize("prompt", [2, 4, 6])
@pytest.mark.parametrize(
    "before",
    [
        "wide = Cast<to=11>(past) old = Cast<to=1>(wide)",
        "old = Slice(past, start, end, axis)",
        "old = Gather(past, items)",
    ],
)
def test_a_sliding_window_starts_empty(before, prompt):
    body = f"{before} y = Concat<axis=1>(old, x) present = Slice(y, start, end, axis)"
    weights = {"start": [-4], "end": [2**62], "axis": [1], "items": [1, 0]}
    model = make_model("(float[2,T,3] x, float[2,P,3] past) => (y, present)", body, **weights)
    steps = [{"x": random_feeds(model, seed, T=size)["x"]} for seed, size in enumerate([prompt, 1, 1, 1])]
    session, pairs = netconv.Session(convert(model), state={"past": "present"}), {"past": "present"}
    assert_follows(session, model, pairs, {"past": np.zeros((2, 0, 3), np.float32)}, steps)


@pytest.mark.parametrize("family", ["cpu", "gpu"])
@pytest.mark.parametrize("order", [1, -1])
def test_a_given_state_that_a_branch_passes_on_is_also_appended_to(order, family):
    """The segment after the branch gets one value under two names."""
    branches = "then_branch = t () => (u) { u = Identity(past) }, else_branch = e () => (v) { v = Abs(past) }"
    readers = ["n = Neg(q) present = Concat<axis=1>(past, n)", "y = ReduceSum(q)"][::order]
    body = f"s = ReduceSum<keepdims=0>(x) c = Greater(s, zero) q = If<{branches}>(c) {' '.join(readers)}"
    model = make_model("(float[1,1] x, float[1,P] past) => (y, present)", body, zero=0.0)
    session = netconv.Session(convert(model), state={"past": "present"}, kernel_family=family)
    outputs = session.run({"x": np.ones((1, 1), np.float32), "past": np.float32([[1, -2, 7]])})
    assert outputs["y"].item() == 6
    assert session.state()["past"].tolist() == [[1, -2, 7, -1, 2, -7]]
