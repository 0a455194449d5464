"""An engine and its launchers are only ever used under their session's lock."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import netconv
from netconv.runtime.engine import Engine
from netconv.runtime.execution.launcher import Launcher
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.inspection.peaks import Peaks
from netconv.runtime.session import Session
from tests.support.graphs import assert_close, convert, make_model, random_feeds

ROOT = Path(__file__).parents[2]
SOURCE = make_model("(float[N,3,4,4] x) => (float[] y)", "c = Conv(x, w) y = Relu(c)", w=(4, 3, 1, 1))


@pytest.fixture
def accesses(monkeypatch):
    """For each use of an engine or a launcher in an open session: the attribute, and whether it was locked."""
    sessions, seen, open_session = [], [], Session.__init__

    def opened(session, *arguments, **options):
        open_session(session, *arguments, **options)
        sessions.append(session)

    def watched(owner, name):
        seen.extend((name, session._lock.locked()) for session in sessions)
        return object.__getattribute__(owner, name)

    monkeypatch.setattr(Session, "__init__", opened)
    monkeypatch.setattr(Engine, "__getattribute__", watched)
    monkeypatch.setattr(Launcher, "__getattribute__", watched)
    return seen


@pytest.mark.parametrize(
    "arguments",
    [
        "run --input folder",
        "validate --per-layer",
        "bench --iters 2 --per-layer --trace trace.json",
        "bench --iters 2 --feed resident",
        "bench --iters 2 --feed files --input folder",
        "tune --budget 0.5",
        "report",
    ],
)
def test_no_command_goes_around_the_lock(arguments, accesses, tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("netconv.workflows.tuning.workflow.save_tuned", lambda *_: "nowhere")
    for module in ("benchmark.workflow", "report.content"):
        monkeypatch.setattr(f"netconv.workflows.{module}.measure_peaks", lambda _: Peaks(100, 10))
    onnx.save(SOURCE, "m.onnx")
    Path("folder").mkdir()
    np.save("folder/a.npy", random_feeds(SOURCE)["x"])
    cli(*arguments.split(), "m.onnx")
    assert ("enqueue_launches", True) in accesses
    assert {name for name, was_locked in accesses if not was_locked} == set()


def test_a_run_in_another_thread_leaves_a_replay_alone():
    session, ours, theirs = netconv.Session(convert(SOURCE)), random_feeds(SOURCE, 1), random_feeds(SOURCE, 2)
    expected, started = [session.run(feeds)["y"] for feeds in (ours, theirs)], threading.Event()
    with ThreadPoolExecutor(1) as pool, inspecting(session) as inspector:
        replay = inspector.replay(ours)
        replay.upload(ours)
        other = pool.submit(lambda: started.set() or session.run(theirs))
        started.wait()
        for _ in range(20):
            replay.compute()
        assert_close(replay.download()["y"], expected[0])
        assert not other.done()
    assert_close(other.result()["y"], expected[1])


def test_only_the_session_names_its_engine():
    paths = [path for folder in ("netconv", "runtime", "benchmarks") for path in (ROOT / folder).rglob("*.py")]
    assert {path.name for path in paths if re.search(r"(?<!self)\._engine\b", path.read_text())} == {"session.py"}
