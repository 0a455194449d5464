"""Times the steps of a model with state, such as a decoder with its cache."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from netconv.analysis.signature import open_shapes
from netconv.analysis.states import growing_axis, state_pairs
from netconv.data.inputs import gather_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Shape
from netconv.runtime.inspection.inspector import inspecting
from netconv.runtime.inspection.peaks import measure_peaks
from netconv.runtime.session import Session
from netconv.workflows.benchmark.peers import find_peers, with_peer
from netconv.workflows.benchmark.steps import Decoded, Steps
from netconv.workflows.benchmark.timing import Run, Timing, warn_of_load
from netconv.workflows.benchmark.workflow import BenchOptions, Workload, conditions

_LAST_STEPS = 9

OpenSession = Callable[[Model, Mapping[str, str]], Session]


def benchmark_decoding(
    workload: Workload, options: BenchOptions, open_session: OpenSession, state: Mapping[str, str] | str, count: int
) -> dict[str, Any]:
    """Times netconv with its state on the device, and then netconv and each peer with the state passed as arrays."""
    model = workload.runnable()
    pairs = state_pairs(model, state)
    request = workload.request
    if not request.is_given:
        request = replace(request, shapes={**_empty_caches(model, pairs, workload), **request.shapes})
    model, inputs = gather_inputs(model, request)
    peers = find_peers(model, options.engines, workload.onnx, workload.torch)
    steps = Steps.of(model, inputs, pairs, is_random=not request.is_given)
    decode = partial(_decode, steps, options.warmup, count)
    session = open_session(model, pairs)
    ours = decode(session.run)
    report = {
        **conditions(workload, session),
        "decode": count,
        "warmup": options.warmup,
        "state": pairs,
        **_figures(ours),
    }
    as_arrays = None
    if not workload.plan:  # which always keeps its state, and does not count its bytes
        report |= _traffic(session, ours)
        del session
        as_arrays = decode(open_session(model, {}).run)
        report["as_arrays"] = _figures(as_arrays) | {"same_tokens": as_arrays.tokens == ours.tokens}
    report["peers"] = []
    timings = {"netconv": ours.timing}
    for peer in peers:
        theirs = with_peer(peer, inputs, decode, sizes_vary=True)
        timings[peer.engine] = theirs.timing
        ratios = {"speedup": _speedup(ours, theirs), "speedup_as_arrays": as_arrays and _speedup(as_arrays, theirs)}
        report["peers"].append(
            {"engine": peer.engine, **_figures(theirs), "same_tokens": theirs.tokens == ours.tokens, **ratios}
        )
    warn_of_load(workload.name, timings)
    return report | {"tokens": ours.tokens}


def _empty_caches(model: Model, pairs: Mapping[str, str], workload: Workload) -> dict[str, Shape]:
    """Gives the size 0 to each axis that grows. If a branch hides the appending layer, names identify the axis."""
    shapes = open_shapes(model, workload.request.shapes, workload.request.batch)
    return {
        dim: (0,)
        for tensor in model.graph.inputs
        for axis, dim in enumerate(shapes[tensor.name] if tensor.name in pairs else ())
        if isinstance(dim, str) and (axis == growing_axis(tensor) or ("past" in tensor.name and "past" in dim))
    }


def _decode(steps: Steps, warmup: int, count: int, run: Run) -> Decoded:
    if warmup:
        steps.decode(run, warmup)
    return steps.decode(run, count)


def _figures(decoded: Decoded) -> dict[str, Any]:
    rate = 1e3 * len(decoded.step_ms) / sum(decoded.step_ms)
    return {"prompt_ms": decoded.prompt_ms, "steps_per_second": rate, **decoded.timing.figures()}


def _speedup(ours: Decoded, theirs: Decoded) -> float:
    return sum(theirs.step_ms) / sum(ours.step_ms)


def _traffic(session: Session, decoded: Decoded) -> dict[str, float]:
    """Compares the bandwidth of the last step, by the bytes that it must read and write, with the device's peak."""
    with inspecting(session) as inspector:
        layers = schedule.layers if (schedule := inspector.last_schedule()) else ()
        moved = sum(problem.bytes_moved * problem.iterations for layer in layers for problem in layer.work.problems)
        peak = measure_peaks(inspector.device).gigabytes_per_second
    rate = moved / Timing.of(decoded.step_ms[-_LAST_STEPS:]).median_ms / 1e6
    return {"gigabytes_per_second": rate, "roof_gigabytes_per_second": peak, "roof_share": rate / peak}
