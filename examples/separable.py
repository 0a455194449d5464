"""What a separable convolution saves, in a CIFAR network at batch 32, in inference and in a training step with RMSProp.

python -m examples.separable
"""

import tempfile
from pathlib import Path

from examples.small_cnn import in_turns, netconv, save_small_cnn


def main() -> None:
    cases = {}
    with tempfile.TemporaryDirectory() as folder:
        for name in ("dense", "separable"):
            source = save_small_cnn(Path(folder, f"{name}.onnx"), channels=3, size=32, separable=name == "separable")
            # The layer is timed with its pool apart, since a fused pool's time cannot be told from its own.
            netconv("convert", source, "--disable-fusing", "pool2")
            cases[f"{name} layer"] = [source.with_suffix(".json"), "--batch", 32, "--per-layer"]
            cases[f"{name} network"] = [source, "--batch", 32]
            cases[f"{name} step"] = [source, "--batch", 32, "--train", "--optimizer", "rmsprop"]
            cases[f"{name} layer's forward and backward"] = [*cases[f"{name} step"], "--per-layer"]
        reports = in_turns(cases)
    print("| | dense ms | separable ms | ratio |\n|---|---:|---:|---:|")
    for part in ("layer", "network", "layer's forward and backward", "step"):
        dense, separable = (milliseconds(reports[f"{name} {part}"]) for name in ("dense", "separable"))
        print(f"| {part} | {dense:.3f} | {separable:.3f} | {separable / dense:.2f} |")


def milliseconds(report: dict) -> float:
    if "layers" not in report:
        return report["median_ms"]
    return sum(layer["device_ms"] for layer in report["layers"] if layer["name"].startswith("conv2"))


if __name__ == "__main__":
    main()
