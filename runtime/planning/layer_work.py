"""Lowers a bound model to problems, layer by layer. It follows the model's plan, and fuses nothing itself."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Literal

from netconv.kernels.core.formula import VALUE_TYPES
from netconv.kernels.core.problems import Attention, Pair, Problem
from netconv.kernels.core.view import ShapeError, View
from netconv.model.bound import Binding, Step, Tensor
from netconv.model.errors import UnsupportedError
from netconv.model.graph import Model, chain_kind
from netconv.model.node import Node
from netconv.model.types import Array
from netconv.runtime.lowering.builder import Builder
from netconv.runtime.lowering.layout import Layout
from netconv.runtime.lowering.table import LOWERINGS
from netconv.runtime.planning.chains.attention import lower_attention
from netconv.runtime.planning.chains.chain import Chain, SplitError
from netconv.runtime.planning.chains.rms_norm import lower_rms_norm
from netconv.runtime.planning.chains.rotary import lower_rotary
from netconv.runtime.planning.groups import BoundLayer, epilogue, fusion_obstacle, groups_in_branch, leaks, segments_of
from netconv.runtime.planning.state_layout import StateViews, place_states

Status = Literal["EXECUTED", "FUSED", "FOLDED", "OPTIMIZED_OUT"]


@dataclass(frozen=True)
class LayerWork:
    name: str
    type: str
    status: Status
    reason: str = ""
    problems: Sequence[Problem] = ()
    checks: Sequence[tuple[View, str]] = ()  # as in Builder
    names: Sequence[str] = ()  # the source layers whose work this is


@dataclass(frozen=True)
class Work:
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]  # dense, or constant
    layers: Sequence[LayerWork]
    states: Mapping[str, StateViews] = field(default_factory=dict)  # they are in neither the inputs nor the outputs


@dataclass(frozen=True)
class Probe:
    """Copies layers' results out as they are computed. The layers themselves run exactly as they would without."""

    watched: Collection[str] = ()
    # Then overwrites them with these, so that no layer inherits another's error.
    replacements: Mapping[str, Array] = field(default_factory=dict)


NO_PROBE = Probe()

# Given several layers as one problem, and their source names: why they should run apart, if they should.
KernelObstacle = Callable[[Problem, Sequence[str]], str | None]


def lower_model(
    model: Model,
    binding: Binding,
    kernel_obstacle: KernelObstacle,
    half: Collection[str] = (),
    probe: Probe = NO_PROBE,
    states: Mapping[str, str] | None = None,
) -> Work:
    """With a probe, the outputs are the watched tensors that are computed on the device."""
    return _Lowerer(model, binding, kernel_obstacle, half).run(probe, states or {})


class _Lowerer:
    def __init__(self, model: Model, binding: Binding, kernel_obstacle: KernelObstacle, half: Collection[str]) -> None:
        self._model = model
        self._binding = binding
        self._kernel_obstacle = kernel_obstacle
        self._layout = Layout(model, binding, half)
        self._needed, self._reads = _needed_steps(model, binding)

    def run(self, probe: Probe, pairs: Mapping[str, str]) -> Work:
        tensors = self._binding.tensors
        rooms = place_states(self._layout, self._binding, pairs)
        inputs = {given.name: self._layout.allocate(tensors[given.name]) for given in self._model.graph.inputs}
        layers: list[LayerWork] = []
        outputs: dict[str, View] = {}
        for group in self._model.layers():
            bound = list(map(self._bound, group))
            layers += (work := [self._branch(*bound)] if [n.op for n in group] == ["If"] else self._group(bound))
            for name in (tensor.name for tensor in group[-1].outputs if tensor.name in probe.watched):
                if self._layout.has(tensors[name]):
                    is_written = any(layer.problems for layer in work)
                    outputs[name], copies = self._tap(name, probe.replacements.get(name) if is_written else None)
                    layers.append(copies)
        if probe.watched:
            return Work(inputs, outputs, layers)
        states = {}
        for name, output in pairs.items():
            before, after = inputs.pop(name), self._layout.view(tensors[output])
            if "encoder" in name and tensors[output].is_constant and not after.size:  # a merged decoder's "as it was"
                after = before
            elif not _continues(after, before):
                after = self._dense_copy(output, layers)
            states[name] = StateViews(before, after, rooms[name])
        for name in (wanted.name for wanted in self._model.graph.outputs if wanted.name not in pairs.values()):
            view = self._layout.view(tensors[name])
            is_ready = view.dtype == tensors[name].dtype and (view.is_constant or view.is_dense or not view.size)
            outputs[name] = view if is_ready else self._dense_copy(name, layers)
        return Work(inputs, outputs, layers, states)

    def _dense_copy(self, output: str, layers: list[LayerWork]) -> View:
        tensor, builder = self._binding.tensors[output], Builder(self._layout)
        dense = View.empty(tensor.shape, tensor.dtype)
        builder.copy(self._layout.view(tensor), dense)
        name, reason = f"{output} (output)", "brings the output into the host's layout"
        layers.append(LayerWork(name, "Copy", "EXECUTED", reason, builder.problems, names=[name]))
        return dense

    def _tap(self, name: str, replacement: Array | None) -> tuple[View, LayerWork]:
        tensor, builder = self._binding.tensors[name], Builder(self._layout)
        view, copy = self._layout.view(tensor), View.empty(tensor.shape, tensor.dtype)
        builder.copy(view, copy)
        if replacement is not None and (replacement.shape, replacement.dtype) == (tensor.shape, tensor.dtype):
            builder.copy(View.constant(replacement), view)
        label = f"{name} (probe)"
        return copy, LayerWork(label, "Copy", "EXECUTED", problems=builder.problems, names=[label])

    def _bound(self, node: Node) -> BoundLayer:
        return BoundLayer(node.name, node.op, self._binding.steps[node.name], self._model.source_names(node))

    def _branch(self, layer: BoundLayer) -> LayerWork:
        parts = [part for group in groups_in_branch(layer) for part in self._group(group) if part.problems]
        if not parts:
            return self._idle(layer)
        problems, checks = [p for part in parts for p in part.problems], [c for part in parts for c in part.checks]
        reason = "; ".join(dict.fromkeys(part.reason for part in parts if part.reason))
        return LayerWork(layer.name, layer.op, "EXECUTED", reason, problems, checks, layer.sources)

    def _group(self, group: list[BoundLayer]) -> list[LayerWork]:
        # The Attention operator is defined by the same layers that exporters spell out.
        operators = [layer.op for layer in group]
        if kind := "attention" if operators == ["Attention"] else chain_kind(operators):
            return self._chain(group, _CHAINS[kind])
        first, *rest = map(self._segment, segments_of(group))
        if not rest:
            return first
        layers = [layer for segment in (first, *rest) for layer in segment]
        problems = [problem for layer in layers for problem in layer.problems]
        names = [name for layer in layers for name in layer.names]
        is_pair = len(problems) == 2 and first[0].problems and rest[0][0].problems and not leaks(group, self._reads)
        pair = Pair.of(*problems) if is_pair else None
        obstacle = self._kernel_obstacle(pair, names) if pair else "no kernel takes these layers together"
        if pair and not obstacle:
            return [replace(first[0], problems=[pair], names=names), *_fused_into(group)]
        reason = f"not fused at this size: {obstacle}"
        return first + [layer for head, *others in rest for layer in (replace(head, reason=reason), *others)]

    def _chain(self, group: list[BoundLayer], lower: Callable[[Chain], None]) -> list[LayerWork]:
        steps = [step for layer in group for step in layer.steps if step in self._needed]
        names, builder = [name for layer in group for name in layer.sources], Builder(self._layout)
        try:
            lower(Chain(builder, steps, self._reads))
            whole = next((p for p in builder.problems if isinstance(p, Attention)), builder.problems[-1])
            obstacle = self._kernel_obstacle(whole, names)
        except (SplitError, ShapeError) as error:
            obstacle = str(error)
        if obstacle:
            return [self._layer(layer, [], f"not fused at this size: {obstacle}") for layer in group]
        work = LayerWork(group[0].name, group[0].op, "EXECUTED", "", builder.problems, builder.checks, names)
        return [work, *_fused_into(group)]

    def _segment(self, segment: list[BoundLayer]) -> list[LayerWork]:
        head, *members = segment
        if members and (obstacle := fusion_obstacle(segment, self._needed, self._reads)):
            return [self._layer(layer, [], f"not fused at this size: {obstacle}") for layer in segment]
        return [self._layer(head, members), *_fused_into(segment)]

    def _layer(self, layer: BoundLayer, members: list[BoundLayer], reason: str = "") -> LayerWork:
        needed, builder = [step for step in layer.steps if step in self._needed], Builder(self._layout)
        try:
            if members:
                builder.epilogue = epilogue(builder, needed[0], [member.steps[0] for member in members])
            for step in needed:
                _lower(builder, step)
        except ShapeError as error:
            raise needed[0].operation.error(f"{error}.") from error
        if not builder.problems:
            return self._idle(layer)
        names = [name for member in (layer, *members) for name in member.sources]
        return LayerWork(layer.name, layer.op, "EXECUTED", reason, builder.problems, builder.checks, names)

    def _idle(self, layer: BoundLayer) -> LayerWork:
        if not self._needed.isdisjoint(layer.steps):
            is_in_place = layer.name in self._model.placement.copied
            why = "its inputs are written in place" if is_in_place else "it moves no data"
            return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", why)
        if all(tensor.is_known for step in layer.steps for tensor in step.outputs if tensor):
            return LayerWork(layer.name, layer.op, "FOLDED", "known once the input shapes are")
        return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", "no output needs it")


def _continues(after: View, before: View) -> bool:
    """It is the same view, or the same but longer."""
    if after.storage is not before.storage or after.rank != before.rank:
        return False
    is_longer = all(new >= old for new, old in zip(after.shape, before.shape, strict=True))
    return is_longer and replace(after, shape=before.shape) == before


def _fused_into(layers: Sequence[BoundLayer]) -> list[LayerWork]:
    return [LayerWork(layer.name, layer.op, "FUSED", f"runs in {layers[0].name!r}") for layer in layers[1:]]


def _needed_steps(model: Model, binding: Binding) -> tuple[set[Step], Counter[Tensor]]:
    """With how often each tensor is read by them, or as an output."""
    wanted = Counter(binding.tensors[tensor.name] for tensor in model.graph.outputs)
    needed = set()
    for steps in reversed(binding.steps.values()):
        for step in reversed(steps):
            if any(tensor in wanted and not tensor.is_constant for tensor in step.outputs if tensor):
                needed.add(step)
                wanted.update(step.data_inputs())
    return needed, wanted


def _lower(builder: Builder, step: Step) -> None:
    outputs = [tensor for tensor in step.outputs if tensor]
    for tensor in (*step.data_inputs(), *outputs):
        if tensor.dtype.name not in VALUE_TYPES:
            raise step.operation.error(f"the type {tensor.dtype} is not supported.", UnsupportedError)
    if step.op not in LOWERINGS:
        raise step.operation.error(f"{step.op} is not supported.", UnsupportedError)
    if any(tensor.size for tensor in outputs):
        LOWERINGS[step.op](builder, step)
    else:
        for tensor in outputs:
            builder.output(tensor)


_CHAINS: dict[str, Callable[[Chain], None]] = {
    "attention": partial(lower_attention, lower=_lower),
    "rms_norm": lower_rms_norm,
    "rotary": lower_rotary,
}
