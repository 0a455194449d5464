"""netconv's quantizers beside those of ONNX Runtime and NNCF, on the same data, and `optimize` on further data."""

import os
import pickle
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

import netconv
from benchmarks.quantized import in_turns, onnxruntime, ours
from benchmarks.sizes import ROUNDS
from examples.small_cnn import netconv as command
from netconv.cli.output import print_markdown
from tests.support import calibration_cases as cases
from tests.support import fashion
from tests.support.optimum_models import exported
from tests.support.public_models import tool_beside_the_tests
from tests.support.quantized_models import quantize_static, smollm2_in_4_bits

NETWORKS = ("resnet18", "mobilenet_v2", "mobilenet_v3", "efficientnet_b0", "distilbert_sst2", *fashion.NETWORKS)
NNCF = """import pickle, sys, nncf, onnx
source, target, is_transformer, feeds = pickle.load(sys.stdin.buffer)
kind = nncf.ModelType.TRANSFORMER if is_transformer else None
onnx.save(nncf.quantize(onnx.load(source), nncf.Dataset(feeds), model_type=kind), target)
"""


def by_nncf(source, target, feeds, is_transformer):
    python = tool_beside_the_tests("nncf", "python", "nncf>=3,<4")
    job = pickle.dumps((source, target, is_transformer, feeds))
    environment = os.environ | {"NNCF_CI": "1"}  # which turns its telemetry off
    subprocess.run([python, "-c", NNCF], input=job, env=environment, check=True, capture_output=True)


def int8_figures(name, folder):
    source, (samples, others) = cases.trained_path(name), cases.calibration_and_test_inputs(name)
    folded, *files = (folder / f"{tool}.onnx" for tool in ("float", "netconv", "onnxruntime", "nncf"))
    netconv.save(netconv.convert(source, opset="source"), folded)
    netconv.save(netconv.convert(source, quantize="int8", calibration=samples, opset="source"), files[0])
    quantize_static(folded, files[1], samples, signed=False)
    by_nncf(folded, files[2], samples, name in cases.TRANSFORMERS)
    expected = cases.log_probabilities(source, others)
    divergences = [cases.divergence(expected, cases.log_probabilities(file, others)) for file in files]
    sizes = [file.stat().st_size for file in files]
    # Short rounds can show a few percent. ONNX Runtime is timed apart, since its threads spin on into the next turn.
    speeds = in_turns([own := ours(files[0]), ours(source), ours(files[1])], others[:4], 41, 0.03)
    speeds += in_turns([own, onnxruntime(files[1])], others[:4])[1:]
    return divergences, divergences[0] / min(divergences[1:]), sizes[0] / min(sizes[1:]), speeds


def int8():
    rows, ratios = [], []
    for name in NETWORKS:
        with tempfile.TemporaryDirectory() as folder:
            divergences, ratio, size, (ms, *speeds) = int8_figures(name, Path(folder))
        ratios.append(ratio)
        figures = [*(f"{each:.2g}" for each in divergences), f"{ratio:.2f}", f"{size:.2f}", f"{ms:.2f}"]
        rows.append([name, *figures, *(f"{each:.0%}" for each in speeds)])
    columns = [
        "model",
        "netconv>",
        "onnxruntime>",
        "nncf>",
        "ratio>",
        "size>",
        "ms>",
        "vs float>",
        "vs its file>",
        "vs onnxruntime>",
    ]
    mean = ["geometric mean", "", "", "", f"{statistics.geometric_mean(ratios):.2f}", *[""] * 5]
    print_markdown(columns, [*rows, mean])


def int4():
    source, (samples, others) = exported("smollm2") / "model.onnx", cases.prose()
    expected = cases.log_probabilities(source, others)
    with tempfile.TemporaryDirectory() as folder:
        files = {"onnxruntime": smollm2_in_4_bits()}
        for label, given in (("netconv", None), ("netconv, calibrated", samples)):
            files[label] = Path(folder, f"{len(files)}.onnx")
            netconv.save(netconv.convert(source, quantize_weights="int4", calibration=given, opset=21), files[label])
        flags = ["--decode", 128, "--input-shape", "sequence_length=8"]
        rounds = [
            [command("bench", file, *flags)["steps_per_second"] for file in files.values()] for _ in range(ROUNDS)
        ]
        rows = [
            [
                label,
                f"{file.stat().st_size / 2**20:.0f}",
                f"{cases.divergence(expected, cases.log_probabilities(file, others)):.3f}",
                f"{1e3 / statistics.median(speeds):.2f}",
            ]
            for (label, file), speeds in zip(files.items(), zip(*rounds, strict=True), strict=True)
        ]
    print_markdown(["quantizer", "MiB>", "divergence>", "ms per step>"], rows)


def optimized(source, folder, *flags):
    """Runs the command with an empty cache of kernels. Returns its report, the winner and the seconds that it took."""
    kept, started = os.environ.get("NETCONV_CACHE_DIR", ""), time.perf_counter()
    os.environ["NETCONV_CACHE_DIR"] = str(folder / "cache")
    try:
        report = command(
            "optimize", source, "--input", folder / "data", "--max-drop", 1, "-o", folder / "best.json", *flags
        )
    finally:
        os.environ["NETCONV_CACHE_DIR"] = kept
    return report, netconv.load(folder / "best.json"), time.perf_counter() - started


def top_classes(model, batches):
    session = netconv.Session(model)
    return np.concatenate([next(iter(session.run(batch).values())).argmax(1) for batch in batches])


def row(name, goal, seed, found, source, batches, classes):
    report, winner, seconds = found
    drop = 100 * (np.mean(top_classes(source, batches) == classes) - np.mean(top_classes(winner, batches) == classes))
    forms = ", ".join(f"{count} {form}" for form, count in report["winner"]["layers"].items()) or "float"
    size = report["winner"]["bytes"] / source.stat().st_size
    speed = 1 / in_turns([ours(source), netconv.Session(winner).run], [{"x": batches[0][:1]}])[1]
    return [name, goal, seed, f"{seconds:.0f}", forms, f"{size:.2f}", f"{speed:.0%}", f"{drop:.2f}"]


def budgets():
    rows = []
    source, (pictures, classes) = fashion.trained_path("fashion_mobile"), fashion.labelled_images("t10k")
    for seed in range(5):
        given, others = np.split(np.random.default_rng(seed).permutation(len(pictures)), [2000])
        with tempfile.TemporaryDirectory() as folder:
            fashion.write_labelled_folder(Path(folder, "data"), pictures[given], classes[given])
            found = optimized(source, Path(folder), "--for", "size", "--seed", seed)
        batches = np.split(fashion.as_input(pictures[others]), 80)
        rows.append(row("fashion_mobile", "size", seed, found, source, batches, classes[others]))
    pictures = list(cases.crops(cases.ALL_PHOTOGRAPHS, 4000, seed=0))
    count = len(cases.ALL_PHOTOGRAPHS)
    images = [
        np.float32((np.asarray(each) / 255 - cases.MEAN) / cases.STD).transpose(2, 0, 1)[None] for each in pictures
    ]
    flags = ["--mean", ",".join(map(str, cases.MEAN)), "--std", ",".join(map(str, cases.STD))]
    for name, goal in (("mobilenet_v3", "size"), ("resnet50", "speed")):
        answers = top_classes(source := cases.trained_path(name), images)
        usual = [np.bincount(answers[first::count]).argmax() for first in range(count)]
        for labelled, classes in (("photograph", np.resize(usual, len(answers))), ("crop", answers)):
            with tempfile.TemporaryDirectory() as folder:
                fashion.write_labelled_folder(Path(folder, "data"), map(np.asarray, pictures[:2000]), classes[:2000])
                found = optimized(source, Path(folder), "--for", goal, *flags)
            rows.append(row(f"{name}, by {labelled}", goal, 0, found, source, images[2000:], classes[2000:]))
    print_markdown(["model", "for", "seed>", "seconds>", "layers", "size>", "vs float>", "drop>"], rows)
