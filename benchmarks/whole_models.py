"""Detectors, voices and other whole models, on photographs and sentences, beside ONNX Runtime."""

from functools import partial

from benchmarks.engines import measure, netconv_engine, onnxruntime_engine, speed
from benchmarks.tables import print_speeds, times, with_progress
from tests.support.real_inputs import WHOLE_MODELS, real_inputs
from tests.support.shipped_models import shipped_path

ROUNDS = 5


def row(name):
    engines = [partial(engine, shipped_path(name)) for engine in (netconv_engine, onnxruntime_engine)]
    both = measure(engines, real_inputs(name), ROUNDS)
    return [name, *times(*both), speed(*both)]


def whole_models():
    print_speeds(["model", "netconv ms>", "onnxruntime ms>"], with_progress(map(row, WHOLE_MODELS)))
