"""Prints the table of docs/benchmarks.md: netconv beside ONNX Runtime, on every device."""

import json
import statistics
import subprocess
import sys
from pathlib import Path

import torch
import torchvision

from tests.support.torch_models import calibrated, export

NETWORKS = ("alexnet", "resnet18", "resnet50", "vgg16", "mobilenet_v2")
FOLDER = Path("build/models")


def netconv(*arguments: object) -> dict:
    command = [sys.executable, "-m", "netconv", *map(str, arguments), "--json"]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


def exported(name: str) -> Path:
    path = FOLDER / f"{name}.onnx"
    if not path.exists():
        FOLDER.mkdir(parents=True, exist_ok=True)
        example = torch.randn(2, 3, 224, 224)
        export(calibrated(torchvision.models.get_model(name), example), example, path)
    return path


if __name__ == "__main__":
    paths = [exported(name) for name in NETWORKS]
    for device in netconv("devices")["devices"]:
        print(f"\n{device['name']} ({device['platform']})\n\n| network | netconv ms | ONNX Runtime ms | time ratio |")
        print("|---|---:|---:|---:|")
        ratios = []
        for path in paths:
            report = netconv("bench", path, "--vs", "onnxruntime", "--device", device["index"])
            ours, theirs = report["median_ms"], report["peers"][0]["median_ms"]
            ratios.append(ours / theirs)
            print(f"| {path.stem} | {ours:.1f} | {theirs:.1f} | {ratios[-1]:.2f} |")
        print(f"| geometric mean | | | {statistics.geometric_mean(ratios):.2f} |")
