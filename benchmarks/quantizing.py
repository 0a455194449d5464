"""netconv's quantizers beside those of ONNX Runtime and NNCF, on the same data."""

import os
import pickle
import statistics
import subprocess
import tempfile
from functools import partial
from pathlib import Path

import netconv
from benchmarks.decoders import NEW_TOKENS, ROUNDS, prompts
from benchmarks.engines import measure, netconv_engine, onnxruntime_engine, speed
from benchmarks.programs import netconv_decoder
from benchmarks.tables import with_progress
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


def int8_row(name):
    """Ends with the ratio of the divergences, as a number."""
    source, (samples, others) = cases.trained_path(name), cases.calibration_and_test_inputs(name)
    with tempfile.TemporaryDirectory() as folder:
        folded, *files = (Path(folder, f"{tool}.onnx") for tool in ("float", "netconv", "onnxruntime", "nncf"))
        netconv.save(netconv.convert(source, opset="source"), folded)
        netconv.save(netconv.convert(source, quantize="int8", calibration=samples, opset="source"), files[0])
        quantize_static(folded, files[1], samples, signed=False)
        by_nncf(folded, files[2], samples, name in cases.TRANSFORMERS)
        expected = cases.log_probabilities(source, others)
        divergences = [cases.divergence(expected, cases.log_probabilities(file, others)) for file in files]
        sizes = [file.stat().st_size for file in files]
        both = measure([partial(netconv_engine, files[0]), partial(onnxruntime_engine, files[1])], others[:4])
    cells = [f"{sizes[0] / min(sizes[1:]):.2f}", f"{speed(*both):.0%}", *(f"{each:.2g}" for each in divergences)]
    return [name, *cells, divergences[0] / min(divergences[1:])]


def int8():
    rows = list(with_progress(map(int8_row, NETWORKS)))
    rows.append(["geometric mean", *[""] * 5, statistics.geometric_mean(row[-1] for row in rows)])
    columns = ["model", "size>", "speed>", "netconv KL>", "onnxruntime KL>", "nncf KL>", "ratio>"]
    print_markdown(columns, [[*cells, f"{ratio:.2f}"] for *cells, ratio in rows])


def int4():
    source, (samples, others) = exported("smollm2") / "model.onnx", cases.prose()
    expected = cases.log_probabilities(source, others)
    with tempfile.TemporaryDirectory() as folder:
        files = {"onnxruntime": smollm2_in_4_bits()}
        for label, given in (("netconv", None), ("netconv, calibrated", samples)):
            files[label] = Path(folder, f"{len(files)}.onnx")
            netconv.save(netconv.convert(source, quantize_weights="int4", calibration=given, opset=21), files[label])
        engines = [partial(netconv_decoder, file, NEW_TOKENS) for file in files.values()]
        rows, measured = [], measure(engines, prompts(8), ROUNDS, seconds=0)
        for (label, file), decoded in zip(files.items(), measured, strict=True):
            divergence = cases.divergence(expected, cases.log_probabilities(file, others))
            size = file.stat().st_size / 2**20
            rows.append([label, f"{size:.0f}", f"{divergence:.3f}", f"{speed(decoded, measured[0]):.0%}"])
    print_markdown(["quantizer", "MiB>", "KL>", "speed>"], rows)
