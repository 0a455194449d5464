"""Turns a bound model into launches, layer by layer. It follows the model's plan, and fuses nothing itself."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

import onnx_graphsurgeon as gs

from netconv.kernels.formula import RESULT, VALUE_TYPES, Expression
from netconv.kernels.launch import Launch
from netconv.kernels.target import Target
from netconv.kernels.view import ShapeError, View
from netconv.model.binding import Binding, Step, Tensor
from netconv.model.categories import ELEMENTWISE, GROUP_HEADS, MOST_FUSED_OPERANDS
from netconv.model.errors import NetconvError, UnsupportedError
from netconv.model.graph import Model
from netconv.model.types import FLOAT32, Shape
from netconv.runtime.layout import Layout
from netconv.runtime.lowering.builder import Builder
from netconv.runtime.lowering.elementwise import expression_of
from netconv.runtime.lowering.table import LOWERINGS
from netconv.runtime.selection import candidates, why_fallback

Status = Literal["EXECUTED", "FUSED", "FOLDED", "OPTIMIZED_OUT"]


@dataclass(frozen=True)
class Overrides:
    """The user's choices, by layer name."""

    kernels: Mapping[str, str] = field(default_factory=dict)
    local_sizes: Mapping[str, Shape] = field(default_factory=dict)


@dataclass(frozen=True)
class ScheduledLayer:
    name: str
    type: str
    status: Status
    reason: str = ""
    kernel: str = ""
    launches: Sequence[Launch] = ()
    checks: Sequence[tuple[View, str]] = ()  # as in Builder


@dataclass(frozen=True)
class Schedule:
    inputs: Mapping[str, View]
    outputs: Mapping[str, View]  # dense, or constant
    layers: Sequence[ScheduledLayer]

    @property
    def launches(self) -> list[Launch]:
        return [launch for layer in self.layers for launch in layer.launches]


def make_schedule(model: Model, binding: Binding, target: Target, overrides: Overrides) -> Schedule:
    return _Scheduler(model, binding, target, overrides).run()


class _Scheduler:
    def __init__(self, model: Model, binding: Binding, target: Target, overrides: Overrides) -> None:
        self._model = model
        self._binding = binding
        self._target = target
        self._overrides = overrides
        self._layout = Layout(model, binding)
        self._needed = _needed_steps(model, binding)

    def run(self) -> Schedule:
        tensors = self._binding.tensors
        inputs = {given.name: self._layout.allocate(tensors[given.name]) for given in self._model.graph.inputs}
        layers = [layer for group in self._model.layers() for layer in self._group(group)]
        outputs = {}
        for wanted in self._model.graph.outputs:
            view = self._layout.view(tensors[wanted.name])
            if view.size and not view.is_dense and not view.is_constant:
                builder, dense = Builder(self._layout), View.empty(view.shape, view.dtype)
                builder.copy(view, dense)
                reason = "brings the output into the host's layout"
                layers.append(self._solve(f"{wanted.name} (output)", "Copy", builder, [], reason))
                view = dense
            outputs[wanted.name] = view
        return Schedule(inputs, outputs, layers)

    def _group(self, group: list[gs.Node]) -> list[ScheduledLayer]:
        head, *members = group
        if not members:
            return [self._layer(head, [])]
        if obstacle := self._fusion_obstacle(group):
            return [self._layer(node, [], f"not fused at this size: {obstacle}") for node in group]
        fused = [ScheduledLayer(node.name, node.op, "FUSED", f"runs in {head.name!r}") for node in members]
        return [self._layer(head, members), *fused]

    def _fusion_obstacle(self, group: list[gs.Node]) -> str | None:
        head, *members = (self._binding.steps[node.name] for node in group)
        if group[0].op not in GROUP_HEADS or len(head) != 1 or any(head[0].outputs[1:]):
            return f"the kernel of {group[0].op} takes no other work"
        if not all(step in self._needed for steps in (head, *members) for step in steps):
            return "part of the group is constant or unused"
        for node in group[1:]:
            if node.op not in ELEMENTWISE:
                return f"{node.op} is not elementwise"
        steps = [step for (step,) in members]
        if any(step.result.shape != head[0].result.shape for step in steps):
            return "a value inside the group is broadcast to a larger shape"
        values = {tensor for step in steps for tensor in (*step.data_inputs(), step.result)}
        if any(tensor.dtype != FLOAT32 for tensor in values):
            return "only float32 layers are fused"
        operands = values - {step.result for step in (*head, *steps)}
        if sum(not (tensor.is_constant and tensor.size == 1) for tensor in operands) > MOST_FUSED_OPERANDS:
            return "it has too many operands for one kernel"
        return None

    def _layer(self, node: gs.Node, members: list[gs.Node], reason: str = "") -> ScheduledLayer:
        steps = self._binding.steps[node.name]
        needed = [step for step in steps if step in self._needed]
        if not needed:
            if all(tensor.value is not None for step in steps for tensor in step.outputs if tensor):
                return ScheduledLayer(node.name, node.op, "FOLDED", "known once the input shapes are")
            return ScheduledLayer(node.name, node.op, "OPTIMIZED_OUT", "no output needs it")
        builder = Builder(self._layout)
        try:
            if members:
                builder.epilogue = _epilogue(builder, needed[0], [self._binding.steps[m.name][0] for m in members])
            for step in needed:
                _lower(builder, step)
        except ShapeError as error:
            raise needed[0].operation.error(f"{error}.") from error
        if not builder.problems:
            why = "its inputs are written in place" if node.name in self._model.placement.copied else "it moves no data"
            return ScheduledLayer(node.name, node.op, "OPTIMIZED_OUT", why)
        return self._solve(node.name, node.op, builder, [node, *members], reason)

    def _solve(self, name: str, op: str, builder: Builder, nodes: list[gs.Node], reason: str) -> ScheduledLayer:
        names = [each for node in nodes for each in (node.name, *self._model.folded.get(node.name, ()))]
        forced = next(filter(None, map(self._overrides.kernels.get, names)), None)
        local_size = next(filter(None, map(self._overrides.local_sizes.get, names)), None)
        options = [candidates(problem, self._target) for problem in builder.problems]
        if forced and not any(option.is_named(forced) for each in options for option in each):
            available = ", ".join(dict.fromkeys(option.name for each in options for option in each))
            raise NetconvError(f"--kernel: layer {name!r} cannot run {forced!r}. It can run: {available}.")
        kernels, reasons, launches = [], [reason], []
        for problem, ranked in zip(builder.problems, options, strict=True):
            chosen = next((option for option in ranked if forced and option.is_named(forced)), ranked[0])
            kernels.append(chosen.name)
            launches += chosen.launches(problem, self._target)
            if ranked[0].variant.is_fallback:
                reasons.append(why_fallback(problem, self._target))
        if local_size:
            launches = [_with_local_size(launch, local_size) for launch in launches]
        reason = "; ".join(dict.fromkeys(filter(None, reasons)))
        return ScheduledLayer(
            name, op, "EXECUTED", reason, " + ".join(dict.fromkeys(kernels)), launches, builder.checks
        )


def _with_local_size(launch: Launch, local_size: Shape) -> Launch:
    rank = max(len(local_size), len(launch.global_size))
    local, whole = ((*sizes, 1, 1)[:rank] for sizes in (local_size, launch.global_size))
    if any(size > 1 for size in local[len(launch.global_size) :]):
        local, whole = (local[: len(launch.global_size)], launch.global_size)  # the kernel would repeat its work
    rounded = tuple(-(-extent // size) * size for extent, size in zip(whole, local, strict=True))
    return replace(launch, global_size=rounded, local_size=local)


def _needed_steps(model: Model, binding: Binding) -> set[Step]:
    wanted = {binding.tensors[tensor.name] for tensor in model.graph.outputs}
    needed = set()
    for steps in reversed(binding.steps.values()):
        for step in reversed(steps):
            if any(tensor in wanted and not tensor.is_constant for tensor in step.outputs if tensor):
                needed.add(step)
                wanted.update(step.data_inputs())
    return needed


def _epilogue(builder: Builder, head: Step, members: list[Step]) -> tuple[Tensor, Tensor, Expression]:
    inside: dict[Tensor | None, Expression] = {head.result: RESULT}
    for step in members:
        inside[step.result] = expression_of(step, lambda tensor: inside.get(tensor) or builder.operand(tensor))
    return head.result, members[-1].result, inside[members[-1].result]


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
