"""The time and memory of conversions, as whole processes."""

import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx

from netconv.cli.output import print_markdown
from netconv.formats.protos.parsing import refer_to_file
from tests.support.graphs import make_model
from tests.support.public_models import model_path

ROUNDS = 5
# OpenVINO's `ovc`, kept from reporting to its maker.
OVC = "import sys; sys.modules['openvino_telemetry'] = None; from openvino.tools.ovc.main import main; sys.exit(main())"
# A child's peak starts at its parent's, so a small process stands between.
MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss >> 10)"""


def in_turns(commands, rounds=ROUNDS):
    """Seconds and peak MiB of each command's median run. They take turns, each in an empty folder."""

    def run(command):
        os.sync()
        with tempfile.TemporaryDirectory() as folder:
            started = time.perf_counter()
            peak = subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, *command], cwd=folder)
            return time.perf_counter() - started, int(peak)

    turns = [[run(command) for command in commands] for _ in range(rounds)]
    return [sorted(runs)[rounds // 2] for runs in zip(*turns, strict=True)]


def converting(source):
    return ["-m", "netconv", "convert", source, "-o", "m.json"]


def beside_ovc():
    for package in ("netconv", "kernels", "passes", "runtime"):  # as pip does when it installs
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    rows = []
    for name in ("vgg16", "resnet50"):
        (seconds, peak), (their_seconds, their_peak) = in_turns(
            [converting(model_path(name)), ["-c", OVC, model_path(name)]]
        )
        times = (f"{figure:.2f}" for figure in (seconds, their_seconds, seconds / their_seconds))
        rows.append([name, *times, peak, their_peak, f"{peak / their_peak:.2f}"])
    print_markdown(["model", "netconv s>", "ovc s>", "ratio>", "netconv MiB>", "ovc MiB>", "ratio>"], rows)


def residual_blocks(nodes):
    """Conv, BatchNorm, Add and Relu, with weights of their own."""
    body, weights = [], {}
    for i in range(nodes // 4):
        body += [f"c{i} = Conv(t{i}, w{i}) n{i} = BatchNormalization(c{i}, g{i}, g{i}, g{i}, g{i})"]
        body += [f"a{i} = Add(n{i}, t{i}) t{i + 1} = Relu(a{i})"]
        weights |= {f"w{i}": (4, 4, 1, 1), f"g{i}": np.full(4, 0.5, np.float32)}
    return make_model(f"(float[1,4,8,8] t0) => (float[] t{nodes // 4})", " ".join(body), **weights)


def save_three_gigabytes(path):
    side, layers = 8192, 12
    body = " ".join(f"t{i + 1} = MatMul(t{i}, w{i})" for i in range(layers))
    model = make_model(f"(float[1,{side}] t0) => (float[] t{layers})", body)
    values = np.random.default_rng(0).standard_normal((side, side), np.float32) / np.float32(side**0.5)
    with path.with_suffix(".data").open("wb") as file:
        for i in range(layers):
            tensor = model.graph.initializer.add(name=f"w{i}", data_type=onnx.TensorProto.FLOAT, dims=values.shape)
            refer_to_file(tensor, path.with_suffix(".data").name, file.tell(), file.write(values.data))
    onnx.save(model, path)


def large_models():
    with tempfile.TemporaryDirectory() as folder:
        small, large, heavy = (Path(folder, f"{name}.onnx") for name in ("small", "large", "heavy"))
        onnx.save(residual_blocks(2000), small)
        onnx.save(residual_blocks(20_000), large)
        save_three_gigabytes(heavy)
        figures = in_turns([converting(small), converting(large)]) + in_turns([converting(heavy)], rounds=1)
    names = "2,000 nodes", "20,000 nodes", "3 GiB of external data"
    rows = [[name, f"{seconds:.1f}", peak] for name, (seconds, peak) in zip(names, figures, strict=True)]
    print_markdown(["model", "s>", "MiB>"], rows)
