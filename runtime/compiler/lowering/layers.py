"""Lowers a bound model to problems, group by group.

The model says which layers may be fused. A group that does not hold at these shapes is split, with the reason.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from netconv.analysis.bound import Binding, BoundTensor, Step
from netconv.base.errors import UnsupportedError
from netconv.ir.fusion import PatternKind, head_of, kind_of_group
from netconv.ir.fusion_check import split_at_heads, split_at_quantized
from netconv.ir.graph import Model
from netconv.ir.operation import Operation
from netconv.ir.sizes.size import is_found_empty
from netconv.ir.types import FLOAT64
from netconv.kernels.core.fused_convs import FusedConvs
from netconv.kernels.core.problems import Attention, Problem
from netconv.kernels.core.view import ShapeError
from netconv.runtime.compiler.lowering.builder import Builder
from netconv.runtime.compiler.lowering.groups import BoundLayer, GroupChecker, epilogue, groups_in_branch
from netconv.runtime.compiler.lowering.layout import Layout
from netconv.runtime.compiler.lowering.operators.quantization import quantized_input
from netconv.runtime.compiler.lowering.patterns.attention import lower_attention
from netconv.runtime.compiler.lowering.patterns.common import Pattern, SplitError
from netconv.runtime.compiler.lowering.patterns.rms_norm import lower_rms_norm
from netconv.runtime.compiler.lowering.patterns.rotary import lower_rotary
from netconv.runtime.compiler.lowering.table import LOWERINGS, NARROWING, takes_type

Status = Literal["EXECUTED", "FUSED", "FOLDED", "OPTIMIZED_OUT"]


@dataclass(frozen=True)
class LayerWork:
    """What became of one layer, with the problems that compute it."""

    name: str
    type: str
    status: Status
    reason: str = ""
    problems: Sequence[Problem] = ()
    names: Sequence[str] = ()  # the source layers whose work this is


@dataclass(frozen=True)
class _Unit:
    """A head with its epilogue, or a pattern, lowered on its own."""

    layers: list[BoundLayer]
    work: list[LayerWork]
    deferred: Sequence[BoundLayer] = ()  # the DequantizeLinear layers before it whose work their readers do
    apart: Sequence[LayerWork] = ()  # the work of the others

    @property
    def link(self) -> list[BoundLayer]:
        """The deferred layer that gives the head its first input, if there is one."""
        return [layer for layer in self.deferred if layer.operation.outputs[0] in self.layers[0].operation.inputs[:1]]


# It gets several layers as one problem, and their source names. It returns why they should run apart, if they should.
KernelObstacle = Callable[[Problem, Sequence[str]], str | None]


class LayerLowerer:
    def __init__(self, model: Model, binding: Binding, kernel_obstacle: KernelObstacle, layout: Layout) -> None:
        self._model = model
        self._binding = binding
        self._kernel_obstacle = kernel_obstacle
        self._layout = layout
        self._needed, self._reads = _needed_steps(binding)
        self._checker = GroupChecker(self._needed, self._reads)

    def lower_groups(self, watched: Collection[str] = ()) -> Iterator[tuple[list[BoundLayer], list[LayerWork]]]:
        """Yields each fused group with its work, as soon as the group is lowered.

        A group runs in parts if the quantized values between them are `watched`, since those must then be stored.
        """
        for group in self._binding.groups:
            bound = [BoundLayer(own, steps, self._sources(own), self._results(own)) for own, steps in group]
            for whole in groups_in_branch(bound[0], self._sources) if bound[0].op == "If" else [bound]:
                by_name = {layer.name: layer for layer in whole}
                operations = split_at_quantized([layer.operation for layer in whole])
                parts = [[by_name[operation.name] for operation in part] for part in operations]
                is_watched = any(name in watched for part in parts[:-1] for name in part[-1].results)
                for run in [[part] for part in parts] if is_watched else [parts]:
                    yield run[-1], self._group(run)

    def _sources(self, operation: Operation) -> list[str]:
        return [operation.name, *self._model.folded.get(operation.name, ())]

    def _results(self, operation: Operation) -> dict[str, BoundTensor]:
        return {name: self._binding.tensors[name] for name in operation.outputs if name}

    def _group(self, parts: list[list[BoundLayer]]) -> list[LayerWork]:
        """Lowers each head with its epilogue, and then joins as many of these units as one kernel takes."""
        units = [unit for start, part in enumerate(parts) for unit in self._units(part, parts[start + 1 :])]
        work: list[LayerWork] = []
        obstacle = None  # that keeps the next unit from joining the one before
        while units:
            count, (head, *others), next_obstacle = self._longest_run(units)
            if obstacle:
                head = replace(head, reason=_joined([_not_fused(obstacle), head.reason]))
            first, run = units[0].layers[0], units[:count]
            dequantizers = _fused_into([first, *(layer for unit in run for layer in unit.deferred)])
            work += [*(layer for unit in run for layer in unit.apart), *dequantizers, head, *others]
            units = units[count:]
            obstacle = next_obstacle
        return work

    def _units(self, part: list[BoundLayer], later: list[list[BoundLayer]]) -> list[_Unit]:
        """Lowers one part of a group. The layers before its head dequantize what it and the `later` parts read."""
        start = part.index(head_of(part))
        rest = part[start:]
        deferred: list[BoundLayer] = []
        apart: list[LayerWork] = []
        for layer in part[:start]:
            if obstacle := self._checker.dequantize_obstacle(layer, [*rest, *itertools.chain(*later)]):
                apart += self._apart([layer], obstacle)
            else:
                deferred.append(layer)
        builder = Builder(self._layout)
        for step in (layer.steps[0] for layer in deferred):
            try:
                self._layout.quantized[step.result] = quantized_input(builder, step)
            except ShapeError as error:
                raise step.operation.error(f"{error}.") from error
        kind = kind_of_group(rest)
        if len(rest) == 1 and rest[0].op == "Attention":  # binding has decomposed it into the same pattern
            kind = "attention"
        if kind == "sequential":
            first, *others = (_Unit(layers, self._unit(layers)) for layers in split_at_heads(rest))
        else:
            first, others = _Unit(rest, self._pattern(kind, rest)), []
        head, *members = first.work
        names = [*head.names, *(name for layer in deferred for name in layer.sources)]
        head = replace(head, problems=[*builder.problems, *head.problems], names=names) if deferred else head
        return [_Unit(first.layers, [head, *members], deferred, apart), *others]

    def _longest_run(self, units: list[_Unit]) -> tuple[int, list[LayerWork], str | None]:
        """Returns how many of the first units one kernel takes, their work, and why it takes no more."""
        obstacle = None
        for count in range(len(units), 1, -1):
            members = [layer for unit in units[:count] for layer in unit.layers]
            links = [[*unit.link, *unit.layers] for unit in units[1:count]]
            if refusal := self._checker.obstacle("sequential", [*units[0].layers, *itertools.chain(*links)]):
                obstacle = refusal
                continue
            heads = [unit.work[0] for unit in units[:count]]
            names = [name for head in heads for name in head.names]
            has_one_problem_each = all(len(head.problems) == 1 for head in heads)
            fused = FusedConvs.of(*(head.problems[0] for head in heads)) if has_one_problem_each else None
            refusal = self._kernel_obstacle(fused, names) if fused else "no kernel takes these layers together"
            if fused and not refusal:
                whole = replace(heads[0], reason=_joined(head.reason for head in heads), problems=[fused], names=names)
                return count, [whole, *_fused_into(members)], obstacle
            obstacle = refusal
        return 1, units[0].work, obstacle

    def _pattern(self, kind: PatternKind, group: list[BoundLayer]) -> list[LayerWork]:
        if obstacle := self._checker.obstacle(kind, group):
            return self._apart(group, obstacle)
        names = [name for layer in group for name in layer.sources]
        builder = Builder(self._layout)
        try:
            _PATTERNS[kind](Pattern(builder, self._checker.needed_steps(group), self._reads))
            whole = next((p for p in builder.problems if isinstance(p, Attention)), builder.problems[-1])
            obstacle = self._kernel_obstacle(whole, names)
        except (SplitError, ShapeError) as error:
            obstacle = str(error)
        if obstacle:
            return self._apart(group, obstacle)
        work = LayerWork(group[0].name, group[0].op, "EXECUTED", builder.reason, builder.problems, names)
        return [work, *_fused_into(group)]

    def _unit(self, unit: list[BoundLayer]) -> list[LayerWork]:
        head, *members = unit
        if members and (obstacle := self._checker.obstacle("sequential", unit)):
            return self._apart(unit, obstacle)
        return [self._layer(head, members), *_fused_into(unit)]

    def _apart(self, layers: list[BoundLayer], obstacle: str) -> list[LayerWork]:
        return [self._layer(layer, [], _not_fused(obstacle)) for layer in layers]

    def _layer(self, layer: BoundLayer, members: list[BoundLayer], reason: str = "") -> LayerWork:
        needed = self._checker.needed_steps([layer])
        builder = Builder(self._layout)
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
        return LayerWork(layer.name, layer.op, "EXECUTED", _joined([reason, builder.reason]), builder.problems, names)

    def _idle(self, layer: BoundLayer) -> LayerWork:
        """Says why a layer launches no kernel."""
        if any(tensor in self._layout.rearrangements.postponed for tensor in layer.results.values()):
            return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", "a later Reshape does its copying")
        if not self._needed.isdisjoint(layer.steps):
            is_in_place = layer.name in self._model.placement.copied
            why = "its inputs are written in place" if is_in_place else "it moves no data"
            return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", why)
        if all(tensor.is_known for step in layer.steps for tensor in step.outputs if tensor):
            return LayerWork(layer.name, layer.op, "FOLDED", "known once the input shapes are")
        return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", "no output needs it")


def _not_fused(obstacle: str) -> str:
    return f"not fused at this size: {obstacle}"


def _joined(reasons: Iterable[str]) -> str:
    return "; ".join(dict.fromkeys(filter(None, reasons)))


def _fused_into(layers: Sequence[BoundLayer]) -> list[LayerWork]:
    return [LayerWork(layer.name, layer.op, "FUSED", f"runs in {layers[0].name!r}") for layer in layers[1:]]


def _needed_steps(binding: Binding) -> tuple[set[Step], Counter[BoundTensor]]:
    """Finds the steps that an output needs, and how often each tensor is read by them or as an output."""
    wanted = Counter(binding.tensors[name] for name in binding.segment.outputs)
    needed = set()
    for steps in reversed([steps for group in binding.groups for _, steps in group]):
        for step in reversed(steps):
            if any(tensor in wanted and not tensor.is_constant for tensor in step.outputs if tensor):
                needed.add(step)
                wanted.update(step.data_inputs())
    return needed, wanted


def _lower(builder: Builder, step: Step) -> None:
    outputs = [tensor for tensor in step.outputs if tensor]
    for tensor in (*step.data_inputs(), *outputs):
        if not takes_type(step.op, tensor.dtype):
            hint = f" {NARROWING}" if tensor.dtype == FLOAT64 else ""
            raise step.operation.error(f"the type {tensor.dtype} is not supported.{hint}", UnsupportedError)
    if step.op not in LOWERINGS:
        raise step.operation.error(f"{step.op} is not supported.", UnsupportedError)
    if not all(is_found_empty(tensor.size) for tensor in outputs):
        LOWERINGS[step.op](builder, step)
    else:
        for tensor in outputs:
            builder.output(tensor)


_PATTERNS: dict[PatternKind, Callable[[Pattern], None]] = {
    "attention": partial(lower_attention, lower=_lower),
    "rms_norm": lower_rms_norm,
    "rotary": lower_rotary,
}
