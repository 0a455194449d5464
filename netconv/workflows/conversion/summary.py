"""What a model holds and what happened to it, as plain data. Needs no OpenCL driver."""

import contextlib
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypedDict

from netconv.analysis.binding import Binder
from netconv.analysis.bound import Binding
from netconv.analysis.selectors import LayerIndex
from netconv.analysis.signature import concrete_shapes
from netconv.base.errors import NetconvError, UnsupportedError
from netconv.formats.native.attributes import Json
from netconv.formats.native.document import signature_entries
from netconv.ir.copying import copy_model
from netconv.ir.fusion import head_of
from netconv.ir.graph import Model
from netconv.ir.inference import known_of
from netconv.ir.node import Constant, Node
from netconv.ir.operation import Operation, nested
from netconv.ir.ops.record import Call, NotKnownError
from netconv.ir.ops.table import VIEWS, record_of
from netconv.ir.records import DecisionJson
from netconv.ir.types import Dimensions, Shape, TensorType
from netconv.passes.clean.fold_constants import FOLD_CONSTANTS
from netconv.passes.registry import all_passes, marking_passes
from netconv.runtime.compiler.lowering.table import LOWERINGS
from netconv.runtime.compiler.rebatching import rebatched, set_input_shapes
from netconv.runtime.compiler.support import unsupported_layers


class Unsupported(TypedDict):
    problem: str
    layers: list[str]


class PassSummary(TypedDict):
    name: str
    enabled: bool
    applied: int
    declined: int
    disabled: int


class ConversionSummary(TypedDict):
    layers_before: int
    layers_after: int
    passes: list[PassSummary]
    unsupported: list[Unsupported]


class LayerHistory(TypedDict):
    name: str
    type: str
    status: str
    reason: str
    decisions: list[DecisionJson]


class LayerDescription(TypedDict):
    name: str
    type: str
    shape: Dimensions | None
    parameters: int
    flops: int | None
    folded: list[str]
    fused: list[str]
    in_place: bool


class ModelDescription(TypedDict):
    opset: int
    inputs: list[Json]
    outputs: list[Json]
    parameters: int
    flops: int | None
    layers: list[LayerDescription]
    decisions: list[DecisionJson]
    unsupported: list[Unsupported]


@dataclass(frozen=True)
class Fate:
    """What the conversion made of a source layer."""

    name: str
    type: str
    status: str
    reason: str = ""


def absorbed_layers(model: Model) -> list[Fate]:
    """Lists the source layers that are not in the main graph: those that a pass removed, and those in subgraphs."""
    nodes = {node.name for node in model.graph.nodes}
    holders = {inner.name: node.name for node in model.graph.nodes for inner in nested([Operation.of(node)])}
    hosts = {name: host for host, names in reversed(model.folded.items()) for name in names}
    last_rewrite = {name: made for made in model.decisions if made.outcome == "applied" for name in made.layers}
    fates = []
    for name, layer in model.source_layers.items():
        rewrite = last_rewrite.get(name)
        if name in nodes:
            continue
        if name in holders:
            fates.append(Fate(name, layer.type, "FUSED", f"lies in a subgraph of {holders[name]!r}"))
        elif name in hosts:
            fates.append(Fate(name, layer.type, "FOLDED", f"folded into {hosts[name]!r}"))
        elif rewrite and rewrite.pass_name == FOLD_CONSTANTS.name:
            fates.append(Fate(name, layer.type, "FOLDED", "it is a constant"))
        else:
            reason = rewrite.reason if rewrite else "it lay in a subgraph that is gone"
            fates.append(Fate(name, layer.type, "OPTIMIZED_OUT", reason))
    return fates


def planned_fates(model: Model) -> list[Fate]:
    """Lists what became of each source layer, starting with the nodes of the main graph."""
    problems = {name: problem for problem, names in unsupported_layers(model).items() for name in names}

    def fate(node: Node) -> Fate:
        if (head := head_of(model.group(node))) is not node:
            return Fate(node.name, node.op, "FUSED", f"runs in {head.name!r}")
        if node.name in problems:
            return Fate(node.name, node.op, "UNSUPPORTED", problems[node.name])
        if model.placement.copied.get(node.name) == []:
            return Fate(node.name, node.op, "OPTIMIZED_OUT", "its inputs are written in place")
        return Fate(node.name, node.op, "EXECUTED", "a view, where the layout allows" if node.op in VIEWS else "")

    return [*map(fate, model.graph.nodes), *absorbed_layers(model)]


def explain_layers(model: Model, selector: str) -> list[LayerHistory]:
    fates = {fate.name: fate for fate in planned_fates(model)}
    selected = LayerIndex(model.source_layers.values()).select(selector, "--layer")
    return [
        LayerHistory(
            name=fate.name,
            type=fate.type,
            status=fate.status,
            reason=fate.reason,
            decisions=[decision.as_json() for decision in model.decisions if fate.name in decision.layers],
        )
        for fate in (fates[name] for name in model.source_layers if name in selected)
    ]


def _unsupported(model: Model) -> list[Unsupported]:
    return [Unsupported(problem=problem, layers=names) for problem, names in unsupported_layers(model).items()]


def conversion_summary(model: Model, *, keeps_groups: bool) -> ConversionSummary:
    """Counts the layers and each pass's decisions. `keeps_groups` says whether the format stores fusion groups."""
    counts = Counter((decision.pass_name, decision.outcome) for decision in model.decisions if decision.layers)
    switched_off = {decision.pass_name for decision in model.decisions if not decision.layers}
    mentioned = {decision.pass_name for decision in model.decisions}
    passes = [
        PassSummary(
            name=rule.name,
            enabled=rule.name not in switched_off,
            applied=counts[rule.name, "applied"],
            declined=counts[rule.name, "declined"],
            disabled=counts[rule.name, "disabled"],
        )
        for rule in all_passes()
        if (rule.default or rule.name in mentioned) and (keeps_groups or rule not in marking_passes())
    ]
    fused = len(model.graph.nodes) - len(model.layers()) if keeps_groups else 0
    after = sum(1 for _ in model.operations()) - fused
    return ConversionSummary(
        layers_before=len(model.source_layers), layers_after=after, passes=passes, unsupported=_unsupported(model)
    )


def describe(model: Model, shapes: Mapping[str, Shape], batch: int | None) -> ModelDescription:
    """Describes each layer at the given sizes. FLOPs are None where the sizes that they need are not known."""
    binding: Binding | None = None
    try:
        wanted = concrete_shapes(model, shapes, batch)
        model = rebatched(model, wanted)
        try:
            binding = Binder(model, LOWERINGS).bind(wanted)
        except UnsupportedError:  # inference still gives some shapes
            model = copy_model(model)
            set_input_shapes(model, wanted, None)
    except NetconvError:
        if shapes or batch:
            raise
    layers = [_describe_layer(model, group, binding) for group in model.layers()]
    counts = [layer["flops"] for layer in layers]
    signature = signature_entries(model)
    return ModelDescription(
        opset=model.opset,
        inputs=signature["inputs"],
        outputs=signature["outputs"],
        parameters=sum(values.size for values in model.constants().values()),
        flops=None if None in counts else sum(filter(None, counts)),
        layers=layers,
        decisions=[decision.as_json() for decision in model.decisions],
        unsupported=_unsupported(model),
    )


def _describe_layer(model: Model, group: list[Node], binding: Binding | None) -> LayerDescription:
    head = head_of(group)
    result = next((tensor for tensor in group[-1].outputs if tensor.name), group[-1].outputs[0])
    flops = None
    with contextlib.suppress(NotKnownError):
        flops = sum(_flops(call) for node in group for call in _calls(model, node, binding))
    return LayerDescription(
        name=head.name,
        type=head.op,
        shape=binding.tensors[result.name].shape if binding else result.shape,
        parameters=sum(t.values.size for node in group for t in node.inputs if isinstance(t, Constant)),
        flops=flops,
        folded=_folded_into(model, group),
        fused=[node.name for node in group if node is not head],
        in_place=head.name in model.placement.copied,
    )


def _calls(model: Model, node: Node, binding: Binding | None) -> list[Call]:
    """Returns the calls whose FLOPs count: the node's own or, for a branch or a function, those that it becomes."""
    if binding is None:
        inputs = [known_of(model, tensor) if tensor.name else None for tensor in node.inputs]
        return [Call(node.op, Operation.of(node).attributes(model.opset), inputs, [*map(TensorType.of, node.outputs)])]
    if record_of(node.op).flops:
        return [binding.call(node, model.opset)]
    return [step.call() for step in binding.steps[node.name]]


def _flops(call: Call) -> int:
    count = record_of(call.op).flops
    return count(call) if count else 0


def _folded_into(model: Model, group: list[Node]) -> list[str]:
    """The source layers that the group has absorbed. A layer's quantizers all name that layer as their origin."""
    origins = dict.fromkeys(name for node in group for name in model.folded.get(node.name, ()))
    return [name for name in origins if all(name != node.name for node in group)]
