"""Whole processes, from their start to a network's first result."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import netconv
from benchmarks.engines import fill_cache, measure, speed
from benchmarks.inputs import images
from benchmarks.programs import whole_process
from benchmarks.tables import print_speeds
from netconv.base.cores import usable_cores
from tests.support.c_runner import program
from tests.support.public_models import model_path

NETWORK = "resnet50"
ROUNDS = 5
# Each script gets its model, and then `--input` and a file, as the C runner does.
READ = "import sys, numpy; model, x = sys.argv[1], numpy.load(sys.argv[-1]); "
NETCONV = READ + "import netconv; netconv.Session(model).run(x)"
ONNXRUNTIME = READ + (
    f"import onnxruntime as ort; options = ort.SessionOptions(); options.intra_op_num_threads = {usable_cores()}; "
    "ort.InferenceSession(model, options).run(None, {'x': x})"
)
IMPORT_OPENVINO = "import sys; sys.modules['openvino_telemetry'] = None; import openvino; "  # which sends none then
OPENVINO = (
    READ + IMPORT_OPENVINO + "options = {'CACHE_DIR': model + '.cache', 'INFERENCE_PRECISION_HINT': 'f32'}; "
    "openvino.Core().compile_model(model, 'CPU', options)(x)"
)
TO_OPENVINO = IMPORT_OPENVINO + "openvino.save_model(openvino.convert_model(sys.argv[1]), sys.argv[2], False)"


def python(script, model, **options):
    return partial(whole_process, [sys.executable, "-c", script, model], **options)


def first_results():
    source = model_path(NETWORK)
    with tempfile.TemporaryDirectory() as folder:
        plan, converted = Path(folder, "model.plan"), Path(folder, "model.xml")
        netconv.compile(source, plan)
        subprocess.run([sys.executable, "-c", TO_OPENVINO, source, converted], check=True)
        arguments = []
        for number, inputs in enumerate(images(source)[:2]):
            np.save(file := Path(folder, f"{number}.npy"), inputs["x"])
            arguments.append(["--input", file])
        engines = {
            "netconv from C, a plan": partial(whole_process, [program(), plan, "--output", Path(folder, "outputs")]),
            "netconv from Python, a plan": python(NETCONV, plan),
            "netconv from Python, the ONNX file": python(NETCONV, source),
            "OpenVINO, its own format": python(OPENVINO, converted),
            "ONNX Runtime, the ONNX file": python(ONNXRUNTIME, source),
        }
        for engine in engines.values():
            fill_cache(engine, arguments)
        engines["netconv from Python, the ONNX file, empty caches"] = python(NETCONV, source, empty_cache=True)
        results = dict(zip(engines, measure(list(engines.values()), arguments, ROUNDS, seconds=0), strict=True))
    peers = [each for title, each in results.items() if not title.startswith("netconv")]
    rows = [
        [title, f"{each.peak_mib:.0f}", f"{each.ms / 1e3:.2f}", speed(each, *peers)]
        for title, each in sorted(results.items(), key=lambda item: item[1].ms)
    ]
    print_speeds([NETWORK, "peak MiB>", "seconds>"], rows, footer=False)
