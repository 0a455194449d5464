"""Quantized models beside ONNX Runtime and OpenVINO, and beside their float originals."""

from functools import partial

import numpy as np

from benchmarks.engines import measure, netconv_engine, onnxruntime_engine, openvino_engine, speed
from benchmarks.inputs import images, sentences
from benchmarks.tables import print_speeds, times, with_progress
from tests.support.public_models import model_path
from tests.support.quantized_models import dynamic_minilm, static_path

NETWORKS = ("resnet18", "resnet50", "mobilenet_v2")


def row(title, original, files, inputs, static=True):
    """netconv and OpenVINO run the first of the files. ONNX Runtime runs each, and its best time counts."""
    engines = [partial(netconv_engine, path) for path in (original, files[0])]
    engines.append(partial(openvino_engine, files[0], static=static))
    engines += [partial(onnxruntime_engine, path) for path in files]
    in_float, ours, openvino, *onnxruntimes = measure(engines, inputs)
    best = min(onnxruntimes, key=lambda each: each.ms)
    return [title, *times(ours, best, openvino, in_float), speed(ours, openvino, *onnxruntimes)]


def rows():
    for name in NETWORKS:
        files = static_path(name), static_path(name, "QOperator")
        yield row(name, model_path(name), files, images(files[0]))
    inputs = sentences(np.random.default_rng(0).integers(8, 129, 30))
    yield row("minilm, dynamic", model_path("minilm"), [dynamic_minilm()], inputs, static=False)


def quantized():
    columns = ["model", "netconv ms>", "onnxruntime ms>", "openvino ms>", "netconv in float32, ms>"]
    print_speeds(columns, with_progress(rows()))
