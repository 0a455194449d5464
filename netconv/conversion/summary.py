"""What a model holds and what happened to it, as plain data. Needs no OpenCL driver."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from netconv.conversion.rebatching import rebatched
from netconv.formats.native.document import signature_entries
from netconv.model.binding import Binder, Binding, Step
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.node import Constant, Node
from netconv.model.ops.table import VIEWS
from netconv.model.selectors import LayerIndex
from netconv.model.signature import concrete_shapes
from netconv.model.types import Shape
from netconv.passes.clean.fold_constants import FOLD_CONSTANTS
from netconv.passes.registry import all_passes, marking_passes
from netconv.runtime.lowering.table import LOWERINGS


@dataclass(frozen=True)
class Fate:
    """What the conversion made of a source layer."""

    name: str
    type: str
    status: str
    reason: str = ""


def removed_layers(model: Model) -> list[Fate]:
    present = {node.name for node in model.graph.nodes}
    hosts = {name: host for host, names in model.folded.items() for name in names}
    last_rewrite = {name: each for each in model.decisions if each.outcome == "applied" for name in each.layers}
    fates = []
    for name, layer in model.source_layers.items():
        if name in hosts:
            fates.append(Fate(name, layer.type, "FOLDED", f"folded into {hosts[name]!r}"))
        elif name not in present:
            rewrite = last_rewrite.get(name)
            if rewrite and rewrite.pass_name == FOLD_CONSTANTS.name:
                fates.append(Fate(name, layer.type, "FOLDED", "it is a constant"))
            else:
                fates.append(Fate(name, layer.type, "OPTIMIZED_OUT", rewrite.reason if rewrite else ""))
    return fates


def _planned_fate(model: Model, node: Node) -> Fate:
    head = model.group(node)[0]
    if head is not node:
        return Fate(node.name, node.op, "FUSED", f"runs in {head.name!r}")
    if model.placement.copied.get(node.name) == []:
        return Fate(node.name, node.op, "OPTIMIZED_OUT", "its inputs are written in place")
    return Fate(node.name, node.op, "EXECUTED", "a view, where the layout allows" if node.op in VIEWS else "")


def explain_layers(model: Model, selector: str) -> list[dict[str, Any]]:
    fates = {fate.name: fate for fate in removed_layers(model)}
    fates |= {node.name: _planned_fate(model, node) for node in model.graph.nodes}
    selected = LayerIndex(model.source_layers.values()).select(selector, "--layer")
    return [
        vars(fates[name]) | {"decisions": [each.as_json() for each in model.decisions if name in each.layers]}
        for name in model.source_layers
        if name in selected
    ]


def conversion_summary(model: Model, *, keeps_groups: bool) -> dict[str, Any]:
    """Only netconv's own format keeps what the marking passes did."""
    counts = Counter((each.pass_name, each.outcome) for each in model.decisions if each.layers)
    switched_off = {each.pass_name for each in model.decisions if not each.layers}
    mentioned = {each.pass_name for each in model.decisions}
    passes = [
        {"name": each.name, "enabled": each.name not in switched_off}
        | {outcome: counts[each.name, outcome] for outcome in ("applied", "declined", "disabled")}
        for each in all_passes()
        if (each.default or each.name in mentioned) and (keeps_groups or each not in marking_passes())
    ]
    after = len(model.layers() if keeps_groups else model.graph.nodes)
    return {"layers_before": len(model.source_layers), "layers_after": after, "passes": passes}


def describe(model: Model, shapes: Mapping[str, Shape], batch: int | None) -> dict[str, Any]:
    """Shapes and FLOPs are for the given sizes. Where sizes are dynamic and none are given, FLOPs are null."""
    binding: Binding | None = None
    try:
        wanted = concrete_shapes(model, shapes, batch)
        model = rebatched(model, wanted)
        binding = Binder(model, LOWERINGS).bind(wanted)
    except NetconvError:
        if shapes or batch:
            raise
    layers = [_describe_layer(model, group, binding) for group in model.layers()]
    return {
        "opset": model.opset,
        **signature_entries(model),
        "parameters": sum(values.size for values in model.constants().values()),
        "flops": sum(layer["flops"] for layer in layers) if binding else None,
        "layers": layers,
        "decisions": [decision.as_json() for decision in model.decisions],
    }


def _describe_layer(model: Model, group: list[Node], binding: Binding | None) -> dict[str, Any]:
    head, result = group[0], next(tensor for tensor in group[-1].outputs if tensor.name)
    return {
        "name": head.name,
        "type": head.op,
        "shape": binding.tensors[result.name].shape if binding else result.shape,
        "parameters": sum(t.values.size for node in group for t in node.inputs if isinstance(t, Constant)),
        "flops": sum(_flops(step) for node in group for step in binding.steps[node.name]) if binding else None,
        "folded": [name for node in group for name in model.folded.get(node.name, ())],
        "fused": [node.name for node in group[1:]],
        "in_place": head.name in model.placement.copied,
    }


def _flops(step: Step) -> int:
    """Multiplications and additions of convolutions and matrix products, by their definitions."""
    first, second = step.input(0), step.input(1)
    if first is None or second is None:
        return 0
    if step.op in ("Conv", "ConvTranspose"):
        return 2 * (step.result if step.op == "Conv" else first).size * math.prod(second.shape[1:])
    if step.op in ("Gemm", "MatMul"):
        return 2 * step.result.size * first.shape[0 if step.attrs.get("transA") else -1]
    return 0
