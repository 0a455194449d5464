"""Programs are built side by side in helper processes, which may fail without harm."""

import os
import signal
import subprocess
import sys

import pytest

import netconv
from netconv.base.cache_folder import cache_folder, write_whole
from netconv.runtime.device import helpers
from netconv.runtime.device.devices import find_device
from netconv.runtime.device.programs import ProgramCache
from tests.support.graphs import assert_agrees, convert, make_model, random_feeds


@pytest.fixture
def built_here(tmp_path, monkeypatch):
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(helpers, "usable_cores", lambda: 2)
    monkeypatch.setattr(helpers, "_KERNELS_EACH", 1)
    built, build = [], ProgramCache._build
    monkeypatch.setattr(ProgramCache, "_build", lambda self, *rest: built.append(rest) or build(self, *rest))
    return built


def run_three_new_programs(number):
    body = "y = Add(x, a) z = Mul(x, a) w = Div(x, a)"
    model = make_model("(float[4] x) => (float[4] y, float[4] z, float[4] w)", body, a=number)
    assert_agrees(
        netconv.Session(convert(model), device=find_device().index, merge_launches=False), model, random_feeds(model)
    )


def test_what_a_helper_takes_is_not_built_again(built_here, monkeypatch):
    monkeypatch.setattr(helpers, "_claimed", lambda *queue: iter(()))  # in this process only
    run_three_new_programs(0.731)
    assert built_here == []


@pytest.mark.parametrize(("program", "number"), [("false", 0.732), ("no such program", 0.733)])
def test_a_helper_that_fails(program, number, built_here, monkeypatch):
    monkeypatch.setattr(sys, "executable", program)
    run_three_new_programs(number)
    assert len(built_here) == 3


def test_each_source_is_given_once(built_here):
    sources = [f"kernel void k(global int *x) {{ *x = {number}; }} // {'é' * number}" for number in range(5)]
    with helpers.built_side_by_side(find_device(), sources) as given:
        assert sorted(given) == sources


# Its helper never ends by itself, and holds the other end of the test's pipe for as long as it lives.
STUCK = """
import subprocess, sys, threading, time
from netconv.runtime.device import helpers
from netconv.runtime.device.devices import find_device

calling, popen = helpers.child_calling, subprocess.Popen
helpers.usable_cores = lambda: 2
helpers.child_calling = lambda *_: calling(exec, "print('started', flush=True); import time; time.sleep(600)")
subprocess.Popen = lambda **options: popen(**options | {"stdout": None})

def build():
    with helpers.built_side_by_side(find_device(), list("abcdefghij")):
        time.sleep(600)

threading.Thread(target=build).start() if sys.argv[1] == "thread" else build()
"""


@pytest.mark.parametrize(("sent", "caller"), [("SIGTERM", "main"), ("SIGHUP", "thread"), ("SIGKILL", "main")])
def test_a_signal_leaves_no_helper_and_no_folder(sent, caller, tmp_path):
    (tmp_path / "tmp").mkdir()
    environment = os.environ | {"NETCONV_CACHE_DIR": str(tmp_path / "cache"), "TMPDIR": str(tmp_path / "tmp")}
    with subprocess.Popen([sys.executable, "-c", STUCK, caller], env=environment, stdout=subprocess.PIPE) as parent:
        assert parent.stdout.readline() == b"started\n"
        parent.send_signal(signal.Signals[sent])
        parent.communicate(timeout=120)  # until the helper too has closed the pipe
    assert (parent.returncode, list((tmp_path / "tmp").iterdir())) == (-signal.Signals[sent], [])


def test_a_new_cache_folder_is_private(tmp_path, monkeypatch):
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path / "new" / "cache"))
    umask = os.umask(0)
    try:
        write_whole(cache_folder() / "programs" / "one", b"code")
    finally:
        os.umask(umask)
    assert [folder.stat().st_mode & 0o777 for folder in (cache_folder(), cache_folder() / "programs")] == [0o700] * 2
