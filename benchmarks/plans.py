"""Compiled plans: the time to a first result, the time of a run from C and from Python, and of one at a new size."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import netconv
from benchmarks.conversion import OVC
from benchmarks.plan_timers import SIZES, python_run, python_sizes
from netconv.cli.output import print_markdown
from tests.support.c_runner import LIBRARY_SOURCES, ROOT, build, program
from tests.support.public_models import model_path

ROUNDS = 9
IMAGE = (1, 3, 224, 224)
SHAPES = {"resnet50": IMAGE, "mobilenet_v2": IMAGE, "ocr_detection": (1, 3, 640, 640)}
STARTS = {
    "netconv, Python": "import netconv; netconv.Session('resnet50.plan').run(x)",
    "OpenVINO": (
        "sys.modules['openvino_telemetry'] = None; import openvino;"
        "options = {'CACHE_DIR': 'openvino', 'INFERENCE_PRECISION_HINT': 'f32'};"
        "openvino.Core().compile_model('resnet50.xml', 'CPU', options)(x)"
    ),
    "ONNX Runtime": "import onnxruntime; onnxruntime.InferenceSession(sys.argv[1]).run(None, {'x': x})",
}
# A small process starts each, since a child's peak memory begins at its parent's.
MEASURE = """
import os, sys, time
started = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print(time.perf_counter() - started, usage.ru_maxrss / 1024, status)
"""


@contextlib.contextmanager
def with_plans(*names):
    """Works in a new folder that has the plans of these models."""
    sources = {name: model_path(name) for name in names}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for name, source in sources.items():
            sizes = {} if SHAPES[name] == IMAGE else {"x": [1, 3, (64, 960), (64, 960)]}
            netconv.compile(source, f"{name}.plan", input_shape=sizes)
        yield


def whole_process(command):
    printed = subprocess.check_output([sys.executable, "-S", "-c", MEASURE, *map(str, command)], text=True)
    seconds, mebibytes, status = map(float, printed.splitlines()[-1].split())
    assert not status, command
    return seconds, mebibytes


@with_plans("resnet50")
def starts():
    """Each engine starts from its own converted form, with its cache warm."""
    source = model_path("resnet50")
    np.save("x.npy", np.random.default_rng(0).standard_normal(IMAGE, np.float32))
    convert = [sys.executable, "-c", OVC, source, "--output_model", "resnet50.xml", "--compress_to_fp16=False"]
    subprocess.run(convert, check=True, capture_output=True)
    commands = {"netconv, C": [program(), "resnet50.plan", "--input=x=x.npy", "--output", "out"]}
    for engine, script in STARTS.items():
        commands[engine] = [sys.executable, "-c", f"import sys, numpy; x = numpy.load('x.npy'); {script}", source]
    commands["netconv run"] = [sys.executable, "-m", "netconv", "run", "resnet50.plan", "--input", "x.npy"]
    rounds = [{engine: whole_process(command) for engine, command in commands.items()} for _ in range(ROUNDS + 1)][1:]
    print_markdown(
        ["engine", "seconds>", "over OpenVINO's>", "peak MiB>"],
        (
            [
                engine,
                f"{statistics.median(each[engine][0] for each in rounds):.2f}",
                f"{statistics.median(each[engine][0] / each['OpenVINO'][0] for each in rounds):.2f}",
                f"{statistics.median(each[engine][1] for each in rounds):.0f}",
            ]
            for engine in commands
        ),
    )


def in_process(function, *arguments):
    script = f"from benchmarks.plan_timers import {function.__name__} as function; function(*{arguments!r})"
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": str(ROOT)})
    return list(map(float, printed.split()))


@with_plans(*SHAPES)
def runs():
    rows = []
    for name, shape in SHAPES.items():
        source = model_path(name)
        np.save("input.npy", np.random.default_rng(0).standard_normal(shape, np.float32))
        rounds = []
        for _ in range(ROUNDS):
            subprocess.check_output([program(), f"{name}.plan", "--input", "input.npy", "--bench", "30"])
            in_c = json.loads(Path("times.json").read_text())["median_ms"]
            rounds.append([in_c, *(in_process(python_run, model, shape)[0] for model in (f"{name}.plan", str(source)))])
        ratio = statistics.median(in_c / in_python for in_c, in_python, _ in rounds)
        rows.append([f"{name} {list(shape)}", *(f"{ms:.2f}" for ms in np.median(rounds, axis=0)), f"{ratio:.2f}"])
    print_markdown(["network", "C ms>", "Python ms>", "without a plan ms>", "C over Python>"], rows)


@with_plans("ocr_detection")
def new_sizes():
    timer = build([Path(__file__).with_name("new_sizes.c"), *LIBRARY_SOURCES], "-O2")
    command = [timer, "ocr_detection.plan", *(str(extent) for size in SIZES for extent in size)]
    ratios = {
        "C": [list(map(float, subprocess.check_output(command).split())) for _ in range(ROUNDS)],
        "Python": [in_process(python_sizes, "ocr_detection.plan") for _ in range(ROUNDS)],
    }
    print_markdown(
        ["first run over later ones", *(f"{height}x{width}>" for height, width in SIZES)],
        ([name, *(f"{ratio:.1f}" for ratio in np.median(rounds, axis=0))] for name, rounds in ratios.items()),
    )
