"""Sizes that change on every call: sweeps, and decoding with a cache."""

import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.conversion import MEASURE
from examples.small_cnn import netconv
from netconv.cli.output import print_markdown
from tests.support.optimum_models import exported
from tests.support.public_models import model_path

ROUNDS = 5
# A whole process that decodes 128 tokens, with the cache as arrays.
DECODE = """import sys, numpy as np
if sys.argv[1].endswith(".onnx"):
    import onnxruntime
    session = onnxruntime.InferenceSession(sys.argv[1])
    run = lambda feeds: session.run(None, feeds)
else:
    import netconv
    session = netconv.Session(kept := netconv.load(sys.argv[1]) if sys.argv[2:] else sys.argv[1])
    run = lambda feeds: session.run(feeds).values()
names = [f"past_key_values.{layer}.{kind}" for layer in range(6) for kind in ("key", "value")]
ids, length, caches = np.arange(8)[None], 8, [np.zeros((1, 12, 0, 64), np.float32)] * 12
for _ in range(128):
    feeds = {"input_ids": ids, "attention_mask": np.ones((1, length), np.int64), **dict(zip(names, caches))}
    logits, *caches = run(feeds | {"position_ids": np.arange(length - ids.size, length)[None]})
    ids, length = logits[:, -1:].argmax(-1), length + 1
"""


def medians(arguments, figures):
    """The median of each figure over several runs of `netconv bench`, in each of which the engines alternate."""
    rows = [figures(netconv("bench", *arguments)) for _ in range(ROUNDS)]
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def sweeps():
    def figures(report):
        times = [timed["total_ms"] / report["iters"] for timed in (report, *report["peers"])]
        return [*times, min(peer["speedup"] for peer in report["peers"])]

    cases = {
        "minilm": (model_path("minilm"), "sequence_length=8:128"),
        "distilbert": (exported("distilbert") / "model.onnx", "sequence_length=8:128"),
        "ocr_recognition": (model_path("ocr_recognition"), "x[3]=64:640", "--input-shape", "x[2]=48"),
    }
    rows = []
    for name, (path, *flags) in cases.items():
        common = ["--warmup", 20, "--iters", 100, "--vs", "onnxruntime,openvino"]
        *times, speedup = medians([path, "--sweep", *flags, *common], figures)
        rows.append(
            [name, flags[0].partition("=")[2].replace(":", " to "), *(f"{t:.2f}" for t in times), f"{speedup:.0%}"]
        )
    print_markdown(["model", "sizes", "netconv ms>", "onnxruntime ms>", "openvino ms>", "vs fastest>"], rows)


def decoding():
    def figures(report):
        (peer,) = report["peers"]
        assert peer["same_tokens"]
        assert report["as_arrays"]["same_tokens"]
        rates = [report["steps_per_second"], peer["steps_per_second"]]
        shares = [peer["speedup"], peer["speedup_as_arrays"], peer["prompt_ms"] / report["prompt_ms"]]
        return [*rates, *shares, report["roof_share"]]

    cases = [(name, "model", f"sequence_length={n}") for name in ("distilgpt2", "smollm2") for n in (8, 768)]
    heard = ["--input-shape", "encoder_sequence_length=1500"]
    cases.append(("whisper", "decoder_model_merged", "decoder_sequence_length=4", *heard))
    cases.append(("whisper", "decoder_with_past_model", "decoder_sequence_length=1", *heard))
    rows = []
    for name, file, *flags in cases:
        arguments = [exported(name) / f"{file}.onnx", "--decode", 128, "--input-shape", *flags, "--vs", "onnxruntime"]
        ours, theirs, *shares = medians(arguments, figures)
        title = name if file == "model" else f"{name}, {'merged' if 'merged' in file else 'with past'}"
        rows.append([title, flags[0].partition("=")[2], f"{ours:.1f}", f"{theirs:.1f}", *(f"{s:.0%}" for s in shares)])
    rates = ["netconv tokens/s>", "onnxruntime tokens/s>"]
    print_markdown(["model", "prompt>", *rates, "with state>", "as arrays>", "the prompt>", "of bandwidth>"], rows)


def decoding_memory():
    def peak(*arguments):
        command = [sys.executable, "-c", MEASURE, sys.executable, "-c", DECODE, *arguments]
        return statistics.median(int(subprocess.check_output(command)) for _ in range(3))

    source = exported("distilgpt2") / "model.onnx"
    with tempfile.TemporaryDirectory() as folder:
        netconv("convert", source, "-o", converted := Path(folder, "m.json"))
        ours = {"distilgpt2": peak(converted), "distilgpt2, with its Model kept": peak(converted, "kept")}
    theirs = peak(source)
    columns = ["model", "netconv MiB>", "onnxruntime MiB>", "ratio>"]
    print_markdown(columns, [[name, own, theirs, f"{own / theirs:.2f}"] for name, own in ours.items()])
