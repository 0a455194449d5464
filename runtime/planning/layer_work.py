"""Lowers a bound model to problems, layer by layer. It follows the model's plan, and fuses nothing itself."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from netconv.kernels.core.formula import VALUE_TYPES
from netconv.kernels.core.problems import Pair, Problem
from netconv.kernels.core.view import ShapeError, View
from netconv.model.binding import Binding, Step
from netconv.model.errors import UnsupportedError
from netconv.model.graph import Model
from netconv.model.node import Node
from netconv.model.types import Array
from netconv.runtime.lowering.builder import Builder
from netconv.runtime.lowering.layout import Layout
from netconv.runtime.lowering.table import LOWERINGS
from netconv.runtime.planning.groups import epilogue, fusion_obstacle, segments_of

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


@dataclass(frozen=True)
class Probe:
    """Copies layers' results out as they are computed. The layers themselves run exactly as they would without."""

    watched: Collection[str] = ()
    # Then overwrites them with these, so that no layer inherits another's error.
    replacements: Mapping[str, Array] = field(default_factory=dict)


NO_PROBE = Probe()

# Given two layers as one problem, and their source names: why they should run apart, if they should.
PairObstacle = Callable[[Pair, Sequence[str]], str | None]


def lower_model(
    model: Model, binding: Binding, pair_obstacle: PairObstacle, half: Collection[str] = (), probe: Probe = NO_PROBE
) -> Work:
    """With a probe, the outputs are the watched tensors that are computed on the device."""
    return _Lowerer(model, binding, pair_obstacle, half).run(probe)


class _Lowerer:
    def __init__(self, model: Model, binding: Binding, pair_obstacle: PairObstacle, half: Collection[str]) -> None:
        self._model = model
        self._binding = binding
        self._pair_obstacle = pair_obstacle
        self._layout = Layout(model, binding, half)
        self._needed = _needed_steps(model, binding)

    def run(self, probe: Probe) -> Work:
        tensors = self._binding.tensors
        inputs = {given.name: self._layout.allocate(tensors[given.name]) for given in self._model.graph.inputs}
        layers: list[LayerWork] = []
        outputs: dict[str, View] = {}
        for group in self._model.layers():
            layers += (work := self._group(group))
            for name in (tensor.name for tensor in group[-1].outputs if tensor.name in probe.watched):
                if self._layout.has(tensors[name]):
                    is_written = any(layer.problems for layer in work)
                    outputs[name], copies = self._tap(name, probe.replacements.get(name) if is_written else None)
                    layers.append(copies)
        if probe.watched:
            return Work(inputs, outputs, layers)
        for wanted in self._model.graph.outputs:
            view, dtype = self._layout.view(tensors[wanted.name]), tensors[wanted.name].dtype
            if view.dtype != dtype or (view.size and not view.is_dense and not view.is_constant):
                builder, dense = Builder(self._layout), View.empty(view.shape, dtype)
                builder.copy(view, dense)
                name, reason = f"{wanted.name} (output)", "brings the output into the host's layout"
                layers.append(LayerWork(name, "Copy", "EXECUTED", reason, builder.problems, names=[name]))
                view = dense
            outputs[wanted.name] = view
        return Work(inputs, outputs, layers)

    def _tap(self, name: str, replacement: Array | None) -> tuple[View, LayerWork]:
        tensor, builder = self._binding.tensors[name], Builder(self._layout)
        view, copy = self._layout.view(tensor), View.empty(tensor.shape, tensor.dtype)
        builder.copy(view, copy)
        if replacement is not None and (replacement.shape, replacement.dtype) == (tensor.shape, tensor.dtype):
            builder.copy(View.constant(replacement), view)
        label = f"{name} (probe)"
        return copy, LayerWork(label, "Copy", "EXECUTED", problems=builder.problems, names=[label])

    def _group(self, group: list[Node]) -> list[LayerWork]:
        first, *rest = map(self._segment, segments_of(group))
        if not rest:
            return first
        layers = [layer for segment in (first, *rest) for layer in segment]
        problems = [problem for layer in layers for problem in layer.problems]
        names = [name for layer in layers for name in layer.names]
        pair = Pair.of(*problems) if len(problems) == 2 and first[0].problems and rest[0][0].problems else None
        obstacle = self._pair_obstacle(pair, names) if pair else "no kernel takes these layers together"
        if pair and not obstacle:
            return [replace(first[0], problems=[pair], names=names), *_fused_into(group)]
        reason = f"not fused at this size: {obstacle}"
        return first + [layer for head, *others in rest for layer in (replace(head, reason=reason), *others)]

    def _segment(self, segment: list[Node]) -> list[LayerWork]:
        head, *members = segment
        steps = [self._binding.steps[node.name] for node in segment]
        if members and (obstacle := fusion_obstacle(segment, steps, self._needed)):
            return [self._layer(node, [], f"not fused at this size: {obstacle}") for node in segment]
        return [self._layer(head, members), *_fused_into(segment)]

    def _layer(self, node: Node, members: list[Node], reason: str = "") -> LayerWork:
        steps = self._binding.steps[node.name]
        needed = [step for step in steps if step in self._needed]
        if not needed:
            if all(tensor.value is not None for step in steps for tensor in step.outputs if tensor):
                return LayerWork(node.name, node.op, "FOLDED", "known once the input shapes are")
            return LayerWork(node.name, node.op, "OPTIMIZED_OUT", "no output needs it")
        builder = Builder(self._layout)
        try:
            if members:
                builder.epilogue = epilogue(builder, needed[0], [self._binding.steps[m.name][0] for m in members])
            for step in needed:
                _lower(builder, step)
        except ShapeError as error:
            raise needed[0].operation.error(f"{error}.") from error
        if not builder.problems:
            why = "its inputs are written in place" if node.name in self._model.placement.copied else "it moves no data"
            return LayerWork(node.name, node.op, "OPTIMIZED_OUT", why)
        names = [name for member in (node, *members) for name in self._model.source_names(member)]
        return LayerWork(node.name, node.op, "EXECUTED", reason, builder.problems, builder.checks, names)


def _fused_into(nodes: Sequence[Node]) -> list[LayerWork]:
    return [LayerWork(node.name, node.op, "FUSED", f"runs in {nodes[0].name!r}") for node in nodes[1:]]


def _needed_steps(model: Model, binding: Binding) -> set[Step]:
    wanted = {binding.tensors[tensor.name] for tensor in model.graph.outputs}
    needed = set()
    for steps in reversed(binding.steps.values()):
        for step in reversed(steps):
            if any(tensor in wanted and not tensor.is_constant for tensor in step.outputs if tensor):
                needed.add(step)
                wanted.update(step.data_inputs())
    return needed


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
