"""Shared and broken caches, models that do not fit, and long use."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import netconv
from netconv.base.errors import DeviceError
from netconv.runtime.device.devices import Device, find_device
from netconv.runtime.device.programs import ProgramCache
from tests.support.graphs import assert_agrees, convert, make_model, random_feeds
from tests.support.leaks import assert_nothing_piles_up

MODEL = make_model("(float[N,8] x) => (float[N,8] y)", "a = MatMul(x, w) y = Softmax(a)", w=(8, 8))


def validate_at_once(count, cache, tmp_path):
    onnx.save(MODEL, tmp_path / "m.onnx")
    command = [sys.executable, "-m", "netconv", "validate", tmp_path / "m.onnx"]
    environment = os.environ | {"NETCONV_CACHE_DIR": str(cache)}
    processes = [subprocess.Popen(command, env=environment, stdout=-1, stderr=-1, text=True) for _ in range(count)]
    for process in processes:
        out, err = process.communicate()
        assert (process.returncode, err, "PASS" in out) == (0, "", True)


def test_processes_share_a_cache_and_survive_its_damage(tmp_path):
    validate_at_once(3, tmp_path / "cache", tmp_path)
    first, second = (tmp_path / "cache" / "programs").iterdir()
    first.write_bytes(first.read_bytes()[:-9] + bytes(range(9)))
    second.write_bytes(b"")
    validate_at_once(2, tmp_path / "cache", tmp_path)


def test_a_cache_that_cannot_be_written(tmp_path, cli, monkeypatch):
    (tmp_path / "file").touch()  # permissions would not stop root
    validate_at_once(1, tmp_path / "file" / "cache", tmp_path)
    monkeypatch.setenv("NETCONV_CACHE_DIR", str(tmp_path / "file" / "cache"))
    tuned = cli("tune", tmp_path / "m.onnx", "--budget", 0.1, "--json")
    assert (tuned.json["file"], "NETCONV_CACHE_DIR" in tuned.err) == (None, True)


def test_a_model_too_large_for_the_device_is_refused_before_allocating(monkeypatch):
    copies = find_device().handle.global_mem_size // 2**32 + 1
    body = " ".join(f"e{i} = Expand(x, s) y{i} = Add(e{i}, k{i})" for i in range(copies))
    outputs = ", ".join(f"float[] y{i}" for i in range(copies))
    model = make_model(f"(float[1] x) => ({outputs})", body, s=[2**30], **{f"k{i}": i + 0.5 for i in range(copies)})
    session = netconv.Session(convert(model))
    monkeypatch.setattr(Device, "allocate", lambda *_: pytest.fail("it allocated"))
    with pytest.raises(DeviceError, match=rf"needs {4096 * copies:,} MiB.* has [\d,]+ MiB"):
        session.run({"x": np.ones(1, np.float32)})


def many_runs(device):
    session = netconv.Session(convert(MODEL), device=device, precision="fp16")
    batches = [random_feeds(MODEL, N=size) for size in range(1, 13)]
    for runs in (1200, 10_200):
        for number in range(runs):
            session.run(batches[number // 50 % len(batches)])  # more sizes than a session keeps plans
        yield


def test_nothing_piles_up_over_10_000_runs(device):
    assert_nothing_piles_up(many_runs, device.index)


def leaking_runs(kind):
    kept = []
    yield
    kept += (np.ones(128) if kind == "bytes" else [] for _ in range(10_200))
    yield


@pytest.mark.parametrize("kind", ["bytes", "objects"])
def test_a_planted_leak_is_found(kind):
    with pytest.raises(AssertionError, match=f"{kind} have piled up"):
        assert_nothing_piles_up(leaking_runs, kind)


def test_a_session_outlives_the_eviction_of_its_programs(device, monkeypatch):
    monkeypatch.setattr("netconv.runtime.device.programs.MOST_PROGRAMS", 1)
    monkeypatch.setitem(vars(device), "programs", ProgramCache(device.context, device.handle, device.identity))
    session = netconv.Session(convert(MODEL), device=device.index)
    for size in (2, 3, 2):
        assert_agrees(session, MODEL, random_feeds(MODEL, N=size))
    assert device.programs.loaded > 2
