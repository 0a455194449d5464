"""`netconv.bench`."""

import inspect
from collections.abc import Mapping, Sequence
from operator import index
from pathlib import Path
from typing import Any, get_args

from netconv.api.keywords import File, Keywords, torch_model
from netconv.base.calls import checked_call
from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.runtime.session import Session
from netconv.workflows.benchmark.decoding import benchmark_decoding
from netconv.workflows.benchmark.feeds import Feed
from netconv.workflows.benchmark.results import Benchmark
from netconv.workflows.benchmark.sweep import benchmark_sweep, parse_sweep
from netconv.workflows.benchmark.workflow import Case, Method, benchmark
from netconv.workflows.conversion.workflow import ModelLike, file_of, opened

ONE_SERIES = (
    "--sweep and --decode each time one model and batch, from host arrays. They go neither together, "
    "nor with --per-layer, --csv, --trace, --train or --feed."
)


@checked_call(model=Any)
def bench(
    model: ModelLike,
    *,
    warmup: int = 5,
    iters: int = 20,
    feed: Feed = "host",
    sweep: str | None = None,
    decode: int | None = None,
    per_layer: bool = False,
    vs: str | Sequence[str] = (),
    torch: Any = None,
    weights: File | None = None,
    onnx: File | None = None,
    **options: Any,
) -> Benchmark:
    """Times a model, alone or beside other engines, as `netconv bench` does for one model and batch.

    The other options are those of `validate`.
    """
    given = Keywords("bench", [*inspect.signature(bench).parameters][:-1], options)
    engines = (vs if isinstance(vs, str) else ",".join(vs)).replace(",", " ").split()
    method = Method(index(warmup), index(iters), feed, engines, per_layer)
    return measure(
        model, given, method, torch=torch, weights=weights, onnx=onnx, sweep=sweep, decode=decode and index(decode)
    )


def measure(
    model: ModelLike,
    given: Keywords,
    method: Method,
    *,
    torch: Any,
    weights: File | None,
    onnx: File | None,
    sweep: str | None,
    decode: int | None,
) -> Benchmark:
    """The command enters here, since only it writes a trace."""
    if method.warmup < 0 or method.iters < 1 or (decode is not None and decode < 1):
        raise NetconvError("--warmup is 0 or more, and --iters and --decode are 1 or more.")
    if method.feed not in get_args(Feed):
        raise NetconvError(f"--feed is {' or '.join(get_args(Feed))}, not {method.feed!r}.")
    if (torch is not None and "torch" not in method.engines) or (onnx and not set(method.engines) - {"torch"}):
        raise NetconvError("--torch and --onnx name the model for a peer. Add that peer with --vs.")
    module, source = torch_model(torch, weights), Path(onnx) if onnx else None
    case = Case(file_of(model) or opened(model), given.request, source, module, given.training)
    if sweep is None and not decode:
        return Benchmark.of(benchmark(case, method, given.opener()))
    if (sweep and decode) or method.per_layer or method.trace or given.training or method.feed != "host":
        raise NetconvError(ONE_SERIES)
    if not decode:
        return Benchmark.of(benchmark_sweep(case, method, given.opener(), *parse_sweep(sweep or "")))

    def open_session(model: Model, pairs: Mapping[str, str]) -> Session:
        return given.opener(state=pairs)(model)

    return Benchmark.of(benchmark_decoding(case, method, open_session, given.runtime.get("state") or "auto", decode))
