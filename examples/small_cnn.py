"""Builds small classifiers for the other examples: two convolutions with pools, then two dense layers."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import onnx.parser


def save_small_cnn(path: Path, channels: int, size: int, *, separable: bool = False) -> Path:
    second = "[conv2] b = Conv<pads=[1,1,1,1]>(pooled, dense)"
    if separable:
        second = "[conv2_depthwise] d = Conv<pads=[1,1,1,1], group=16>(pooled, depth) [conv2] b = Conv(d, point)"
    model = onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 17]>
        small_cnn (float[batch,{channels},{size},{size}] image) => (float[batch,10] scores) {{
            [conv1] a = Conv<pads=[1,1,1,1]>(image, first)
            [relu1] a_positive = Relu(a)
            [pool1] pooled = MaxPool<kernel_shape=[2,2], strides=[2,2]>(a_positive)
            {second}
            [relu2] b_positive = Relu(b)
            [pool2] features = MaxPool<kernel_shape=[2,2], strides=[2,2]>(b_positive)
            [flatten] flat = Flatten(features)
            [fc1] c = Gemm<transB=1>(flat, hidden)
            [relu3] c_positive = Relu(c)
            [fc2] scores = Gemm<transB=1>(c_positive, classes)
        }}""")
    shapes = {"first": (16, channels, 3, 3), "hidden": (512, 16 * (size // 4) ** 2), "classes": (10, 512)}
    shapes |= {"depth": (16, 1, 3, 3), "point": (16, 16, 1, 1)} if separable else {"dense": (16, 16, 3, 3)}
    random = np.random.default_rng(0)
    for name, shape in shapes.items():
        values = random.normal(0, (2 / np.prod(shape[1:])) ** 0.5, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, path)
    return path


def netconv(*arguments: object) -> dict:
    command = [sys.executable, "-m", "netconv", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def in_turns(cases: dict[str, list], rounds: int = 5) -> dict[str, dict]:
    """Each case's median benchmark. At under a millisecond, a single one shows what else the machine does."""
    flags = ["--warmup", 100, "--iters", 500]
    reports = [{name: netconv("bench", *case, *flags) for name, case in cases.items()} for _ in range(rounds)]
    ranked = {name: sorted((turn[name] for turn in reports), key=lambda report: report["median_ms"]) for name in cases}
    return {name: reports[rounds // 2] for name, reports in ranked.items()}
