"""What `inspect --plan` shows. It reads nothing but the plan."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from netconv.runtime.plan.guard_inputs import RANDOM_KEY, elements_key
from netconv.runtime.plan.memory import LiveRange, plan_memory
from netconv.runtime.plan.plan import Block, ControlStep, Plan, SegmentPlan, control_steps
from netconv.runtime.plan.specialization import (
    BufferKind,
    Destination,
    PlannedLaunch,
    PlannedLayer,
    PlannedTask,
    SizeValues,
    Specialization,
    is_register,
)


def describe_plan(plan: Plan, sizes: dict[Specialization, SizeValues]) -> dict[str, Any]:
    """Describes the specializations that are in `sizes`, at the sizes that it gives for each."""
    segments = []
    for segment, place in _segments_in(plan.main, ""):
        specializations = [
            specialization for specialization in plan.segments[segment].specializations if specialization in sizes
        ]
        segments.append(
            {
                "segment": segment,
                "reason": _why_apart(plan, plan.segments[segment], segment, place),
                "inputs": list(map(_shown, plan.segments[segment].inputs)),
                "specializations": [
                    _describe_specialization(specialization, sizes[specialization])
                    for specialization in specializations
                ],
            }
        )
    specializations = [
        specialization
        for segment in plan.segments
        for specialization in segment.specializations
        if specialization in sizes
    ]
    growing = {each.name for specialization in specializations for each in specialization.inputs if each.is_appended_to}
    states = [{"input": s.input, "output": s.output, "grows_in_place": s.input in growing} for s in plan.states]
    control = [{"name": step.name, "type": step.op} for step in control_steps(plan.main)]
    return {"segments": segments, "control": control, "states": states}


def _segments_in(block: Block, place: str) -> Iterator[tuple[int, str]]:
    """Yields each segment with a phrase that says where it stands, if that is in or after a control step."""
    for step in block.steps:
        if isinstance(step, ControlStep):
            for key, body in step.bodies.items():
                yield from _segments_in(body, f"it is in the {key} of {step.name!r} ({step.op})")
            place = f"it follows {step.name!r} ({step.op}), which the host directs"
        else:
            yield step, place


def _why_apart(plan: Plan, segment: SegmentPlan, number: int, place: str) -> str:
    keys = {key for specialization in segment.specializations for key in specialization.size_program.keys}
    computed = (name for name in segment.inputs if name not in plan.inputs and name != RANDOM_KEY)
    read_back = ", ".join(dict.fromkeys(repr(_shown(name)) for name in computed if elements_key(name) in keys))
    reasons = [place, f"its sizes depend on the data of {read_back}" if read_back else ""]
    if any(reasons):
        return "; ".join(filter(None, reasons))
    if len(plan.main.steps) == 1:
        return "no size and no branch depends on data, so the whole model runs without waiting for the host"
    return "it needs only the model's inputs" if number == 0 else "its sizes follow from those of an earlier segment"


def _shown(name: str) -> str:
    """Returns the user's name for a tensor. One that the compiler has added goes by the output that it serves."""
    return name.partition("\0")[0]


def _describe_specialization(specialization: Specialization, sizes: SizeValues) -> dict[str, Any]:
    outputs = [output for output in specialization.outputs if output.destination != Destination.NOWHERE]
    return {
        "outputs": {_shown(output.name): [sizes[size] for size in output.shape] for output in outputs},
        "sizes_vary": any(is_register(buffer.size) for buffer in specialization.buffers),
        "launches": len(specialization.launches),
        "merged_launches": [_merged_row(specialization, launch, sizes) for launch in specialization.dispatch.merged],
        "merge_reason": specialization.dispatch.reason,
        "is_brief": specialization.dispatch.is_brief_at(sizes),
        "layers": list(_describe_layers(specialization)),
        "buffers": _describe_buffers(specialization, sizes),
    }


def _merged_row(specialization: Specialization, launch: PlannedLaunch, sizes: SizeValues) -> dict[str, Any]:
    layer = specialization.layers[specialization.tasks[launch.task].layer]
    return {"first_layer": layer.name, "workers": sizes[launch.extents[0]]}


def _describe_layers(specialization: Specialization) -> Iterator[dict[str, Any]]:
    launches = Counter(specialization.tasks[launch.task].layer for launch in specialization.launches)
    tasks_by_layer: dict[int, list[PlannedTask]] = {}
    for task in specialization.tasks:
        tasks_by_layer.setdefault(task.layer, []).append(task)
    for index, layer in enumerate(specialization.layers):
        row = _layer_row(layer)
        if tasks := tasks_by_layer.get(index):
            batch_slice = max(task.batch_slice for task in tasks)
            row |= {
                "kernels": list(dict.fromkeys(task.kernel for task in tasks)),
                "kernel_reason": "; ".join(dict.fromkeys(task.reason for task in tasks)),
                "launches": launches[index],
                "stored_as": tasks[-1].stored_as.name,
                "storage_reason": tasks[-1].storage_reason,
                "batch_slice": batch_slice or None,
                "slice_reason": "its tensors stay in the processor's cache" if batch_slice else "",
            }
        yield row


def _layer_row(layer: PlannedLayer) -> dict[str, Any]:
    return {
        "name": layer.name,
        "type": layer.type,
        "status": layer.status,
        "reason": layer.reason,
        "group": list(dict.fromkeys(layer.sources)),
        "kernels": [],
        "kernel_reason": "",
        "launches": 0,
        "stored_as": None,
        "storage_reason": "",
        "batch_slice": None,
        "slice_reason": "",
    }


_BUFFER_KINDS = {
    BufferKind.CONSTANT: ("constants", "packed once, and shared by all specializations and sessions"),
    BufferKind.TEMPORARY: ("temporaries", "they share memory wherever their lifetimes do not overlap"),
    BufferKind.EXTERNAL: ("inputs and outputs", "attached before each run"),
    BufferKind.SIZES: ("sizes", "written when the sizes change"),
    BufferKind.ADDRESSES: ("addresses", "merged launches find the other buffers through them"),
}


def _describe_buffers(specialization: Specialization, sizes: SizeValues) -> list[dict[str, Any]]:
    rows = []
    for kind, (label, reason) in _BUFFER_KINDS.items():
        buffers = {
            buffer.constant or index: buffer
            for index, buffer in enumerate(specialization.buffers)
            if buffer.kind == kind
        }
        live_ranges = [LiveRange(sizes[b.size] * b.dtype.itemsize, b.first_use, b.last_use) for b in buffers.values()]
        size = sum(live.size for live in live_ranges)
        if kind == BufferKind.TEMPORARY and size:
            size = sum(plan_memory(live_ranges, size, 1)[1])
        if buffers:
            rows.append({"kind": label, "count": len(buffers), "bytes": size, "reason": reason})
    return rows
