"""Times the steps of a model with state, such as a decoder with its cache."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from netconv.analysis.signature import open_shapes
from netconv.analysis.states import growing_axis, state_pairs
from netconv.data.inputs import gather_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Shape
from netconv.runtime.execution.peaks import measure_peaks
from netconv.runtime.session import Session, locked_engine
from netconv.workflows.benchmark.peers import find_peers, with_peer
from netconv.workflows.benchmark.steps import Played, Steps
from netconv.workflows.benchmark.timing import Run, Timing
from netconv.workflows.benchmark.workflow import BenchOptions, Workload, conditions

_LAST_STEPS = 9

OpenSession = Callable[[Model, Mapping[str, str]], Session]


def benchmark_decoding(
    workload: Workload, options: BenchOptions, open_session: OpenSession, state: Mapping[str, str] | str, count: int
) -> dict[str, Any]:
    """netconv runs with its state on the device, and then, like the peers, with the state passed as arrays."""
    model = workload.runnable()
    pairs, request = state_pairs(model, state), workload.request
    if not request.is_given:
        request = replace(request, shapes={**_empty_caches(model, pairs, workload), **request.shapes})
    model, inputs = gather_inputs(model, request)
    peers = find_peers(model, options.engines, workload.onnx, workload.torch)
    steps = Steps.of(model, inputs, pairs, is_random=not request.is_given)
    play, session = partial(_play, steps, options.warmup, count), open_session(model, pairs)
    ours = play(session.run)
    report = {
        **conditions(workload, session),
        "decode": count,
        "warmup": options.warmup,
        "state": pairs,
        **_figures(ours),
    }
    report |= _traffic(session, ours)
    del session
    as_arrays = play(open_session(model, {}).run)
    report["as_arrays"] = _figures(as_arrays) | {"same_tokens": as_arrays.tokens == ours.tokens}
    report["peers"] = []
    for peer in peers:
        theirs = with_peer(peer, inputs, play, sizes_vary=True)
        ratios = {"speedup": _speedup(ours, theirs), "speedup_as_arrays": _speedup(as_arrays, theirs)}
        report["peers"].append(
            {"engine": peer.engine, **_figures(theirs), "same_tokens": theirs.tokens == ours.tokens, **ratios}
        )
    return report | {"tokens": ours.tokens}


def _empty_caches(model: Model, pairs: Mapping[str, str], workload: Workload) -> dict[str, Shape]:
    """Sizes of 0 for the axes that grow. Where a branch hides the layer that appends, the input's name tells."""
    shapes = open_shapes(model, workload.request.shapes, workload.request.batch)
    return {
        dim: (0,)
        for tensor in model.graph.inputs
        for axis, dim in enumerate(shapes[tensor.name] if tensor.name in pairs else ())
        if isinstance(dim, str) and (axis == growing_axis(tensor) or ("past" in tensor.name and "past" in dim))
    }


def _play(steps: Steps, warmup: int, count: int, run: Run) -> Played:
    if warmup:
        steps.play(run, warmup)
    return steps.play(run, count)


def _figures(played: Played) -> dict[str, Any]:
    rate = 1e3 * len(played.step_ms) / sum(played.step_ms)
    return {"prompt_ms": played.prompt_ms, "steps_per_second": rate, **asdict(Timing.of(played.step_ms))}


def _speedup(ours: Played, theirs: Played) -> float:
    return sum(theirs.step_ms) / sum(ours.step_ms)


def _traffic(session: Session, played: Played) -> dict[str, float]:
    """What the last step must read and write at least, against the time that it took and the device's copy rate."""
    with locked_engine(session) as engine:
        layers = engine.last_run.schedule.layers if engine.last_run else ()
        moved = sum(problem.bytes_moved * problem.iterations for layer in layers for problem in layer.work.problems)
        roof = measure_peaks(engine.device).gigabytes_per_second
    rate = moved / Timing.of(played.step_ms[-_LAST_STEPS:]).median_ms / 1e6
    return {"gigabytes_per_second": rate, "roof_gigabytes_per_second": roof, "roof_share": rate / roof}
