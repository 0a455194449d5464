"""Detectors, voices and other whole models, with a different input on each call."""

import statistics
import time

import onnxruntime

import netconv
from netconv.base.cores import usable_cores
from netconv.cli.output import print_markdown
from tests.support.real_inputs import WHOLE_MODELS, real_inputs
from tests.support.shipped_models import shipped_path

ROUNDS = 5
LEAST_SECONDS = 1.5


def mean_ms(run, inputs, seconds=LEAST_SECONDS):
    """The first call is not timed: the other engine's threads are still spinning then."""
    run(inputs[-1])
    started, calls = time.perf_counter(), 0
    while time.perf_counter() - started < seconds:
        for feeds in inputs:
            run(feeds)
        calls += len(inputs)
    return 1e3 * (time.perf_counter() - started) / calls


def figures(name):
    options, inputs = onnxruntime.SessionOptions(), real_inputs(name)
    options.intra_op_num_threads, options.log_severity_level = usable_cores(), 4
    peer = onnxruntime.InferenceSession(shipped_path(name), options)
    engines = netconv.Session(netconv.convert(shipped_path(name))).run, lambda feeds: peer.run(None, feeds)
    _, *rounds = ([mean_ms(run, inputs) for run in engines] for _ in range(1 + ROUNDS))
    return [statistics.median(column) for column in zip(*((*pair, pair[1] / pair[0]) for pair in rounds), strict=True)]


def beside_onnxruntime():
    results = {name: figures(name) for name in WHOLE_MODELS}
    rows = [[name, f"{ours:.1f}", f"{theirs:.1f}", f"{ratio:.0%}"] for name, (ours, theirs, ratio) in results.items()]
    mean = statistics.geometric_mean(ratio for *_, ratio in results.values())
    columns = ["model", "netconv ms>", "onnxruntime ms>", "vs onnxruntime>"]
    print_markdown(columns, [*rows, ["geometric mean", "", "", f"{mean:.0%}"]])
