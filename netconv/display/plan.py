"""What `inspect --plan` prints."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from netconv.base.errors import abridged
from netconv.display.blocks import Blocks, Line, Table, Wrapped


def plan_blocks(plan: Mapping[str, Any]) -> Blocks:
    yield Wrapped(f"The plan for {plan['device']}, with the {plan['kernel_family']} family of kernels.")
    for segment in plan["segments"]:
        yield Line()
        yield Wrapped(f"Segment {segment['segment']}: {segment['reason']}.")
        if not segment["specializations"]:
            yield Line("It did not run on this input.")
        for specialization in segment["specializations"]:
            yield from _specialization_blocks(specialization)
    if plan["control"]:
        listed = abridged(f"{step['name']!r} ({step['type']})" for step in plan["control"])
        yield Wrapped(f"The host directs {listed}.")
    for grows, text in ((True, "grow in place"), (False, "get a new value, or keep theirs")):
        if names := [repr(state["input"]) for state in plan["states"] if state["grows_in_place"] == grows]:
            yield Wrapped(f"States that {text}: {abridged(names)}.")


def _reason_blocks(layers: Sequence[Mapping[str, Any]]) -> Blocks:
    """Gives each reason once, with the layers that it holds for."""
    topics = {
        "reason": "Lowering",
        "kernel_reason": "Kernel",
        "storage_reason": "Storage",
        "slice_reason": "Batch slice",
    }
    for key, topic in topics.items():
        names_by_reason = defaultdict(list)
        for layer in layers:
            if layer.get(key):
                names_by_reason[layer[key]].append(repr(layer["name"]))
        for reason, names in names_by_reason.items():
            listed = "every layer" if len(names) == len(layers) > 1 else abridged(names)
            yield Wrapped(f"{topic} of {listed}: {reason.removesuffix('.')}.")


def _specialization_blocks(specialization: Mapping[str, Any]) -> Blocks:
    running = [layer for layer in specialization["layers"] if layer["launches"]]
    titles = ["layer", "kernel", "launches>", "stored as"]
    if any(layer["batch_slice"] for layer in running):
        titles.append("batch slice>")
    rows: list[list[Any]] = []
    for layer in running:
        cells = [layer["name"], " + ".join(layer["kernels"]), layer["launches"], layer["stored_as"]]
        rows.append([*cells, layer["batch_slice"]][: len(titles)])
        rows += [[f"+ {name}"] for name in layer["group"] if name != layer["name"]]
    yield Table(titles, rows)
    yield from _reason_blocks(running)
    yield Table(
        ["buffers", "count>", "KiB>", "why"],
        (
            [row["kind"], row["count"], f"{row['bytes'] / 1024:,.1f}", row["reason"]]
            for row in specialization["buffers"]
        ),
    )
    idle = sum(layer["status"] in ("FOLDED", "OPTIMIZED_OUT") for layer in specialization["layers"])
    yield Wrapped(f"Launches: {specialization['launches']}. Layers that need none: {idle}.")
    yield from _dispatch_blocks(specialization)


def _dispatch_blocks(specialization: Mapping[str, Any]) -> Blocks:
    reason = specialization["merge_reason"]
    if merged := specialization["merged_launches"]:
        yield Wrapped(f"They are merged into {len(merged)}, since {reason}. --no-merge-launches keeps them apart.")
        yield Table(["merged launch from", "cores>"], ([each["first_layer"], each["workers"]] for each in merged))
    elif reason:
        yield Wrapped(f"They are not merged, since {reason}.")
    if specialization["is_brief"]:
        yield Wrapped("The work is too brief for a second core, so the caller's thread does it if the driver allows.")
