"""Times a model whose size changes on every call."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from netconv.analysis.signature import check_given_shapes
from netconv.base.errors import NetconvError
from netconv.data.guessing import guess_sizes
from netconv.data.inputs import random_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.runtime.compiler.rebatching import rebatched
from netconv.runtime.session import Session
from netconv.workflows.benchmark.load import LoadMeter
from netconv.workflows.benchmark.peers import find_peers, with_peer
from netconv.workflows.benchmark.timing import Run, Timing, milliseconds_of, warn_of_load
from netconv.workflows.benchmark.workflow import BenchOptions, Workload, conditions

_SEED = 0


class _Series(NamedTuple):
    total_ms: float
    timing: Timing

    def figures(self) -> dict[str, float]:
        return {"total_ms": self.total_ms, **self.timing.figures()}


def parse_sweep(text: str) -> tuple[str, int, int]:
    match = re.fullmatch(r"(.+)=\s*(\d{1,10})\s*:\s*(\d{1,10})\s*", text)
    if not match or int(match[2]) > int(match[3]):
        raise NetconvError(f"--sweep takes a dimension and a rising range, such as length=8:128, not {text!r}.")
    return match[1], int(match[2]), int(match[3])


def benchmark_sweep(
    workload: Workload,
    options: BenchOptions,
    open_session: Callable[[Model], Session],
    dimension: str,
    least: int,
    most: int,
) -> dict[str, Any]:
    """Times each engine on the same random sizes of one dimension. The warm-up runs have sizes of their own."""
    if workload.request.is_given:
        raise NetconvError("--sweep makes random inputs of each size. Leave out --input.")
    model = workload.runnable()
    guess = guess_sizes(model, workload.request.shapes, workload.request.batch, swept=(dimension, most))
    model = rebatched(model, guess.shapes())
    check_given_shapes(model, guess.shapes(), None)
    peers = find_peers(model, options.engines, workload.onnx, workload.torch)
    sizes = np.random.default_rng(_SEED).integers(least, most, options.warmup + options.iters, endpoint=True).tolist()
    draws = [random_inputs(model, guess.with_size(dimension, size).shapes(), n) for n, size in enumerate(sizes)]
    session = open_session(model)
    time_draws = partial(_time_draws, draws, options.warmup)
    ours = time_draws(session.run)
    theirs = {peer.engine: with_peer(peer, draws[0], time_draws, sizes_vary=True) for peer in peers}
    warn_of_load(workload.name, {engine: each.timing for engine, each in {"netconv": ours, **theirs}.items()})
    return {
        **conditions(workload, session),
        "sweep": {"dimension": dimension, "least": least, "most": most},
        "warmup": options.warmup,
        "iters": options.iters,
        **ours.figures(),
        "peers": [{"engine": name, **t.figures(), "speedup": t.total_ms / ours.total_ms} for name, t in theirs.items()],
    }


def _time_draws(draws: Sequence[Mapping[str, Array]], warmup: int, run: Run) -> _Series:
    for inputs in draws[:warmup]:
        run(inputs)
    load = LoadMeter()
    times = [milliseconds_of(partial(run, inputs)) for inputs in draws[warmup:]]
    return _Series(sum(times), Timing.of(times, load.cpu_share()))
