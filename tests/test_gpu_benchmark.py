"""benchmarks/gpu.py: its schedule, what it leaves out, and its table."""

import contextlib
import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import numpy as np
import pytest

from benchmarks import gpu, gpu_job, gpu_kit, gpu_peers
from benchmarks.workers import run_side_by_side
from tests.support import public_models

ROOT = Path(__file__).parents[1]
STEPS = """
import os, pathlib, time

def steps(job):
    log = pathlib.Path(job["log"])

    def note(event):
        with log.open("a") as file:
            print(event, file=file)

    note("started")
    while log.read_text().count("started") < job["count"]:  # ends only if all jobs run at once
        time.sleep(0.01)
    print("a library's noise")
    if job["name"] == "crash":
        raise RuntimeError("no memory")
    if job["name"] == "hang":
        time.sleep(999)
    note("prepared")
    yield {}
    note(f"{job['name']} begins")
    note(f"{job['name']} ends")
    yield {"ms": 1}
"""
ROW = {"network": "net", "batch": 1, "mode": "fp32", "agrees": True}


@pytest.fixture
def run_jobs(tmp_path, monkeypatch):
    (tmp_path / "example_steps.py").write_text(STEPS)
    monkeypatch.syspath_prepend(tmp_path)
    from example_steps import steps

    def run(names, seconds):
        jobs = [{"name": name, "log": str(tmp_path / "log"), "count": len(names)} for name in names]
        results = {job["name"]: result for job, result in run_side_by_side(steps, jobs, seconds)}
        return results, (tmp_path / "log").read_text().splitlines()

    return run


@pytest.mark.slow
def test_jobs_prepare_together_and_are_timed_alone_whatever_happens_to_others(run_jobs):
    results, events = run_jobs(["hang", "a", "crash", "b"], 30)
    assert events[4:] == ["prepared", "prepared", "a begins", "a ends", "b begins", "b ends"]
    assert results["a"] == {"ms": 1, "messages": ["a library's noise"]}
    assert results["hang"]["failed"] == "it ran out of time"
    assert "RuntimeError: no memory" in results["crash"]["messages"]


def test_engines_take_turns():
    clock = iter(range(6)).__next__
    assert gpu_job.alternate({"a": clock, "b": clock}, 3) == {"a": [0, 2, 4], "b": [1, 3, 5]}


def test_two_jobs_export_a_model_once(tmp_path, monkeypatch):
    exports = []
    overlap = Event()

    def export(name, path):
        exports.append(name)
        if len(exports) > 1:
            overlap.set()
        overlap.wait(0.2)  # lets the other job in, if nothing stops it
        path.touch()

    monkeypatch.setattr(gpu_job, "KIT", tmp_path)
    monkeypatch.setattr(public_models, "FOLDER", tmp_path)
    monkeypatch.setattr(public_models, "_make", export)
    with ThreadPoolExecutor() as pool:
        paths = set(pool.map(lambda _: gpu_job.source_of("net", False, tmp_path), range(2)))
    assert (paths, exports) == ({tmp_path / "net.onnx"}, ["net"])


def test_webgpu_is_skipped_on_a_software_driver(monkeypatch):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["WebGpuExecutionProvider"])
    monkeypatch.setattr(gpu_peers, "vulkan_devices", lambda: [("llvmpipe", 4)])
    with pytest.raises(gpu_peers.UnavailableError, match="Vulkan has no GPU"):
        gpu_peers.open_webgpu(None, None, None, is_half=False, is_rehearsal=False)


def test_the_table_compares_times_of_one_kind_and_says_what_is_missing(capsys):
    times = {"resident_ms": {"netconv": 4, "PyTorch": 2}, "with_copies_ms": {"netconv": 5, "C runner": 4.5}}
    skipped = {"left_out": {"ncnn": {"skipped": "ncnn is not installed"}}}
    gpu.print_table([ROW | times | skipped, ROW | {"mode": "train", "failed": "it ran out of time"}])
    printed = capsys.readouterr().out
    assert "| net | 1 | fp32 | 4.00 | 2.00 | - | 50% | 5.00 | 4.50 | yes |" in printed
    assert "| net | 1 | train | - | - | - | - | - | - | FAILED |" in printed
    assert "ncnn is skipped, since ncnn is not installed." in printed
    summary = gpu_kit.summary({"status": "passed", "output": [ROW | times]})
    assert summary == "passed, 4.00 ms without copies, 50% of PyTorch's speed"


@pytest.mark.slow
def test_engines_that_are_missing_or_wrong_get_no_time(tmp_path, monkeypatch):
    class WrongPeer:
        def __init__(self, steps, name, *arguments):
            np.save(tmp_path / f"{name}.npy", np.zeros((1, 1000), np.float32))

        def step(self, seconds):
            return {"description": "a wrong peer", "ms": 1}

        def close(self):
            pass

    monkeypatch.setattr(gpu_job, "Worker", WrongPeer)
    monkeypatch.setattr(gpu_job.shutil, "which", lambda name: None)
    job = ROW | {"network": "vovnet", "folder": str(tmp_path), "device": "cpu", "iters": 1, "rounds": 1, "timeout": 9}
    with contextlib.ExitStack() as cleanup:
        benchmark = gpu_job.Benchmark(job, cleanup)
        benchmark.prepare()
        figures = benchmark.measure()
    assert list(figures["with_copies_ms"]) == ["netconv"]
    wrong = {"failed": "its error is above 0.001"}
    assert figures["left_out"] == {"C runner": {"skipped": "there is no C compiler"}, "ncnn": wrong, "WebGPU": wrong}


@pytest.mark.slow
def test_a_rehearsal_times_python_and_c_in_both_precisions(tmp_path):
    flags = ["--modes", "fp32", "fp16", "--batch=1", "--rounds=2", "--iters=1", "--device=cpu", f"--peers={tmp_path}"]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu", "vovnet", "--json", *flags], cwd=ROOT)
    full, half = json.loads(printed)
    for figures in (full, half):
        assert figures["agrees"]
        assert len(figures["rounds"]["with_copies_ms"]["C runner"]) == 2
        assert figures["left_out"]["WebGPU"] == {"skipped": "onnxruntime-webgpu is not installed"}
    assert full["errors"]["C runner"] < 1e-4 < half["errors"]["C runner"]


@pytest.mark.slow
def test_a_rehearsal_times_training_beside_pytorch():
    flags = ["--modes=train", "--batch=2", "--rounds=1", "--iters=1", "--device=cpu", "--timeout=900"]
    printed = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu", "resnet18", "--json", *flags], cwd=ROOT)
    (figures,) = json.loads(printed)
    assert (list(figures["resident_ms"]), figures["with_copies_ms"]) == (["netconv", "PyTorch", "PyTorch TF32"], {})
    assert figures["slowest"]
