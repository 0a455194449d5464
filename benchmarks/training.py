"""The training step beside PyTorch's: its time, and the peak memory of a process that trains."""

import statistics
import subprocess
import sys

from benchmarks.conversion import MEASURE
from examples.small_cnn import netconv
from netconv.cli.output import print_markdown
from tests.support.trained_models import FIVE, trainable_path

# A whole process that takes three steps at batch 8.
TRAIN = """import sys, numpy as np
x, labels = np.random.default_rng(0).standard_normal((8, 3, 224, 224), np.float32), np.arange(8)
if sys.argv[1].endswith(".onnx"):
    import netconv
    trainer = netconv.Trainer(sys.argv[1])
    for _ in range(3):
        trainer.step({"x": x}, labels)
else:
    import torch, torchvision
    module = torchvision.models.get_model(sys.argv[1])
    optimizer = torch.optim.SGD(module.parameters())
    for _ in range(3):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(module(torch.tensor(x)), torch.tensor(labels)).backward()
        optimizer.step()
"""


def figures(name, batch):
    flags = ["--batch", batch, "--warmup", 1, "--iters", 3, "--vs", "torch", "--torch", f"torchvision.models:{name}"]
    report = netconv("bench", trainable_path(name), "--train", *flags)
    (peer,) = report["peers"]
    return report["median_ms"], peer["median_ms"], peer["speedup"]


def steps(batch, count):
    rounds = {name: [figures(name, batch) for _ in range(count)] for name in FIVE}
    results = {name: [*map(statistics.median, zip(*rows, strict=True))] for name, rows in rounds.items()}
    rows = [[name, f"{ours:.0f}", f"{theirs:.0f}", f"{ratio:.0%}"] for name, (ours, theirs, ratio) in results.items()]
    rows.append(["geometric mean", "", "", f"{statistics.geometric_mean(row[2] for row in results.values()):.0%}"])
    print_markdown([f"batch {batch}", "netconv ms>", "torch ms>", "vs torch>"], rows)


def memory():
    def peak(model):
        return int(subprocess.check_output([sys.executable, "-c", MEASURE, sys.executable, "-c", TRAIN, model]))

    rows = []
    for name in FIVE:
        *_, ours, theirs = map(peak, (trainable_path(name), trainable_path(name), name))  # the first fills the cache
        rows.append([name, ours, theirs, f"{ours / theirs:.2f}"])
    print_markdown(["model", "netconv MiB>", "torch MiB>", "ratio>"], rows)
