"""Models that take microseconds, from Python and from C, beside ONNX Runtime and OpenVINO."""

import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import netconv
from benchmarks.c_engine import c_engine
from benchmarks.engines import measure, netconv_engine, onnxruntime_engine, openvino_engine, speed
from benchmarks.networks import difference
from benchmarks.tables import print_speeds, with_progress
from tests.support.c_runner import library
from tests.support.tiny_models import NAMES, tiny_model

INPUTS = 8


def tiny_models(names=NAMES):
    library()  # it is built here, and not in a process that is timed
    columns = ["model", "netconv µs>", "from C µs>", "onnxruntime µs>", "openvino µs>", "difference>", "speed from C>"]
    print_speeds(columns, with_progress(map(row, names)))


def row(name):
    """Every engine gets the state as arrays. ONNX Runtime has one thread or all, whichever is faster."""
    model, random = tiny_model(name), np.random.default_rng(0)
    inputs = [model.random_inputs(random) for _ in range(INPUTS)]
    with tempfile.TemporaryDirectory() as folder:
        shapes = {name: array.shape for name, array in inputs[0].items() if array.shape}
        netconv.compile(model.path, plan := Path(folder, "model.plan"), input_shape=shapes, inputs=inputs[0])
        engines = [
            partial(netconv_engine, model.path),
            partial(c_engine, plan),
            partial(openvino_engine, model.path),
            *(partial(onnxruntime_engine, model.path, threads=threads) for threads in (1, None)),
        ]
        ours, in_c, openvino, *onnxruntime = measure(engines, inputs)
    fastest = min(onnxruntime, key=lambda each: each.ms)
    times = [f"{1e3 * each.ms:.1f}" for each in (ours, in_c, fastest, openvino)]
    peers = openvino, *onnxruntime
    return [name, *times, f"{difference(ours, fastest):.0e}", f"{speed(in_c, *peers):.0%}", speed(ours, *peers)]
