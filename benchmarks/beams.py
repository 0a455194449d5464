"""Beam search with distilgpt2, beside ONNX Runtime. Each engine runs the example's search in a process of its own."""

import json
import statistics
import subprocess
import sys
import time

from examples.beam_search import BEAMS, search
from netconv.cli.output import print_markdown
from tests.support.optimum_models import exported
from tests.support.reference_decoder import ReferenceDecoder

ROUNDS, STEPS = 5, 64
PROMPTS = (8, 256, 768)  # tokens


def measure(engine, length):
    """Prints the mean milliseconds of a step after the prompt, with the search's own work, and the beams' tokens."""
    from tokenizers import Tokenizer

    import netconv

    folder = exported("distilgpt2")
    prompt = Tokenizer.from_file(str(folder / "tokenizer.json")).encode(netconv.Session.__doc__ * 3).ids[:length]
    path = folder / "model.onnx"
    session = netconv.Session(path, state="auto") if engine == "netconv" else ReferenceDecoder(path)
    for count in (4, STEPS):  # the first search warms up
        steps = search(session, prompt, BEAMS)
        next(steps)
        started = time.perf_counter()
        *_, texts = (next(steps) for _ in range(count))
    print(json.dumps([1e3 * (time.perf_counter() - started) / STEPS, texts.tolist()]))


def in_own_process(engine, length):
    code = f"from benchmarks.beams import measure; measure({engine!r}, {length})"
    return json.loads(subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.DEVNULL))


def beside_onnxruntime():
    rows = []
    for length in PROMPTS:
        rounds = [[in_own_process(engine, length) for engine in ("netconv", "onnxruntime")] for _ in range(ROUNDS)]
        assert all(ours[1] == theirs[1] for ours, theirs in rounds), "the engines found different beams"
        ours, theirs = (statistics.median(ms for ms, _ in column) for column in zip(*rounds, strict=True))
        rows.append([length, f"{ours:.1f}", f"{theirs:.1f}", f"{theirs / ours:.0%}"])
    print_markdown(["prompt>", "netconv ms>", "onnxruntime ms>", "speed>"], rows)
