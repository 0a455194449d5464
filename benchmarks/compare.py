"""Measures every figure of docs/benchmarks.md, and rewrites its tables. Name sections to redo only those.

python -m benchmarks.compare [SECTION...]
"""

import contextlib
import io
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import netconv as api
from benchmarks import concats, conversion, quantized, sizes, training, whole_models
from examples import feeds, separable
from examples.small_cnn import netconv
from netconv.benchmark.workflow import comparison
from netconv.cli.bench import comparison_table
from netconv.cli.output import print_markdown
from netconv.model.binding import Binder
from netconv.runtime.lowering.table import LOWERINGS
from tests.support.public_models import model_path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
FIVE = ("alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2")
OTHERS = ("vovnet", "densenet121", "efficientnet_b0", "resnext50_32x4d", "unet", "ocr_detection")
SHAPES = {"unet": "x=1,3,224,224", "ocr_detection": "x=1,3,640,640", "minilm": "input_ids=1,128"}
TUNING_SECONDS = 20
ROUNDS = {1: 3, 8: 2, 16: 1}  # by batch


def bench(name, *flags):
    shape = ["--input-shape", SHAPES[name]] if name in SHAPES else []
    return netconv("bench", model_path(name), *shape, *flags) | {"model": name}


def quickest(reports):
    """Each engine's best median. The machine slows down for seconds at a time, whichever engine is running."""
    ours = min(reports, key=lambda report: report["median_ms"])
    peers = [
        min(rounds, key=lambda peer: peer["median_ms"]) for rounds in zip(*(r["peers"] for r in reports), strict=True)
    ]
    return ours | {"peers": [peer | {"speedup": peer["median_ms"] / ours["median_ms"]} for peer in peers]}


def beside_peers(names, batches, *flags):
    cases = [(name, size) for name in names for size in batches]
    reports = {case: [] for case in cases}
    for turn in range(max(ROUNDS.values())):
        for name, size in (case for case in cases if turn < ROUNDS[case[1]]):
            reports[name, size].append(bench(name, "--batch", size, "--vs", "onnxruntime,openvino", *flags))
    print_markdown(*comparison_table(comparison(list(map(quickest, reports.values())))))


def tuned():
    with fresh_cache():
        for name in FIVE:
            netconv("tune", model_path(name), "--budget", TUNING_SECONDS, "--no-rewrites")
        beside_peers(FIVE, [1])


def start():
    """Whole processes, from the command line to the written result."""
    with fresh_cache() as folder:
        netconv("convert", model_path("resnet50"), "-o", folder / "m.json")
        rows = []
        for driver in ("intel", "pocl"):
            seconds = []
            for _ in range(2):
                started = time.perf_counter()
                command = [sys.executable, "-m", "netconv", "run", folder / "m.json", "--device", driver]
                subprocess.run(command, check=True, capture_output=True)
                seconds.append(f"{time.perf_counter() - started:.1f}")
            rows.append([driver, *seconds])
    print_markdown(["driver", "empty caches, s>", "after that, s>"], rows)


def peak_bytes(name, batch):
    """The most that is alive at once, of the tensors between layers, when each layer takes the whole batch."""
    model = api.convert(model_path(name))
    tensors = Binder(model, LOWERINGS).bind({"x": (batch, 3, 224, 224)}).tensors
    layers, lifetimes = model.layers(), {"x": [0, 0]}
    for moment, group in enumerate(layers):
        for tensor in (operand for node in group for operand in node.inputs if operand.name in lifetimes):
            lifetimes[tensor.name][1] = moment
        lifetimes[group[-1].outputs[0].name] = [moment, moment]
    alive = np.zeros(len(layers), np.int64)
    for tensor, (first, last) in lifetimes.items():
        alive[first : last + 1] += tensors[tensor].size * tensors[tensor].dtype.itemsize
    return int(alive.max())


def scaling():
    rows = []
    for name in FIVE:
        # In turns, and the quicker of two, because the figures are close.
        turns = [
            {size: bench(name, "--batch", size, "--warmup", 1, "--iters", 96 // size + 2) for size in (8, 64)}
            for _ in "ab"
        ]
        small, large = (min(turn[size]["median_ms"] for turn in turns) / size for size in (8, 64))
        reports = {1: bench(name, "--iters", 1), 8: turns[0][8]}
        memory = [f"{report['activation_bytes'] / peak_bytes(name, size):.2f}" for size, report in reports.items()]
        rows.append([name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}", *memory])
    columns = ["model", "ms per image at 8>", "at 64>", "ratio>", "memory over peak at 1>", "at 8>"]
    print_markdown(columns, rows)


SECTIONS = {
    "intel": lambda: beside_peers(FIVE, [1, 8], "--device", "intel"),
    "pocl": lambda: beside_peers(FIVE, [1, 8], "--device", "pocl"),
    "batch16": lambda: beside_peers(FIVE, [16], "--warmup", 2, "--iters", 7),
    "tuned": tuned,
    "others": lambda: beside_peers(OTHERS, [1]),
    "transformers": lambda: beside_peers(["minilm", "vit"], [1]),
    "sweeps": sizes.sweeps,
    "decoding": sizes.decoding,
    "decoding_memory": sizes.decoding_memory,
    "whole": whole_models.beside_onnxruntime,
    "quantized": quantized.networks,
    "quantized_transformers": quantized.transformers,
    "training8": lambda: training.steps(8, 3),
    "training16": lambda: training.steps(16, 1),
    "training_memory": training.memory,
    "separable": separable.main,
    "feeds": feeds.main,
    "start": start,
    "scaling": scaling,
    "ovc": conversion.beside_ovc,
    "large": conversion.large_models,
    "concats": concats.growth_table,
}


@contextlib.contextmanager
def fresh_cache():
    """netconv's and PoCL's, so that nothing is built or tuned yet."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(NETCONV_CACHE_DIR=f"{folder}/netconv", POCL_CACHE_DIR=f"{folder}/pocl")
        yield Path(folder)
    os.environ.clear()
    os.environ.update(before)


def main():
    with fresh_cache():
        for section in sys.argv[1:] or SECTIONS:
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                SECTIONS[section]()
            table = printed.getvalue().strip() + "\n"
            print(f"{section}\n{table}", flush=True)
            marker = f"<!-- {section} -->\n"
            PAGE.write_text(re.sub(rf"{marker}(\|.*\n)*", lambda _, new=marker + table: new, PAGE.read_text()))


if __name__ == "__main__":
    main()
