"""How a fused group becomes kernels.

A group is one or two segments. A segment is a head and the elementwise layers that run in its store.
"""

from collections.abc import Collection, Sequence

from netconv.kernels.core.formula import RESULT, Expression
from netconv.model.binding import Step, Tensor
from netconv.model.limits import MOST_FUSED_OPERANDS
from netconv.model.node import Node
from netconv.model.ops.table import ELEMENTWISE, GROUP_HEADS
from netconv.model.types import FLOAT32
from netconv.runtime.lowering.builder import Builder
from netconv.runtime.lowering.elementwise import expression_of


def segments_of(group: Sequence[Node]) -> list[list[Node]]:
    segments: list[list[Node]] = []
    for node in group:
        if segments and node.op in ELEMENTWISE:
            segments[-1].append(node)
        else:
            segments.append([node])
    return segments


def fusion_obstacle(segment: Sequence[Node], steps: Sequence[Sequence[Step]], needed: Collection[Step]) -> str | None:
    """Why a segment, whose nodes have these steps, cannot be one kernel at the bound shapes."""
    if (
        segment[0].op not in GROUP_HEADS
        or any(len(node_steps) != 1 for node_steps in steps)
        or any(steps[0][0].outputs[1:])
    ):
        return f"the kernel of {segment[0].op} takes no other work"
    head, *members = (step for (step,) in steps)
    if not all(step in needed for step in (head, *members)):
        return "part of the group is constant or unused"
    inside = {step.result for step in (head, *members[:-1])}
    names = {node.name for node in segment}
    if any(reader.name not in names for node in segment[:-1] for reader in node.outputs[0].outputs):
        return "a later part of the group reads a value from its middle"
    if any(step.result.shape != head.result.shape for step in members):
        return "a value inside the group is broadcast to a larger shape"
    values = {tensor for step in members for tensor in (*step.data_inputs(), step.result)}
    if any(tensor.dtype != FLOAT32 for tensor in values):
        return "only float32 layers are fused"
    operands = values - inside - {members[-1].result}
    if sum(not (tensor.is_constant and tensor.size == 1) for tensor in operands) > MOST_FUSED_OPERANDS:
        return "it has too many operands for one kernel"
    return None


def epilogue(builder: Builder, head: Step, members: Sequence[Step]) -> tuple[Tensor, Tensor, Expression]:
    inside: dict[Tensor | None, Expression] = {head.result: RESULT}
    for step in members:
        inside[step.result] = expression_of(step, lambda tensor: inside.get(tensor) or builder.operand(tensor))
    return head.result, members[-1].result, inside[members[-1].result]
