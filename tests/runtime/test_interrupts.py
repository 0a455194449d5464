"""Wherever Ctrl-C lands in a run, it reaches the caller and leaves the session usable, with its state as it was."""

import gc
import inspect
import itertools
import signal
import sys
from functools import partial

import numpy as np
import pytest

import netconv
from netconv.runtime.device.opencl import cl
from tests.support.graphs import assert_close, convert, make_model, random_feeds, run_onnxruntime

LOOP = "Loop({}) <body = b (int64 i, bool c, float[1,1] v) => (bool d, float[1,1] u) {{ u = Neg(v) d = Identity(c) }}>"
ONE = np.ones((1, 1), np.float32)
INTERRUPTED = object()


def interrupt(action, chooses, check):
    """Interrupts `action` at the first call whose frame `chooses` accepts. Returns its result if there is none.

    `check` runs while the exception still holds the interrupted frames, as it does in a notebook.
    """
    interrupted = []

    def trace(frame, *_):
        # Other libraries may swallow an interrupt. contextlib stands for our own context managers.
        is_ours = frame.f_globals.get("__name__", "").startswith(("netconv.", "contextlib"))
        # Closing a generator is traced as a call too, but Python does not handle signals there.
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if is_ours and not is_generator and chooses(frame):
            interrupted.append(frame.f_code.co_qualname)
            raise KeyboardInterrupt

    tracer = sys.gettrace()
    gc.disable()  # or it would run the finalizers of what other tests have left
    sys.settrace(trace)
    try:
        result = action()
    except KeyboardInterrupt:
        check()
        return INTERRUPTED
    finally:
        sys.settrace(tracer)
        gc.enable()
    assert not interrupted, "the interrupt was lost"
    return result


def interrupt_at_each_call(action, check, more_calls_than=2):
    """Repeats `action` with an interrupt at its first call, its second and so on. Returns the result of a whole one."""
    for stop in itertools.count():
        calls = itertools.count()
        result = interrupt(action, lambda _, stop=stop, calls=calls: next(calls) == stop, check)
        if result is not INTERRUPTED:
            assert stop > more_calls_than
            return result


@pytest.fixture
def busy_queues(monkeypatch):
    """The queues with a launch that nobody has waited for, which may still write to the caller's arrays."""
    busy, launch, finish = set(), cl.enqueue_nd_range_kernel, cl.CommandQueue.finish

    def noting_launch(queue, *arguments):
        busy.add(id(queue))
        return launch(queue, *arguments)

    def noting_finish(queue):
        finish(queue)
        busy.discard(id(queue))

    monkeypatch.setattr(cl, "enqueue_nd_range_kernel", noting_launch)
    monkeypatch.setattr(cl.CommandQueue, "finish", noting_finish)
    return busy


@pytest.mark.parametrize(
    "layer", ["Neg(x)", "NonZero(x)", LOOP.format("turns, , x")], ids=["one segment", "several", "loop"]
)
def test_a_run_that_is_interrupted_at_any_call_leaves_the_state(layer, busy_queues):
    body = f"present = Concat<axis=1>(past, x) y = ReduceSum(present) z = {layer}"
    model = make_model("(float[1,1] x, float[1,P] past, int64 turns) => (y, present, z)", body)
    session, feeds = netconv.Session(convert(model), state={"past": "present"}), {"x": ONE, "turns": np.array(2)}
    for _ in range(3):
        session.run(feeds)

    def check():
        assert not session._lock.locked()
        assert not busy_queues
        assert session.state()["past"].tolist() == [[1, 1, 1]]

    interrupt_at_each_call(session.state, check)
    assert interrupt_at_each_call(lambda: session.run(feeds), check, more_calls_than=20)["y"].item() == 4


@pytest.mark.parametrize("layer", [pytest.param("Neg(y)", marks=pytest.mark.slow), "NonZero(y)"])
def test_after_an_interrupt_in_planning_other_sizes_are_right(layer):
    """Each function is interrupted once for each of its callers."""
    model = make_model("(float[1,T] x) => (y, z)", f"e = Exp(x) y = Softmax(e) z = {layer}")
    feeds = [random_feeds(model, T=size) for size in (3, 70)]
    converted, expected, seen = convert(model), [run_onnxruntime(model, each)["y"] for each in feeds], set()

    def is_new(frame):
        call = frame.f_code, frame.f_back.f_code
        return call not in seen and not seen.add(call)

    def check():
        assert not session._lock.locked()
        for each, y in zip(feeds, expected, strict=True):
            assert_close(session.run(each)["y"], y)

    session = netconv.Session(converted)
    check()  # builds the programs
    while True:
        session = netconv.Session(converted)
        if interrupt(partial(session.run, feeds[0]), is_new, check) is not INTERRUPTED:
            break
    assert len(seen) > 100


def test_after_an_interrupt_in_leaving_half_precision_an_overflow_is_still_seen():
    model = make_model("(float[1,4] x) => (y)", "a = MatMul(x, w) y = MatMul(a, w)", w=(4, 4))
    feeds = {"x": np.full((1, 4), 1e6, np.float32)}
    converted, expected, seen = convert(model), run_onnxruntime(model, feeds)["y"], set()

    def is_new(frame):
        call = frame.f_code, frame.f_back.f_code
        is_the_engine_s = frame.f_back.f_globals["__name__"] == "netconv.runtime.engine"
        return is_the_engine_s and call not in seen and not seen.add(call)

    def check():
        assert_close(session.run(feeds)["y"], expected, 1e-2)

    while True:
        session = netconv.Session(converted, precision="fp16")
        if interrupt(partial(session.run, feeds), is_new, check) is not INTERRUPTED:
            break
    assert len(seen) > 10


def test_a_trainer_that_is_interrupted_at_any_call_keeps_its_weights():
    model = make_model("(float[2,3] x) => (float[2,2] y)", "y = MatMul(x, w)", w=(3, 2))
    trainer, untouched = (netconv.Trainer(model, loss="mse", lr=0.125) for _ in range(2))
    x, labels = random_feeds(model)["x"], np.ones((2, 2), np.float32)

    def check():
        assert not trainer._session._lock.locked()

    assert trainer.step(x, labels) == untouched.step(x, labels)
    assert interrupt_at_each_call(lambda: trainer.lr, check) == 0.125
    interrupt_at_each_call(lambda: setattr(trainer, "lr", 0.125), check)
    assert interrupt_at_each_call(lambda: trainer.step(x, labels), check) == untouched.step(x, labels)
    assert trainer.step(x, labels) == untouched.step(x, labels)


def test_a_signal_stops_a_loop_that_never_ends():
    session = netconv.Session(convert(make_model("(float[1,1] x, bool go) => (y)", f"y = {LOOP.format(', go, x')}")))
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    # It repeats, since a finalizer of any library in this process could swallow one.
    signal.setitimer(signal.ITIMER_REAL, 0.7, 5)
    try:
        with pytest.raises(KeyboardInterrupt):
            session.run({"x": ONE, "go": np.array(True)})
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert session.run({"x": ONE, "go": np.array(False)})["y"].tolist() == [[1]]
