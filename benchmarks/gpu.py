"""Checks a GPU's kernels, tunes five networks on it, and times them beside PyTorch with cuDNN, in 10 minutes.

Both engines work on data that is already on the device, and each run ends when the device is idle.
"""

import argparse
import statistics
import sys
import time

import torch
import torchvision

import netconv
from benchmarks.networks import FIVE, fresh_cache
from netconv.benchmark.feeds import time_feed
from netconv.benchmark.timing import time_calls
from netconv.cli.output import print_markdown
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.runtime.device.devices import find_device
from netconv.runtime.execution.roofs import measure_roofs
from netconv.runtime.planning.tuning_cache import save_winners
from netconv.runtime.session import locked_engine
from netconv.tuning.search import search_kernels
from netconv.validation.device_check import CASES, check_kernels
from tests.support.public_models import model_path

TUNING_SHARE = 0.5  # of the time that is left for a case; the rest builds, validates and times


def torch_ms(name, batch, iters):
    """With TF32 off, then on."""
    where = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    module, x = torchvision.models.get_model(name).eval().to(where), torch.randn(batch, 3, 224, 224, device=where)

    def run():
        module(x)
        torch.get_device_module(where).synchronize()

    torch.backends.cudnn.benchmark = True
    for allowed in (False, True):
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = allowed
        with torch.inference_mode():
            milliseconds = time_calls(run, 5, iters).median_ms
        yield milliseconds


def netconv_ms(model, batch, device, seconds, iters):
    """Untuned, then tuned and validated."""

    def open_session(model):
        return netconv.Session(model, device=device.index, kernel_family="gpu")

    request = InputRequest(batch=batch)
    model, inputs = gather_inputs(model, request)
    session = open_session(model)
    yield time_feed(session, inputs, "resident", None, 5, iters)[0].median_ms
    with locked_engine(session) as engine:
        save_winners(device.identity, search_kernels(engine, inputs, seconds, lambda share: None).winners)
    session = open_session(model)
    if not netconv.validate(model, device=device.index, kernel_family="gpu", tolerance=1e-4).passed:
        sys.exit(f"{model.source.path.stem} at batch {batch} disagrees with its source.")
    yield time_feed(session, inputs, "resident", None, 5, iters)[0].median_ms


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="gpu", help="as for netconv; a CPU rehearses the script")
    parser.add_argument("--networks", nargs="+", default=FIVE)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 8, 16])
    parser.add_argument("--minutes", type=float, default=9)
    parser.add_argument("--iters", type=int, default=30)
    options = parser.parse_args()
    deadline, device = time.monotonic() + 60 * options.minutes, find_device(options.device)
    if failures := [result for case in CASES for result in check_kernels(device, case) if result.problem]:
        sys.exit("\n".join(map(str, failures)))
    rows, left = [], len(options.networks) * len(options.batches)
    for name in options.networks:
        model = netconv.convert(model_path(name))
        for batch in options.batches:
            seconds = max(0.1, TUNING_SHARE * (deadline - time.monotonic()) / (left - len(rows)))
            ours = netconv_ms(model, batch, device, seconds, options.iters)
            rows.append([name, batch, *ours, *torch_ms(name, batch, options.iters)])
            print(*rows[-1], file=sys.stderr)
    report(device, rows)


def report(device, rows):
    roofs, peer = measure_roofs(device), torch.cuda.get_device_name() if torch.cuda.is_available() else "the CPU"
    print(f"{device}: {roofs.gflops:,.0f} GFLOP/s and {roofs.gigabytes_per_second:,.0f} GB/s measured.")
    print(f"PyTorch {torch.__version__} on {peer}.\n")
    table, speeds = [], {}
    for name, batch, untuned, tuned, *theirs in rows:
        speeds.setdefault(batch, []).append([ms / tuned for ms in theirs])
        times = (f"{ms:.2f}" for ms in (untuned, tuned, *theirs))
        table.append([name, batch, *times, *(f"{speed:.0%}" for speed in speeds[batch][-1])])
    for batch, pairs in speeds.items():
        means = (f"{statistics.geometric_mean(column):.0%}" for column in zip(*pairs, strict=True))
        table.append(["geometric mean", batch, *[""] * 4, *means])
    times = ["untuned ms>", "tuned ms>", "PyTorch ms>", "with TF32 ms>"]
    print_markdown(["model", "batch>", *times, "vs PyTorch>", "vs TF32>"], table)


if __name__ == "__main__":
    with fresh_cache():
        main()
