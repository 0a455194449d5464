"""Times networks with the GPU family's kernels, beside PyTorch with cuDNN, the C runner, ncnn and WebGPU.

python -m benchmarks.gpu                              # the five classifiers, in all modes
python -m benchmarks.gpu resnet50 --modes fp16 --batch 1 16 [--tune SECONDS] [--json]

Each network, batch size and mode is a job with a process of its own. Jobs export, convert, build and validate side by
side. Then each is timed while the others are idle. A time is the median of rounds in which the engines take turns.
"""

import argparse
import itertools
import json
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.gpu_job import job_steps
from benchmarks.gpu_kit import KIT, default_networks
from benchmarks.workers import run_side_by_side
from netconv.base.cores import usable_cores
from netconv.cli.output import print_markdown

MODES = ("fp32", "fp16", "train")
RESIDENT = ("netconv", "PyTorch", "PyTorch TF32")
WITH_COPIES = ("netconv", "C runner", "PyTorch", "ncnn", "WebGPU")
LEGEND = (
    "Times are in ms. Those with * include copying the input to the device and the output back. The others do not.\n"
    "The share is of PyTorch's speed without copies and without TF32."
)


def measure(options):
    """Yields each job's figures as soon as it has them."""
    shared = {key: getattr(options, key) for key in ("device", "iters", "rounds", "tune", "timeout")}
    shared["peers"] = str(options.peers.resolve())
    cases = list(itertools.product(options.networks, options.batch, options.modes))
    for start in range(0, len(cases), options.jobs):
        with tempfile.TemporaryDirectory() as root:
            jobs = [
                shared | {"network": network, "batch": batch, "mode": mode, "folder": tempfile.mkdtemp(dir=root)}
                for network, batch, mode in cases[start : start + options.jobs]
            ]
            for job, figures in run_side_by_side(job_steps, jobs, options.timeout):
                yield {key: job[key] for key in ("network", "batch", "mode")} | figures


def name_of(result):
    return f"{result['network']}, batch {result['batch']}, {result['mode']}"


def print_table(results):
    def times(result, kind, engines):
        known = result.get(kind, {})
        return [f"{known[engine]:.2f}" if engine in known else "-" for engine in engines]

    def row(result):
        resident = result.get("resident_ms", {})
        share = f"{resident['PyTorch'] / resident['netconv']:.0%}" if "PyTorch" in resident else "-"
        agrees = "FAILED" if "failed" in result else {True: "yes", False: "NO", None: "-"}[result["agrees"]]
        mode = f"{result['mode']}, tuned" if result.get("tuned") else result["mode"]
        figures = *times(result, "resident_ms", RESIDENT), share, *times(result, "with_copies_ms", with_copies)
        return [result["network"], result["batch"], mode, *figures, agrees]

    with_copies = [engine for engine in WITH_COPIES if any(engine in r.get("with_copies_ms", ()) for r in results)]
    columns = [*(f"{engine}>" for engine in RESIDENT), "share>", *(f"{engine}*>" for engine in with_copies)]
    print_markdown(["network", "batch>", "mode", *columns, "agrees"], map(row, results))
    print(LEGEND, *dict.fromkeys(note for result in results for note in notes(result)), sep="\n")


def notes(result):
    yield from (f"{engine}: {description}" for engine, description in result.get("engines", {}).items())
    for engine, outcome in result.get("left_out", {}).items():
        if "skipped" in outcome:
            yield f"{engine} is skipped, since {outcome['skipped']}."
        else:
            yield f"{name_of(result)}: {engine} {failure(outcome)}"
    if "failed" in result:
        yield f"{name_of(result)} {failure(result)}"


def failure(outcome):
    return " ".join([f"failed, as {outcome['failed']}.", *outcome.get("messages", [])[-1:]])


def positive(text):
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is less than 1")
    return number


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", default=default_networks())
    parser.add_argument("--batch", type=positive, nargs="+", default=[16])
    parser.add_argument("--modes", nargs="+", choices=MODES, default=MODES)
    parser.add_argument("--tune", type=float, default=0, metavar="SECONDS", help="for each job, one at a time")
    parser.add_argument("--device", default="gpu", help="as for netconv; a CPU rehearses the script")
    parser.add_argument("--rounds", type=positive, default=5)
    parser.add_argument("--iters", type=positive, default=30, help="the timed runs in each round")
    parser.add_argument("--jobs", type=positive, default=usable_cores(), help="how many are in memory at once")
    parser.add_argument("--timeout", type=float, default=300, metavar="SECONDS", help="to prepare, tune or time a job")
    parser.add_argument("--peers", type=Path, default=KIT / "peers", help="a folder with the peers' packages")
    parser.add_argument("--output", type=Path, help="a file for all figures, which is written after each job")
    parser.add_argument("--json", action="store_true", help="print all figures in the place of the table")
    options = parser.parse_args()
    started = time.monotonic()
    results = []
    for result in measure(options):
        results.append(result)
        if options.output:
            options.output.write_text(json.dumps(results, indent=1))
        print(f"{name_of(result)} ended after {time.monotonic() - started:.0f} s.", file=sys.stderr)
    if options.json:
        print(json.dumps(results))
    else:
        print_table(results)
    sys.exit(any("failed" in result or result["agrees"] is False for result in results))


if __name__ == "__main__":
    main()
