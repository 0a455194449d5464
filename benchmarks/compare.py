"""Measures every figure of docs/benchmarks.md, and rewrites its tables. Name sections to redo only those.

python -m benchmarks.compare [SECTION...]
"""

import contextlib
import io
import re
import sys
from pathlib import Path

import numpy as np

import netconv as api
from benchmarks import (
    beams,
    concats,
    conversion,
    libraries,
    networks,
    plans,
    quantized,
    quantizing,
    sizes,
    state,
    training,
    whole_models,
)
from benchmarks.networks import DEPLOYED, FIVE, beside_peers, fresh_cache
from examples import feeds, separable
from examples.small_cnn import netconv
from netconv.analysis.binding import Binder
from netconv.cli.output import print_markdown
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.device.devices import find_device
from tests.support.public_models import model_path

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def bench(name, *flags):
    return netconv("bench", model_path(name), *flags)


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
        # Alternately, and the quicker of two, because the figures are close.
        rounds = [
            {size: bench(name, "--batch", size, "--warmup", 1, "--iters", 96 // size + 2) for size in (8, 64)}
            for _ in "ab"
        ]
        small, large = (min(each[size]["median_ms"] for each in rounds) / size for size in (8, 64))
        reports = {1: bench(name, "--iters", 1), 8: rounds[0][8]}
        memory = [f"{report['activation_bytes'] / peak_bytes(name, size):.2f}" for size, report in reports.items()]
        rows.append([name, f"{small:.2f}", f"{large:.2f}", f"{large / small:.2f}", *memory])
    columns = ["model", "ms per image at 8>", "at 64>", "ratio>", "memory over peak at 1>", "at 8>"]
    print_markdown(columns, rows)


SECTIONS = {
    "intel": lambda: beside_peers(FIVE, [1, 8], "intel"),
    "pocl": lambda: beside_peers(FIVE, [1, 8], "pocl"),
    "tuned": networks.tuned,
    "deployed": lambda: beside_peers(DEPLOYED),
    "others": lambda: beside_peers(["vovnet", "unet", "ocr_detection"]),
    "transformers": lambda: beside_peers(["minilm", "vit", "whisper_encoder"]),
    "sweeps": sizes.sweeps,
    "decoding": sizes.decoding,
    "beams": beams.beside_onnxruntime,
    "decoding_memory": sizes.decoding_memory,
    "further_sessions": state.further_sessions,
    "appending": state.appending,
    "whole": whole_models.beside_onnxruntime,
    "rapidocr": libraries.rapidocr,
    "quantized": quantized.networks,
    "quantized_transformers": quantized.transformers,
    "int8": quantizing.int8,
    "int4": quantizing.int4,
    "budgets": quantizing.budgets,
    "training8": lambda: training.steps(8, 3),
    "training16": lambda: training.steps(16, 1),
    "training_memory": training.memory,
    "separable": separable.main,
    "feeds": feeds.main,
    "start": networks.first_result,
    "plan_starts": plans.starts,
    "plan_runs": plans.runs,
    "plan_sizes": plans.new_sizes,
    "scaling": scaling,
    "ovc": conversion.beside_ovc,
    "large": conversion.large_models,
    "concats": concats.growth_table,
}


def main():
    find_device()  # before OpenVINO, which would keep Intel's runtime from loading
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
