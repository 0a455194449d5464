"""Time by layer. Every layer of the source has a row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from netconv.model.graph import Model
from netconv.model.types import Array, Shape
from netconv.runtime.opencl import device_faults
from netconv.runtime.session import Session, plan_of
from netconv.summary import removed_layers


@dataclass(frozen=True)
class LayerProfile:
    name: str
    status: str
    type: str
    reason: str = ""
    kernel: str = ""
    device_ms: float = 0.0
    host_ms: float = 0.0
    global_size: Shape | None = None  # both of the layer's slowest launch
    local_size: Shape | None = None


def profile_layers(model: Model, session: Session, inputs: Mapping[str, Array], iters: int) -> list[LayerProfile]:
    session.run(inputs)
    plan = plan_of(session, inputs)
    with device_faults("profiling the model"):
        runs = [[(each.device_ms, each.host_ms) for each in plan.profile()] for _ in range(iters)]
    medians: Iterator[Array] = iter(np.median(runs, axis=0))
    rows = []
    for layer in plan.schedule.layers:
        if layer.launches:
            times = np.array([next(medians) for _ in layer.launches])
            slowest = layer.launches[int(times[:, 0].argmax())]
            device_ms, host_ms = times.sum(axis=0).tolist()
            measured = (layer.kernel, device_ms, host_ms, slowest.global_size, slowest.local_size)
            rows.append(LayerProfile(layer.name, layer.status, layer.type, layer.reason, *measured))
        else:
            rows.append(LayerProfile(layer.name, layer.status, layer.type, layer.reason))
    rows += [LayerProfile(gone.name, gone.status, gone.type, gone.reason) for gone in removed_layers(model)]
    positions = {name: position for position, name in enumerate(model.source_layers)}
    return sorted(rows, key=lambda row: positions.get(row.name, len(positions)))
