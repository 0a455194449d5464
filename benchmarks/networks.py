"""Networks at one size beside ONNX Runtime and OpenVINO, and the time to the first result."""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

import netconv
from benchmarks.conversion import OVC
from netconv.cli.output import print_markdown
from netconv.peers.onnx_runtime import onnxruntime_runner
from netconv.peers.openvino import openvino_runner
from netconv.runtime.inspection.inspector import inspecting
from netconv.workflows.benchmark.timing import milliseconds_of
from netconv.workflows.tuning.workflow import tune
from tests.support.public_models import model_path

FIVE = ("alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2")
DEPLOYED = ("efficientnet_b0", "mobilenet_v3_large", "shufflenet_v2_x1_0", "resnext50_32x4d", "densenet121")
DEPLOYED += ("yolo11n_without_nms",)
SHAPES = {"ocr_detection": (3, 640, 640), "yolo11n_without_nms": (3, 640, 640), "whisper_encoder": (80, 3000)}
ROUNDS = 5
SECONDS = 0.3  # for each engine in each round
SETTLING_SECONDS = 0.1  # an idle engine's threads spin for a while
TUNING_SECONDS = 20
RUN_OPENVINO = """import sys; sys.modules["openvino_telemetry"] = None
import numpy, openvino
settings = {"INFERENCE_PRECISION_HINT": "f32", "CACHE_DIR": sys.argv[2]}
openvino.Core().compile_model(sys.argv[1], "CPU", settings)(numpy.zeros((1, 3, 224, 224), "f"))"""


@contextlib.contextmanager
def fresh_cache():
    """netconv's and PoCL's, so that nothing is built or tuned yet."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(NETCONV_CACHE_DIR=f"{folder}/netconv", POCL_CACHE_DIR=f"{folder}/pocl")
        yield Path(folder)
    os.environ.clear()
    os.environ.update(before)


def inputs_of(name, model, batch):
    random = np.random.default_rng(0)
    if name == "minilm":
        words = random.integers(2000, 20000, (batch, 128))
        return {"input_ids": words, "attention_mask": words**0, "token_type_ids": words * 0}
    return {model.graph.inputs[0].name: random.standard_normal((batch, *SHAPES.get(name, (3, 224, 224))), np.float32)}


def median_ms(run, inputs):
    started = time.perf_counter()
    while time.perf_counter() - started < SETTLING_SECONDS:
        run(inputs)
    started, times = time.perf_counter(), []
    while time.perf_counter() - started < SECONDS:
        times.append(milliseconds_of(lambda: run(inputs)))
    return statistics.median(times)


def in_rounds(engines, inputs):
    """A row of times for each round."""
    for run in engines:
        run(inputs)
    return np.array([[median_ms(run, inputs) for run in engines] for _ in range(ROUNDS)])


def against_peers(name, batch, device):
    path = model_path(name)
    inputs = inputs_of(name, model := netconv.convert(path), batch)
    shapes = {key: array.shape for key, array in inputs.items()}
    peers = onnxruntime_runner(onnx.load(path), path.parent, optimize=True), openvino_runner(onnx.load(path), shapes)
    ours = netconv.Session(model, device=device).run
    actual, expected = next(iter(ours(inputs).values())), peers[0](inputs)[0]
    rounds = in_rounds([ours, *peers], inputs)
    speed = min(np.median(rounds[:, 1:] / rounds[:, :1], axis=0))
    return *np.median(rounds, axis=0), np.abs(actual - expected).max() / np.abs(expected).max(), speed


def beside_peers(names, batches=(1,), device=None):
    results = {(name, batch): against_peers(name, batch, device) for name in names for batch in batches}
    rows = [
        [*case, *(f"{ms:.2f}" for ms in times), f"{error:.0e}", f"{speed:.0%}"]
        for case, (*times, error, speed) in results.items()
    ]
    rows.append(["geometric mean", *[""] * 5, f"{statistics.geometric_mean(row[-1] for row in results.values()):.0%}"])
    times = ["netconv ms>", "onnxruntime ms>", "openvino ms>"]
    print_markdown(["model", "batch>", *times, "difference>", "vs fastest>"], rows)


def tuned():
    rows = []
    for name in FIVE:
        with fresh_cache():
            inputs = inputs_of(name, model := netconv.convert(model_path(name)), 1)
            with inspecting(untuned := netconv.Session(model)) as inspector:
                tune(inspector, inputs, TUNING_SECONDS, lambda done: None, rewrites=False)
            rounds = in_rounds([untuned.run, netconv.Session(model).run], inputs)
        times = (f"{ms:.2f}" for ms in np.median(rounds, axis=0))
        rows.append([name, *times, f"{np.median(rounds[:, 0] / rounds[:, 1]):.0%}"])
    print_markdown(["model", "untuned ms>", "tuned ms>", "speed>"], rows)


def first_result():
    """Whole processes, each on its own converted form of resnet50."""

    def seconds(*command):
        started = time.perf_counter()
        subprocess.run([sys.executable, *command], check=True, capture_output=True)
        return time.perf_counter() - started

    def cold_then_warm(arguments):
        with fresh_cache() as cache:
            return [seconds(*arguments(cache)) for _ in range(2)]

    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "m.json"), Path(folder, "m.xml")
        netconv.save(netconv.convert(model_path("resnet50")), ours)
        seconds("-c", OVC, model_path("resnet50"), "--output_model", theirs, "--compress_to_fp16=False")
        commands = {
            "netconv on Intel's runtime": lambda _: ["-m", "netconv", "run", ours, "--device", "intel"],
            "netconv on PoCL": lambda _: ["-m", "netconv", "run", ours, "--device", "pocl"],
            "OpenVINO": lambda cache: ["-c", RUN_OPENVINO, theirs, cache],
        }
        medians = np.median([[*map(cold_then_warm, commands.values())] for _ in range(3)], axis=0)
    rows = [[name, *(f"{figure:.1f}" for figure in pair)] for name, pair in zip(commands, medians, strict=True)]
    print_markdown(["engine", "empty caches, s>", "after that, s>"], rows)
