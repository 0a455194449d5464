"""A fused group at the bound shapes: its layers, the check that it still holds, and its epilogues."""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from netconv.analysis.bound import BoundTensor, Step
from netconv.ir.fusion import Fusion, GroupKind
from netconv.ir.fusion_check import Member, Operand, dequantize_obstacle, fusion_obstacle
from netconv.ir.operation import Operation
from netconv.ir.ops.quantization import RESCALING
from netconv.ir.ops.table import LINEAR
from netconv.ir.types import FLOAT16
from netconv.kernels.core.formula import RESULT, Expression, term
from netconv.runtime.compiler.lowering.builder import Builder
from netconv.runtime.compiler.lowering.operators.elementwise import expression_of
from netconv.runtime.compiler.lowering.operators.quantization import rescaled

# Engines differ in how they round the results of these, so a quantizer after one need not divide exactly.
_INEXACT = LINEAR | {"LayerNormalization", "Mul"}


@dataclass(frozen=True)
class BoundLayer:
    """A layer of the model, with the steps that binding has made of it."""

    operation: Operation
    steps: Sequence[Step]
    sources: Sequence[str]  # the source layers whose work it does
    results: Mapping[str, BoundTensor]  # by their names in the model

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def op(self) -> str:
        return self.operation.op

    @property
    def fusion(self) -> Fusion | None:
        return self.operation.fusion


def groups_in_branch(choice: BoundLayer, sources: Callable[[Operation], list[str]]) -> list[list[BoundLayer]]:
    """Lists the groups of the branch that an If takes at these shapes, then the If, which hands on their results."""
    inner = [(step, *step.inner) for step in choice.steps if step.inner]
    groups: list[list[BoundLayer]] = []
    for _, group in itertools.groupby(inner, lambda entry: id(entry[2])):
        groups.append([])
        for entries in (list(entries) for _, entries in itertools.groupby(group, lambda entry: id(entry[1]))):
            steps = [step for step, *_ in entries]
            layer = entries[0][1]
            results = zip(layer.outputs, steps[0].outputs, strict=False) if len(steps) == 1 else ()
            named = {name: tensor for name, tensor in results if tensor}
            groups[-1].append(BoundLayer(layer, steps, [*sources(layer), *choice.sources], named))
    return [*groups, [replace(choice, steps=[step for step in choice.steps if not step.inner])]]


class GroupChecker:
    """Applies the passes' own fusion check to bound layers."""

    def __init__(self, needed: Collection[Step], reads: Counter[BoundTensor]) -> None:
        self._needed = needed
        self._reads = reads

    def obstacle(self, kind: GroupKind, layers: Sequence[BoundLayer]) -> str | None:
        """Returns why the layers cannot be one kernel of this kind at the bound shapes, or None if they can."""
        steps = self.needed_steps(layers)
        if kind == "sequential":
            if decomposed := [layer for layer in layers if len(layer.steps) != 1]:
                return f"{decomposed[0].name!r} runs as several steps"
            if len(steps) < len(layers):
                return "part of the group is constant or unused"
        inside = _reads_by(steps)
        intermediates = [tensor for step in self.needed_steps(layers[:-1]) for tensor in step.outputs if tensor]
        escaping = {tensor.name for tensor in intermediates if self._reads[tensor] > inside[tensor]}

        def escape(name: str) -> str | None:
            return "a value from the middle of the group is read later" if name in escaping else None

        return fusion_obstacle(kind, list(map(_as_member, steps)), escape)

    def dequantize_obstacle(self, layer: BoundLayer, readers: Sequence[BoundLayer]) -> str | None:
        """Returns why the readers cannot do the work of this DequantizeLinear, or None if they can."""
        step, *others = layer.steps
        if others:
            return f"{layer.name!r} runs as several steps"
        is_constant = step.result.is_constant
        has_blocks = bool(step.attrs.get("block_size"))
        if obstacle := dequantize_obstacle(_as_member(step), is_constant=is_constant, has_blocks=has_blocks):
            return obstacle
        if not 0 < self._reads[step.result] <= _reads_by(self.needed_steps(readers))[step.result]:
            return "its result is unused, or is read outside the group"
        return None

    def needed_steps(self, layers: Sequence[BoundLayer]) -> list[Step]:
        """Lists the layers' steps that some output needs, in order."""
        return [step for layer in layers for step in layer.steps if step in self._needed]


def _reads_by(steps: Sequence[Step]) -> Counter[BoundTensor]:
    return Counter(tensor for step in steps for tensor in step.data_inputs())


def _as_member(step: Step) -> Member:
    return Member(step.op, list(map(_as_operand, step.inputs)), list(map(_as_operand, step.outputs)))


def _as_operand(tensor: BoundTensor | None) -> Operand | None:
    if tensor is None:
        return None
    return Operand(tensor.name, tensor.dtype, tensor.shape, is_literal=tensor.is_constant and tensor.size == 1)


def epilogue(builder: Builder, head: Step, members: Sequence[Step]) -> tuple[BoundTensor, BoundTensor, Expression]:
    """Returns the head's result, the tensor that is stored in its place, and the expression from one to the other."""
    inside: dict[BoundTensor | None, Expression] = {head.result: RESULT}

    def operand(tensor: BoundTensor | None) -> Expression:
        return inside.get(tensor) or builder.operand(tensor)

    is_inexact = head.op in _INEXACT
    for step in members:
        if step.op in RESCALING:
            inside[step.result] = rescaled(builder, step, operand(step.inputs[0]), is_inexact=is_inexact)
        elif step.op == "Cast" and inside.get(step.inputs[0]) is RESULT:  # which may be a sum of integers
            inside[step.result] = term("{0}", RESULT)
        elif step.op == "Cast" and step is members[-1] and step.result.dtype == FLOAT16:  # the store rounds it
            inside[step.result] = operand(step.inputs[0])
        else:
            inside[step.result] = expression_of(step, operand)
            is_inexact = is_inexact or step.op in _INEXACT
    return head.result, members[-1].result, inside[members[-1].result]
