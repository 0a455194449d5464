"""What a separable convolution saves, in a CIFAR network at batch 32.

python -m examples.separable
"""

import tempfile
from pathlib import Path

from examples.small_cnn import netconv, save_small_cnn


def measure(folder: Path, name: str) -> tuple[float, float]:
    """Milliseconds of the second convolution, and of the network."""
    source = save_small_cnn(folder / f"{name}.onnx", channels=3, size=32, separable=name == "separable")
    timing = ["--batch", 32, "--warmup", 100, "--iters", 1000]
    network = netconv("bench", source, *timing)["median_ms"]
    # The layer is timed with its pool apart, since a fused pool's time cannot be told from its own.
    netconv("convert", source, "--disable-fusing", "pool2")
    layers = netconv("bench", source.with_suffix(".json"), *timing, "--per-layer")["layers"]
    return sum(layer["device_ms"] for layer in layers if layer["name"].startswith("conv2")), network


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        dense, separable = (measure(Path(folder), name) for name in ("dense", "separable"))
    print("| | dense ms | separable ms | ratio |\n|---|---:|---:|---:|")
    for title, before, after in zip(("second convolution", "network"), dense, separable, strict=True):
        print(f"| {title} | {before:.3f} | {after:.3f} | {after / before:.2f} |")


if __name__ == "__main__":
    main()
