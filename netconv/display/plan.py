"""What `inspect --plan` prints."""

from collections.abc import Mapping
from typing import Any

from netconv.base.errors import abridged
from netconv.display.blocks import Blocks, Line, Table, Wrapped


def plan_blocks(plan: Mapping[str, Any]) -> Blocks:
    yield Wrapped(f"The plan for {plan['device']}, with the {plan['kernel_family']} family of kernels.")
    for segment in plan["segments"]:
        yield Line()
        yield Wrapped(f"Segment {segment['segment']}: {segment['reason']}.")
        if not segment["specializations"]:
            yield Line("It did not run on this input, and is compiled when it first does.")
        for specialization in segment["specializations"]:
            yield from _specialization_blocks(specialization)
    if plan["control"]:
        listed = abridged(f"{step['name']!r} ({step['type']})" for step in plan["control"])
        yield Wrapped(f"The host directs {listed}.")
    for grows, text in ((True, "grow in place"), (False, "get a new value, or keep theirs")):
        if names := [repr(state["input"]) for state in plan["states"] if state["grows_in_place"] == grows]:
            yield Wrapped(f"States that {text}: {abridged(names)}.")


def _specialization_blocks(specialization: Mapping[str, Any]) -> Blocks:
    running = [layer for layer in specialization["layers"] if layer["launches"]]
    yield Table(
        ["layer", "runs with", "kernel", "launches>", "stored as", "batch slice>", "why"],
        (
            [
                layer["name"],
                abridged((name for name in layer["group"] if name != layer["name"]), 3),
                " + ".join(layer["kernels"]),
                layer["launches"],
                layer["stored_as"],
                layer["batch_slice"],
                "; ".join(filter(None, map(layer.get, ("reason", "kernel_reason", "storage_reason", "slice_reason")))),
            ]
            for layer in running
        ),
    )
    yield Table(
        ["buffers", "count>", "KiB>", "why"],
        (
            [row["kind"], row["count"], f"{row['bytes'] / 1024:,.1f}", row["reason"]]
            for row in specialization["buffers"]
        ),
    )
    idle = sum(layer["status"] in ("FOLDED", "OPTIMIZED_OUT") for layer in specialization["layers"])
    yield Wrapped(f"Launches: {specialization['launches']}. Layers that need none: {idle}.")
