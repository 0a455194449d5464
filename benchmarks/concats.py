"""How the time to convert and to plan grows with the size of a model full of Concats."""

import argparse
import gc
import statistics
import tempfile
import time
from pathlib import Path

import onnx

import netconv
from netconv.cli.output import print_markdown
from tests.support.concat_models import SHAPES
from tests.support.graphs import random_feeds

SMALL, LARGE = 400, 4000


def seconds(source, options, folder):
    """To convert, save and load; and to make a session and run it once."""
    path, feeds = folder / "source.onnx", random_feeds(source)
    onnx.save(source, path)
    gc.collect()
    started = time.perf_counter()
    netconv.save(netconv.convert(path, **options), folder / "converted.json")
    model = netconv.load(folder / "converted.json")
    converted = time.perf_counter()
    netconv.Session(model).run(feeds)
    return converted - started, time.perf_counter() - converted


def measured_cells(build, options, rounds):
    sources = build(SMALL), build(LARGE)
    with tempfile.TemporaryDirectory() as folder:
        # The sizes take turns. The first round builds the programs, and does not count.
        _, *runs = ([seconds(source, options, Path(folder)) for source in sources] for _ in range(rounds + 1))
    for stage in range(2):
        small, large = (statistics.median(run[size][stage] for run in runs) for size in range(2))
        yield from (f"{small:.2f}", f"{large:.2f}", f"{large / small:.1f}")


def growth_table(rounds=3, names=("chain", "fan")):
    cases = {name: (build, {}) for name, build in SHAPES.items()}
    for name in ("chain", "fan"):
        cases[f"{name}, not in place"] = SHAPES[name], {"disable_pass": ["concat-in-place"]}
    rows = [[name, *measured_cells(*cases[name], rounds)] for name in names or cases]
    columns = [(f"{stage} {SMALL:,} s>", f"{stage} {LARGE:,} s>", "ratio>") for stage in ("convert", "plan")]
    print_markdown(["model", *columns[0], *columns[1]], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("names", nargs="*", help="The models to measure. The default is all of them.")
    arguments = parser.parse_args()
    growth_table(arguments.rounds, arguments.names)


if __name__ == "__main__":
    main()
