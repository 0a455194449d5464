"""How a fused group becomes kernels.

A group is one or two segments. A segment is a head and the elementwise layers that run in its store.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from netconv.kernels.core.formula import RESULT, Expression
from netconv.model.bound import Step, Tensor
from netconv.model.limits import MOST_FUSED_OPERANDS
from netconv.model.operation import Operation
from netconv.model.ops.table import ELEMENTWISE, GROUP_HEADS
from netconv.model.types import FLOAT32, FLOAT64
from netconv.runtime.lowering.builder import Builder
from netconv.runtime.lowering.elementwise import expression_of


@dataclass(frozen=True)
class BoundLayer:
    operation: Operation
    steps: Sequence[Step]
    sources: Sequence[str]  # the source layers whose work it does
    results: Mapping[str, Tensor]  # by their names in the model

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def op(self) -> str:
        return self.operation.op


def groups_in_branch(choice: BoundLayer, sources: Callable[[Operation], list[str]]) -> list[list[BoundLayer]]:
    """The layers that an If has come to at these shapes, and then the If itself, which hands on their results."""
    inner = [(step, *step.inner) for step in choice.steps if step.inner]
    groups: list[list[BoundLayer]] = []
    for _, group in itertools.groupby(inner, lambda entry: id(entry[2])):
        groups.append([])
        for entries in (list(entries) for _, entries in itertools.groupby(group, lambda entry: id(entry[1]))):
            steps, layer = [step for step, *_ in entries], entries[0][1]
            results = zip(layer.outputs, steps[0].outputs, strict=False) if len(steps) == 1 else ()
            named = {name: tensor for name, tensor in results if tensor}
            groups[-1].append(BoundLayer(layer, steps, [*sources(layer), *choice.sources], named))
    return [*groups, [replace(choice, steps=[step for step in choice.steps if not step.inner])]]


def segments_of(group: Sequence[BoundLayer]) -> list[list[BoundLayer]]:
    segments: list[list[BoundLayer]] = []
    for layer in group:
        if segments and layer.op in ELEMENTWISE:
            segments[-1].append(layer)
        else:
            segments.append([layer])
    return segments


def leaks(layers: Sequence[BoundLayer], reads: Counter[Tensor]) -> bool:
    """Whether a value other than the last layer's is read outside them."""
    inside = Counter(tensor for layer in layers for step in layer.steps for tensor in step.data_inputs())
    return any(reads[t] > inside[t] for layer in layers[:-1] for step in layer.steps for t in step.outputs if t)


def fusion_obstacle(segment: Sequence[BoundLayer], needed: Collection[Step], reads: Counter[Tensor]) -> str | None:
    """Why a segment cannot be one kernel at the bound shapes."""
    is_simple = all(len(layer.steps) == 1 for layer in segment) and not any(segment[0].steps[0].outputs[1:])
    if segment[0].op not in GROUP_HEADS or not is_simple:
        return f"the kernel of {segment[0].op} takes no other work"
    head, *members = (layer.steps[0] for layer in segment)
    if not all(step in needed for step in (head, *members)):
        return "part of the group is constant or unused"
    if leaks(segment, reads):
        return "a later part of the group reads a value from its middle"
    if any(step.result.shape != head.result.shape for step in members):
        return "a value inside the group is broadcast to a larger shape"
    values = {tensor for step in members for tensor in (*step.data_inputs(), step.result)}
    if any(tensor.dtype != FLOAT32 for tensor in values) or any(t.dtype == FLOAT64 for t in head.data_inputs()):
        return "only float32 layers are fused"
    operands = values - {step.result for step in (head, *members)}
    if sum(not (tensor.is_constant and tensor.size == 1) for tensor in operands) > MOST_FUSED_OPERANDS:
        return "it has too many operands for one kernel"
    return None


def epilogue(builder: Builder, head: Step, members: Sequence[Step]) -> tuple[Tensor, Tensor, Expression]:
    inside: dict[Tensor | None, Expression] = {head.result: RESULT}
    for step in members:
        inside[step.result] = expression_of(step, lambda tensor: inside.get(tensor) or builder.operand(tensor))
    return head.result, members[-1].result, inside[members[-1].result]
