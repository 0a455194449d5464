"""The three feeds, on an MNIST network small enough for its input to matter, in inference and in training.

python -m examples.feeds
"""

import tempfile
from pathlib import Path

import numpy as np

from examples.small_cnn import in_turns, save_small_cnn

BATCH, FILES = 128, 50


def main() -> None:
    with tempfile.TemporaryDirectory() as name:
        source = save_small_cnn(Path(name, "mnist.onnx"), channels=1, size=28)
        random = np.random.default_rng(0)
        for index in range(FILES):
            np.save(Path(name, f"{index:03}.npy"), random.random((BATCH, 1, 28, 28), np.float32))
        cases = {feed: [source, "--input", name, "--feed", feed] for feed in ("resident", "host", "files")}
        reports = in_turns(cases | {f"{feed}, training": [*case, "--train"] for feed, case in cases.items()})
    print("| feed | ms per batch | read | upload | compute | download | bottleneck |")
    print("|---|---:|---:|---:|---:|---:|---|")
    for feed, report in reports.items():
        times = " | ".join(f"{ms:.3f}" if ms else "" for ms in (report["median_ms"], *report["stages_ms"].values()))
        print(f"| {feed} | {times} | {report['bottleneck']} |")


if __name__ == "__main__":
    main()
