"""Prepares, checks and times each engine, for one network at one batch size in one mode."""

import contextlib
import fcntl
import json
import shutil
import statistics
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
import onnx

import netconv
from benchmarks.gpu_kit import KIT
from benchmarks.gpu_peers import PEERS, WARM_UP_RUNS, peer_steps
from benchmarks.workers import Worker
from examples.vovnet import build_vovnet
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.peers.onnx_runtime import onnxruntime_runner
from netconv.runtime.device.devices import find_device
from netconv.runtime.inspection.inspector import inspecting
from netconv.workflows.benchmark.feeds import time_feed
from netconv.workflows.benchmark.plan_profile import time_plan
from netconv.workflows.benchmark.timing import time_calls
from netconv.workflows.conversion.options import ConvertOptions
from netconv.workflows.conversion.training_steps import open_step, step_inputs
from netconv.workflows.tuning.workflow import tune
from netconv.workflows.validation.metrics import compare
from tests.support.c_runner import PROGRAM_SOURCES, build

TOLERANCES = {"fp32": 1e-4, "fp16": 3e-2}
PEER_TOLERANCES = {"fp32": 1e-3, "fp16": 3e-2}  # the defaults of `netconv validate`
SLOWEST_LAYERS = 12


def job_steps(job):
    """The steps for `run_side_by_side`. Tuning and timing are the ones that have the machine to themselves."""
    with contextlib.ExitStack() as cleanup:
        benchmark = Benchmark(job, cleanup)
        if job["tune"]:
            session = benchmark.open_session()
            yield {}
            with inspecting(session) as inspector:
                tune(inspector, benchmark.inputs, job["tune"], lambda done: None, rewrites=False)
            del session, inspector
            yield {}
        benchmark.prepare()
        yield {}
        figures = benchmark.measure()
    yield figures


def source_of(name, train, folder):
    if name == "vovnet":  # the only one that needs no PyTorch
        onnx.save(build_vovnet(), path := folder / "vovnet.onnx")
        return path
    from tests.support.public_models import model_path
    from tests.support.trained_models import trainable_path

    export = trainable_path if train else model_path
    KIT.mkdir(parents=True, exist_ok=True)
    with (KIT / f"{export.__name__}-{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # two exports of one model would write the same file
        return export(name)


def alternate(timers, rounds):
    """Returns each timer's times. Taking turns spreads a drift in the device's clock over all engines."""
    times = {key: [] for key in timers}
    for _ in range(rounds):
        for key, timer in timers.items():
            times[key].append(timer())
    return times


class Benchmark:
    def __init__(self, job, cleanup):
        self._job = job
        self._cleanup = cleanup
        self._folder = Path(job["folder"])
        self._trains = job["mode"] == "train"
        self._warmup = min(WARM_UP_RUNS, job["iters"])
        self._device = find_device(job["device"])
        self._runtime = {"device": job["device"], "kernel_family": "gpu"}
        self._source = source_of(job["network"], self._trains, self._folder)
        request = InputRequest(batch=job["batch"])
        if self._trains:
            self._model = open_step(self._source, ConvertOptions(train=True), request)
            self.inputs = step_inputs(self._model, request)
        else:
            self._runtime["precision"] = job["mode"]
            self._model, self.inputs = gather_inputs(netconv.convert(self._source), request)
        self._x = next(iter(self.inputs.values()))
        self._timers = {}  # by the kind of figure and the engine. Each times one round.
        self._figures = {"engines": {"netconv": str(self._device)}, "agrees": None, "errors": {}, "left_out": {}}

    def open_session(self):
        session = netconv.Session(self._model, **self._runtime)
        session.run(self.inputs)  # which builds the kernels
        return session

    def prepare(self):
        self._add_netconv()
        if self._job["network"] != "vovnet":
            from benchmarks.gpu_torch import TorchNetwork

            network = TorchNetwork(self._job["network"], self._job["mode"], self._x.shape)
            self._figures["engines"]["PyTorch"] = network.description
            self._timers |= network.timers(self._warmup, self._job["iters"])
        if self._trains:
            return
        tolerance = TOLERANCES[self._job["mode"]]
        validation = netconv.validate(self._model, batch=self._job["batch"], tolerance=tolerance, **self._runtime)
        self._figures["agrees"] = validation.passed
        np.save(self._folder / "x.npy", self._x)
        reference = onnxruntime_runner(onnx.load(self._source), self._source.parent, optimize=False)(self.inputs)[0]
        self._add_c_runner(reference)
        for name in PEERS:
            self._add_peer(name, reference)

    def measure(self):
        figures = self._figures | {"resident_ms": {}, "with_copies_ms": {}, "rounds": {}}
        for (kind, engine), times in alternate(self._timers, self._job["rounds"]).items():
            if engine not in figures["left_out"]:
                figures[kind][engine] = statistics.median(times)
                figures["rounds"].setdefault(kind, {})[engine] = times
        layers = Counter()
        with inspecting(self._session) as inspector:
            figures["tuned"] = any(task.choice.is_tuned for task in inspector.replay(self.inputs).tasks)
            for launch in time_plan(inspector, self.inputs, self._job["iters"]):
                layers[launch.name, launch.kernel] += launch.device_ms
        slowest = layers.most_common(SLOWEST_LAYERS)
        return figures | {"slowest": [f"{name}: {ms:.3f} ms in {kernel}" for (name, kernel), ms in slowest if kernel]}

    def _add_netconv(self):
        self._session = session = self.open_session()
        counts = self._warmup, self._job["iters"]
        self._timers["resident_ms", "netconv"] = lambda: (
            time_feed(session, self.inputs, "resident", None, *counts)[0].median_ms
        )
        if not self._trains:
            self._timers["with_copies_ms", "netconv"] = lambda: (
                time_calls(lambda: session.run(self.inputs), *counts).median_ms
            )

    def _add_c_runner(self, reference):
        if not shutil.which("cc"):
            self._figures["left_out"]["C runner"] = {"skipped": "there is no C compiler"}
            return
        program = build(PROGRAM_SOURCES, "-O2", "-Wno-error")  # another compiler may have further warnings
        plan = self._folder / "model.plan"
        netconv.compile(self._model, plan, batch=self._job["batch"], check=False, **self._runtime)

        def run(*flags):
            command = [program, plan, "--device", self._job["device"], "--input", "x.npy", *flags]
            subprocess.run(command, cwd=self._folder, stdout=subprocess.DEVNULL, check=True)

        def time_round():
            run("--bench", str(self._job["iters"]))
            return json.loads((self._folder / "times.json").read_text())["median_ms"]

        try:
            run("--output", ".")
        except subprocess.CalledProcessError as error:
            self._figures["left_out"]["C runner"] = {"failed": f"it ended with status {error.returncode}"}
        else:
            if self._check("C runner", "0.npy", reference, TOLERANCES):
                self._timers["with_copies_ms", "C runner"] = time_round
                return
        self._figures["agrees"] = False

    def _add_peer(self, name, reference):
        worker = Worker(peer_steps, name, self._job, str(self._source), self._device.kind == "cpu")
        self._cleanup.callback(worker.close)

        def ask(key):
            """A peer that fails is left out, and the other engines' figures stand."""
            if name in self._figures["left_out"]:
                return None
            answer = worker.step(self._job["timeout"] / 3)  # so that the job has time left if both peers hang
            if key not in answer:
                self._figures["left_out"][name] = answer
            return answer.get(key)

        if (description := ask("description")) and self._check(name, f"{name}.npy", reference, PEER_TOLERANCES):
            self._figures["engines"][name] = description
            self._timers["with_copies_ms", name] = lambda: ask("ms")

    def _check(self, engine, file, reference, tolerances):
        """Returns whether the output in the file agrees. An engine whose output does not is left out."""
        comparison = compare(engine, np.load(self._folder / file), reference, tolerances[self._job["mode"]])
        self._figures["errors"][engine] = comparison.max_error
        if not comparison.passed:
            self._figures["left_out"][engine] = {"failed": comparison.problem}
        return comparison.passed
