"""The training step beside PyTorch's: its time, and the peak memory of a process that trains."""

from functools import partial

import numpy as np

from benchmarks.engines import fill_cache, measure, speed
from benchmarks.inputs import images
from benchmarks.programs import netconv_trainer, torch_trainer
from benchmarks.tables import print_speeds, times, with_progress
from tests.support.trained_models import FIVE, trainable_path

BATCH = 8
ROUNDS = 3
LAYOUTS = ("contiguous_format", "channels_last")


def row(name):
    path, random = trainable_path(name), np.random.default_rng(0)
    batches = [(inputs, random.integers(1000, size=BATCH)) for inputs in images(path, BATCH)]
    engines = [partial(netconv_trainer, path), *(partial(torch_trainer, name, layout) for layout in LAYOUTS)]
    fill_cache(engines[0], batches)
    ours, *theirs = measure(engines, batches, ROUNDS, seconds=0)
    memory = (f"{mib:.0f}" for mib in (ours.peak_mib, min(each.peak_mib for each in theirs)))
    return [name, *memory, *times(ours, min(theirs, key=lambda each: each.ms)), speed(ours, *theirs)]


def steps():
    columns = [f"batch {BATCH}", "netconv MiB>", "torch MiB>", "netconv ms>", "torch ms>"]
    print_speeds(columns, with_progress(map(row, FIVE)))
