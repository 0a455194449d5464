"""RapidOCR as it is published, on ONNX Runtime and after `netconv.onnxruntime.install()`."""

import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from netconv.cli.output import print_markdown
from tests.support.libraries import command, environment, result_of

ENGINES = ("netconv", "onnxruntime")
WARM_ROUNDS, START_ROUNDS = 3, 7


def warm_seconds(engine, folder):
    """For one picture, once the process has read all four."""
    return result_of("rapidocr", engine, "time", folder)["seconds"]


def start_seconds(engine, folder):
    """From starting the process to its end, after one picture."""
    arguments = command("rapidocr", engine, "first", folder)
    started = time.perf_counter()
    subprocess.run(arguments, env=environment(), check=True)
    return time.perf_counter() - started


def row(title, measure, count, folder):
    rounds = [[measure(engine, folder) for engine in ENGINES] for _ in range(count)]
    medians = (statistics.median(column) for column in zip(*rounds, strict=True))
    return [title, *(f"{each:.2f}" for each in medians), f"{statistics.median(a / b for a, b in rounds):.2f}"]


def rapidocr():
    with tempfile.TemporaryDirectory() as name:
        warm_seconds("netconv", folder := Path(name))  # the first process, which fills the cache
        rows = [
            row("a picture, once warm", warm_seconds, WARM_ROUNDS, folder),
            row("a second process, to its first answer", start_seconds, START_ROUNDS, folder),
        ]
    print_markdown(["RapidOCR", "netconv s>", "onnxruntime s>", "netconv's time over onnxruntime's>"], rows)


if __name__ == "__main__":
    rapidocr()
