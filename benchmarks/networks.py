"""Networks in float32, beside ONNX Runtime and OpenVINO."""

from functools import partial

import numpy as np

import netconv
from benchmarks.engines import measure, netconv_engine, onnxruntime_engine, openvino_engine, speed
from benchmarks.inputs import images, sentences, text_lines
from benchmarks.machine import describe_driver
from benchmarks.tables import print_speeds, times, with_progress
from netconv.cli.output import print_markdown
from netconv.runtime.device.devices import find_device
from netconv.runtime.inspection.peaks import measure_peaks
from tests.support.public_models import model_path
from tests.support.small_networks import FITTED, HELD_OUT
from tests.support.trained_models import FIVE

OTHERS = {
    **dict.fromkeys(("resnext50_32x4d", "densenet121", "vovnet", "unet", "vit"), images),
    "yolo11n_without_nms": partial(images, shape=(3, 640, 640)),
    "ocr_detection": partial(images, shape=(3, 640, 640)),
    "whisper_encoder": partial(images, shape=(80, 3000)),
    "minilm": lambda path: sentences([128] * 4),
}
COLUMNS = ["model", "netconv ms>", "onnxruntime ms>", "openvino ms>", "difference>"]


def beside_peers(path, inputs, static=True, **options):
    """Measures netconv, ONNX Runtime and OpenVINO. `options` are those of netconv's session."""
    peers = partial(onnxruntime_engine, path), partial(openvino_engine, path, static=static)
    return measure([partial(netconv_engine, path, **options), *peers], inputs)


def difference(ours, theirs):
    """The largest of any output, relative to that output's largest value."""
    pairs = zip(ours.outputs, theirs.outputs, strict=True)
    return np.max([np.abs(actual - expected).max() / np.abs(expected).max() for actual, expected in pairs])


def row_of(title, measurements):
    return [title, *times(*measurements), f"{difference(*measurements[:2]):.0e}", speed(*measurements)]


def five():
    def row(name, batch):
        path = model_path(name)
        return row_of(f"{name}, batch {batch}", beside_peers(path, images(path, batch)))

    print_speeds(COLUMNS, with_progress(row(name, batch) for name in FIVE for batch in (1, 8)))


def small_networks(names):
    """The share of the peak is of the best peak that any of them measured, since other work only lowers a peak."""
    peaks = []

    def row(name):
        path = model_path(name)
        measurements = beside_peers(path, images(path))
        measure_peaks.cache_clear()
        profile = netconv.bench(path, per_layer=True, warmup=0, iters=1)
        peaks.append(profile.roofs.gflops)
        *cells, ratio = row_of(name, measurements)
        return [*cells, sum(layer.flops for layer in profile.layers) / measurements[0].ms / 1e6, ratio]

    rows = list(with_progress(map(row, names)))
    rows = [[*cells, f"{gflops / max(peaks):.0%}", ratio] for *cells, gflops, ratio in rows]
    print_speeds([*COLUMNS, f"of {max(peaks):.0f} GFLOP/s>"], rows)


def held_out():
    small_networks(HELD_OUT)


def fitted():
    small_networks(FITTED)


def others():
    def row(name):
        path = model_path(name)
        return row_of(name, beside_peers(path, OTHERS[name](path)))

    print_speeds(COLUMNS, with_progress(map(row, OTHERS)))


def changing_sizes():
    random = np.random.default_rng(0)
    cases = [
        ("minilm", "8 to 128 tokens", sentences(random.integers(8, 129, 30))),
        ("ocr_recognition", "64 to 640 pixels wide", text_lines(random.integers(64, 641, 30))),
    ]
    rows = (row_of(f"{name}, {sizes}", beside_peers(model_path(name), x, static=False)) for name, sizes, x in cases)
    print_speeds(COLUMNS, with_progress(rows), footer=False)


def on_pocl():
    driver = describe_driver(find_device("pocl"))
    speeds = [speed(*beside_peers(path, images(path), device="pocl")) for path in map(model_path, FIVE)]
    print_markdown(["driver", *(f"{name}>" for name in FIVE)], [[driver, *(f"{each:.0%}" for each in speeds)]])
