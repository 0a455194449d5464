"""How a fused group becomes kernels.

A group is one or more segments. A segment is a head and the elementwise layers that run in its store. Before them
may stand DequantizeLinear layers, whose readers then take the codes.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace

from netconv.analysis.bound import BoundTensor, Step
from netconv.base.limits import MOST_FUSED_OPERANDS
from netconv.ir.operation import Operation
from netconv.ir.ops.quantization import DEQUANTIZE, RESCALING, SUMS_INTEGERS
from netconv.ir.ops.table import ELEMENTWISE, GROUP_HEADS, LINEAR
from netconv.ir.types import FLOAT32, FLOAT64, NARROW_INTEGERS
from netconv.kernels.core.formula import RESULT, Expression, term
from netconv.runtime.compiler.lowering.builder import Builder
from netconv.runtime.compiler.lowering.operators.elementwise import expression_of
from netconv.runtime.compiler.lowering.operators.quantization import rescaled


@dataclass(frozen=True)
class BoundLayer:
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
        if segments and layer.op in ELEMENTWISE | RESCALING:
            segments[-1].append(layer)
        else:
            segments.append([layer])
    return segments


def leaks(layers: Sequence[BoundLayer], reads: Counter[BoundTensor]) -> bool:
    """Whether a value other than the last layer's is read outside them."""
    inside = Counter(tensor for layer in layers for step in layer.steps for tensor in step.data_inputs())
    return any(reads[t] > inside[t] for layer in layers[:-1] for step in layer.steps for t in step.outputs if t)


def fusion_obstacle(segment: Sequence[BoundLayer], needed: Collection[Step], reads: Counter[BoundTensor]) -> str | None:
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
    floats = (tensor for step in members for tensor in _floats_of(step, head))
    if any(tensor.dtype != FLOAT32 for tensor in floats) or any(t.dtype == FLOAT64 for t in head.data_inputs()):
        return "only float32 layers are fused"
    results = {step.result for step in (head, *members)}
    if any(not results.isdisjoint(step.inputs[1:]) for step in members if step.op in RESCALING):
        return "it computes a scale that it uses"
    operands = {tensor for step in members for tensor in step.data_inputs()} - results
    if sum(not (tensor.is_constant and tensor.size == 1) for tensor in operands) > MOST_FUSED_OPERANDS:
        return "it has too many operands for one kernel"
    return None


def _floats_of(member: Step, head: Step) -> list[BoundTensor]:
    """What it reads and writes, apart from the integers that a store can hold."""
    if member.op in RESCALING:
        return [*member.data_inputs()[member.op == DEQUANTIZE : 2], *[member.result] * (member.op == DEQUANTIZE)]
    is_first_cast = member.op == "Cast" and head.op in SUMS_INTEGERS and member.inputs[0] is head.result
    return [*member.data_inputs()[is_first_cast:], member.result]


def is_deferrable(layer: BoundLayer, readers: Sequence[BoundLayer], reads: Counter[BoundTensor]) -> bool:
    """Whether these readers can do the work of a DequantizeLinear."""
    step, *others = layer.steps
    if others or step.op != DEQUANTIZE or step.result.dtype != FLOAT32 or not step.inputs[0]:
        return False
    if "int" not in step.inputs[0].dtype.name or step.inputs[0].dtype.itemsize > 2:
        return False
    inside = sum(tensor is step.result for reader in readers for own in reader.steps for tensor in own.data_inputs())
    is_on_device = step.inputs[0].dtype in NARROW_INTEGERS and not step.attrs["block_size"]
    return 0 < reads[step.result] <= inside and (step.result.is_constant or is_on_device)


def epilogue(builder: Builder, head: Step, members: Sequence[Step]) -> tuple[BoundTensor, BoundTensor, Expression]:
    inside: dict[BoundTensor | None, Expression] = {head.result: RESULT}

    def operand(tensor: BoundTensor | None) -> Expression:
        return inside.get(tensor) or builder.operand(tensor)

    for step in members:
        if step.op in RESCALING:
            inside[step.result] = rescaled(builder, step, operand(step.inputs[0]), follows_sums=head.op in LINEAR)
        elif step.op == "Cast" and inside.get(step.inputs[0]) is RESULT:  # which may be a sum of integers
            inside[step.result] = term("{0}", RESULT)
        else:
            inside[step.result] = expression_of(step, operand)
    return head.result, members[-1].result, inside[members[-1].result]
