"""Time by layer. Every layer of the source has a row."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from netconv.model.graph import Model
from netconv.model.types import Array, Shape
from netconv.runtime.opencl import device_faults
from netconv.runtime.plan import Plan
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


def task_times(plan: Plan, iters: int) -> dict[int, Array]:
    """By the id of each task: the median device and host milliseconds of its launches, a row for each."""
    runs = [[(each.device_ms, each.host_ms) for each in plan.profile()] for _ in range(iters)]
    medians: Iterator[Array] = iter(np.median(runs, axis=0))
    return {id(task): np.array([next(medians) for _ in task.launches]) for task in plan.schedule.tasks}


def profile_layers(model: Model, session: Session, inputs: Mapping[str, Array], iters: int) -> list[LayerProfile]:
    session.run(inputs)
    plan = plan_of(session, inputs)
    with device_faults("profiling the model"):
        times = task_times(plan, iters)
    rows = []
    for layer in plan.schedule.layers:
        row = LayerProfile(layer.work.name, layer.work.status, layer.work.type, layer.reason, layer.kernel)
        if layer.tasks:
            measured = np.concatenate([times[id(task)] for task in layer.tasks])
            slowest = layer.launches[int(measured[:, 0].argmax())]
            device_ms, host_ms = measured.sum(axis=0).tolist()
            row = replace(row, device_ms=device_ms, host_ms=host_ms)
            row = replace(row, global_size=slowest.global_size, local_size=slowest.local_size)
        rows.append(row)
    rows += [LayerProfile(gone.name, gone.status, gone.type, gone.reason) for gone in removed_layers(model)]
    positions = {name: position for position, name in enumerate(model.source_layers)}
    return sorted(rows, key=lambda row: positions.get(row.name, len(positions)))
