"""One benchmark: netconv from host array to host array, then each peer in turn."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from netconv.benchmark.peers import Peer, time_peer
from netconv.benchmark.profile import profile_layers
from netconv.benchmark.timing import Timing, time_calls
from netconv.model.graph import Model
from netconv.model.types import Array
from netconv.runtime.session import Session, plan_of


def benchmark(
    model: Model,
    session: Session,
    inputs: Mapping[str, Array],
    *,
    warmup: int,
    iters: int,
    peers: Sequence[Peer] = (),
    per_layer: bool = False,
) -> dict[str, Any]:
    batch = next((len(array) for array in inputs.values() if array.ndim), 1)

    def figures(timing: Timing) -> dict[str, float]:
        return asdict(timing) | {"items_per_second": batch * 1e3 / timing.median_ms}

    device = plan_of(session, inputs).device
    session.run(inputs)  # some drivers finish compiling at the first launch, which no timing should include
    ours = time_calls(lambda: session.run(inputs), warmup, iters)
    report: dict[str, Any] = {"device": str(device), "batch": batch, "warmup": warmup, "iters": iters, **figures(ours)}
    if per_layer:
        report["layers"] = [asdict(row) for row in profile_layers(model, session, inputs, iters)]
    report["peers"] = []
    for peer in peers:
        theirs = time_peer(peer, inputs, warmup, iters)
        report["peers"].append({"engine": peer.engine, **figures(theirs), "speedup": theirs.median_ms / ours.median_ms})
    return report
