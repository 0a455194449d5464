"""Language models that decode with a cache, straight from their ONNX files, beside ONNX Runtime."""

from functools import partial

import numpy as np

from benchmarks.engines import fill_cache, measure, speed
from benchmarks.programs import netconv_decoder, onnxruntime_decoder
from benchmarks.tables import print_speeds, with_progress
from tests.support.optimum_models import exported
from tests.support.quantized_models import smollm2_in_4_bits

NEW_TOKENS = 128
ROUNDS = 5


def prompts(length):
    return list(np.random.default_rng(0).integers(1000, 20000, (2, length)))


def tokens_per_second(measurement):
    return f"{1e3 * NEW_TOKENS / measurement.ms:.1f}"


def row(title, path, length):
    engines = [partial(engine, path, NEW_TOKENS) for engine in (netconv_decoder, onnxruntime_decoder)]
    fill_cache(engines[0], prompts(length))
    ours, theirs = both = measure(engines, prompts(length), ROUNDS, seconds=0)
    memory = [*(f"{each.peak_mib:.0f}" for each in both), f"{ours.peak_mib / theirs.peak_mib:.2f}"]
    same = "yes" if ours.outputs == theirs.outputs else "no"
    return [title, f"{length} + {NEW_TOKENS}", same, *memory, *map(tokens_per_second, both), speed(ours, theirs)]


def decoders():
    distilgpt2, smollm2 = (exported(name) / "model.onnx" for name in ("distilgpt2", "smollm2"))
    cases = [("distilgpt2", distilgpt2, 8), ("smollm2", smollm2, 8), ("smollm2", smollm2, 768)]
    cases.append(("smollm2, 4 bits", smollm2_in_4_bits(), 8))
    memory = ["netconv MiB>", "onnxruntime MiB>", "ratio>"]
    columns = ["model", "tokens>", "same tokens", *memory, "netconv tokens/s>", "onnxruntime tokens/s>"]
    print_speeds(columns, with_progress(row(*case) for case in cases), footer=False)
