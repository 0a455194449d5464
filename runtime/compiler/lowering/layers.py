"""Lowers a bound model to problems, layer by layer. It follows the model's plan, and fuses nothing itself."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from netconv.analysis.bound import Binding, BoundTensor, Step
from netconv.base.errors import UnsupportedError
from netconv.ir.graph import Model, chain_kind, head_of
from netconv.ir.operation import Operation
from netconv.ir.sizes.size import is_found_empty
from netconv.ir.types import FLOAT64
from netconv.kernels.core.fused_convs import FusedConvs
from netconv.kernels.core.problems import Attention, Problem
from netconv.kernels.core.view import ShapeError
from netconv.runtime.compiler.lowering.builder import Builder
from netconv.runtime.compiler.lowering.groups import (
    BoundLayer,
    epilogue,
    fusion_obstacle,
    groups_in_branch,
    is_deferrable,
    leaks,
    segments_of,
)
from netconv.runtime.compiler.lowering.layout import Layout
from netconv.runtime.compiler.lowering.operators.quantization import quantized_input
from netconv.runtime.compiler.lowering.patterns.attention import lower_attention
from netconv.runtime.compiler.lowering.patterns.common import Chain, SplitError
from netconv.runtime.compiler.lowering.patterns.rms_norm import lower_rms_norm
from netconv.runtime.compiler.lowering.patterns.rotary import lower_rotary
from netconv.runtime.compiler.lowering.table import LOWERINGS, NARROWING, takes_type

Status = Literal["EXECUTED", "FUSED", "FOLDED", "OPTIMIZED_OUT"]


@dataclass(frozen=True)
class LayerWork:
    name: str
    type: str
    status: Status
    reason: str = ""
    problems: Sequence[Problem] = ()
    names: Sequence[str] = ()  # the source layers whose work this is


# Given several layers as one problem, and their source names: why they should run apart, if they should.
KernelObstacle = Callable[[Problem, Sequence[str]], str | None]


class LayerLowerer:
    def __init__(self, model: Model, binding: Binding, kernel_obstacle: KernelObstacle, layout: Layout) -> None:
        self._model = model
        self._binding = binding
        self._kernel_obstacle = kernel_obstacle
        self._layout = layout
        self._needed, self._reads = _needed_steps(binding)

    def lower_groups(self) -> Iterator[tuple[list[BoundLayer], list[LayerWork]]]:
        """Yields each fused group with its work, as soon as the group is lowered."""
        for group in self._binding.groups:
            bound = [BoundLayer(own, steps, self._sources(own), self._results(own)) for own, steps in group]
            for part in groups_in_branch(bound[0], self._sources) if bound[0].op == "If" else [bound]:
                yield part, self._group(part)

    def _sources(self, operation: Operation) -> list[str]:
        return [operation.name, *self._model.folded.get(operation.name, ())]

    def _results(self, operation: Operation) -> dict[str, BoundTensor]:
        return {name: self._binding.tensors[name] for name in operation.outputs if name}

    def _group(self, group: list[BoundLayer]) -> list[LayerWork]:
        start = group.index(head_of(group))
        rest, builder = group[start:], Builder(self._layout)
        deferred = [layer for layer in group[:start] if is_deferrable(layer, rest, self._reads)]
        apart = [self._layer(layer, []) for layer in group[:start] if layer not in deferred]
        for step in (layer.steps[0] for layer in deferred):
            try:
                self._layout.quantized[step.result] = quantized_input(builder, step)
            except ShapeError as error:
                raise step.operation.error(f"{error}.") from error
        head, *others = self._from_head(rest)
        names = [*head.names, *(name for layer in deferred for name in layer.sources)]
        head = replace(head, problems=[*builder.problems, *head.problems], names=names) if deferred else head
        return [*apart, *_fused_into([rest[0], *deferred]), head, *others]

    def _from_head(self, group: list[BoundLayer]) -> list[LayerWork]:
        # The Attention operator is defined by the same layers that exporters spell out.
        operators = [layer.op for layer in group]
        if kind := "attention" if operators == ["Attention"] else chain_kind(operators):
            return self._chain(group, _CHAINS[kind])
        segments = segments_of(group)
        lowered, work, reason = [*map(self._segment, segments)], list[LayerWork](), ""
        while segments:
            count, (head, *others), obstacle = self._longest_stretch(segments, lowered)
            work += [replace(head, reason=reason or head.reason), *others]
            segments, lowered, reason = segments[count:], lowered[count:], f"not fused at this size: {obstacle}"
        return work

    def _longest_stretch(
        self, segments: list[list[BoundLayer]], lowered: list[list[LayerWork]]
    ) -> tuple[int, list[LayerWork], str | None]:
        """How many of the first segments one kernel takes, their work, and why it takes no more."""
        obstacle = None
        for count in range(len(segments), 1, -1):
            members = [layer for segment in segments[:count] for layer in segment]
            problems = [problem for work in lowered[:count] for layer in work for problem in layer.problems]
            names = [name for work in lowered[:count] for layer in work for name in layer.names]
            is_chain = len(problems) == count and all(work[0].problems for work in lowered[:count])
            fused = FusedConvs.of(*problems) if is_chain and not leaks(members, self._reads) else None
            refusal = self._kernel_obstacle(fused, names) if fused else "no kernel takes these layers together"
            if fused and not refusal:
                return count, [replace(lowered[0][0], problems=[fused], names=names), *_fused_into(members)], obstacle
            obstacle = refusal
        return 1, lowered[0], obstacle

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
        work = LayerWork(group[0].name, group[0].op, "EXECUTED", "", builder.problems, names)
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
        return LayerWork(layer.name, layer.op, "EXECUTED", reason, builder.problems, names)

    def _idle(self, layer: BoundLayer) -> LayerWork:
        if not self._needed.isdisjoint(layer.steps):
            is_in_place = layer.name in self._model.placement.copied
            why = "its inputs are written in place" if is_in_place else "it moves no data"
            return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", why)
        if all(tensor.is_known for step in layer.steps for tensor in step.outputs if tensor):
            return LayerWork(layer.name, layer.op, "FOLDED", "known once the input shapes are")
        return LayerWork(layer.name, layer.op, "OPTIMIZED_OUT", "no output needs it")


def _fused_into(layers: Sequence[BoundLayer]) -> list[LayerWork]:
    return [LayerWork(layer.name, layer.op, "FUSED", f"runs in {layers[0].name!r}") for layer in layers[1:]]


def _needed_steps(binding: Binding) -> tuple[set[Step], Counter[BoundTensor]]:
    """With how often each tensor is read by them, or as an output."""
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
            hint = f" {NARROWING}" * (tensor.dtype == FLOAT64)
            raise step.operation.error(f"the type {tensor.dtype} is not supported.{hint}", UnsupportedError)
    if step.op not in LOWERINGS:
        raise step.operation.error(f"{step.op} is not supported.", UnsupportedError)
    if not all(is_found_empty(tensor.size) for tensor in outputs):
        LOWERINGS[step.op](builder, step)
    else:
        for tensor in outputs:
            builder.output(tensor)


_CHAINS: dict[str, Callable[[Chain], None]] = {
    "attention": partial(lower_attention, lower=_lower),
    "rms_norm": lower_rms_norm,
    "rotary": lower_rotary,
}
