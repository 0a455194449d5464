"""The one check of whether layers may run as one kernel.

The passes apply it with the inferred types, before they make a group. The runtime applies it again with the exact
shapes, since a file may list any layers as a group.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar

from netconv.base.limits import MOST_FUSED_OPERANDS
from netconv.ir.fusion import GroupKind, PatternKind, head_of, kind_of_group
from netconv.ir.operation import Operation
from netconv.ir.ops.quantization import DEQUANTIZE, QUANTIZE, RESCALING, SUMS_INTEGERS
from netconv.ir.ops.table import ELEMENTWISE, GROUP_HEADS
from netconv.ir.types import FLOAT16, FLOAT32, FLOAT64, NARROW_INTEGERS, Dimensions, DType

# A tiled kernel repeats the group's code for each of its registers.
LARGEST_GROUP = 16
EPILOGUE_OPERATORS = ELEMENTWISE | RESCALING

_ONLY_FLOAT32 = "only float32 layers are fused"
# The operators that each pattern is built around. It has exactly these of their types, in this order.
_PATTERN_CORES: Mapping[PatternKind, Sequence[str]] = {
    "attention": ("MatMul", "Softmax", "MatMul"),
    "rms_norm": ("ReduceMean",),
    "rotary": ("Concat",),
}


@dataclass(frozen=True)
class Operand:
    """A tensor, as far as the check needs to know it."""

    name: str
    dtype: DType | None
    shape: Dimensions | None
    is_literal: bool  # a single constant number, which goes into the kernel's source


@dataclass(frozen=True)
class Member:
    """A layer, as far as the check needs to know it. An omitted input or output is None."""

    op: str
    inputs: Sequence[Operand | None]
    outputs: Sequence[Operand | None]

    @property
    def result(self) -> Operand:
        assert self.outputs[0] is not None
        return self.outputs[0]


class _HasOperator(Protocol):
    @property
    def op(self) -> str: ...


_Layer = TypeVar("_Layer", bound=_HasOperator)


def split_at_heads(layers: Sequence[_Layer]) -> list[list[_Layer]]:
    """Splits a sequential group into units. A unit is a head and the elementwise layers of its epilogue."""
    units: list[list[_Layer]] = []
    for layer in layers:
        if units and layer.op in EPILOGUE_OPERATORS:
            units[-1].append(layer)
        else:
            units.append([layer])
    return units


def split_at_quantized(group: Sequence[Operation]) -> list[list[Operation]]:
    """Splits a group wherever a further head reads values that the group has quantized.

    Each part starts with the DequantizeLinear layers whose results it is the first to read.
    """
    if kind_of_group(group) != "sequential":
        return [list(group)]
    start = group.index(head_of(group))
    parts = [[group[start]]]
    for layer in group[start + 1 :]:
        last = parts[-1][-1]
        is_link = len(parts[-1]) > 1 and last.op == DEQUANTIZE and last.outputs[:1] == layer.inputs[:1]
        if is_link and layer.op not in EPILOGUE_OPERATORS:
            parts.append([parts[-1].pop()])
        parts[-1].append(layer)
    for source in reversed(group[:start]):
        readers = (part for part in parts if any(source.outputs[0] in layer.inputs for layer in part))
        next(readers, parts[0]).insert(0, source)
    return parts


def fusion_obstacle(kind: GroupKind, members: Sequence[Member], escape: Callable[[str], str | None]) -> str | None:
    """Returns why the members, from the head on, cannot be one kernel of this kind, or None if they can.

    Given the name of a member's output, `escape` says why that value has to be stored, if it has to.
    """
    obstacle = _sequential_obstacle(members) if kind == "sequential" else _pattern_obstacle(kind, members)
    intermediates = (output.name for member in members[:-1] for output in member.outputs if output)
    return obstacle or next(filter(None, map(escape, intermediates)), None)


def dequantize_obstacle(member: Member, *, is_constant: bool, has_blocks: bool) -> str | None:
    """Returns why a group's kernel cannot do the work of a DequantizeLinear as it reads, or None if it can."""
    dtype = member.inputs[0].dtype if member.op == DEQUANTIZE and member.inputs[0] else None
    if dtype is None or "int" not in dtype.name or dtype.itemsize > 2:
        return "a kernel dequantizes only integers of up to 16 bits"
    if member.result.dtype != FLOAT32:
        return _ONLY_FLOAT32
    if not is_constant and (has_blocks or dtype not in NARROW_INTEGERS):
        return "only weights may be quantized in blocks, or to fewer than 8 bits"
    return None


def _pattern_obstacle(kind: PatternKind, members: Sequence[Member]) -> str | None:
    """Checks the core of a pattern. What its kernel needs of the exact shapes is left to its lowering."""
    wanted = _PATTERN_CORES[kind]
    core = [member for member in members if member.op in wanted]
    if [member.op for member in core] != list(wanted):
        return f"a group of the kind {kind} must have exactly these layers at its core: {', '.join(wanted)}"
    if any(member.result.dtype != FLOAT32 for member in core):
        return _ONLY_FLOAT32
    return None


def _sequential_obstacle(members: Sequence[Member]) -> str | None:
    if any(any(member.outputs[1:]) or not member.outputs[0] for member in members):
        return "a layer has a second output"
    units = split_at_heads(members)
    if len(units) > 1 and any(head.result.dtype != FLOAT32 for head, *_ in units):
        return _ONLY_FLOAT32
    for head, *epilogue in units:
        if obstacle := _epilogue_obstacle(head, epilogue):
            return obstacle
    if any(len(unit) > LARGEST_GROUP for unit in units):
        return f"a group holds at most {LARGEST_GROUP} layers for each head"
    read = {tensor.name for member in members[1:] for tensor in member.inputs if tensor and not tensor.is_literal}
    if len(read - {member.result.name for member in members}) > MOST_FUSED_OPERANDS:
        return f"a group reads at most {MOST_FUSED_OPERANDS} other tensors"
    return None


def _epilogue_obstacle(head: Member, epilogue: Sequence[Member]) -> str | None:
    if head.op not in GROUP_HEADS:
        return f"the kernel of {head.op} takes no other work"
    if any(tensor and tensor.dtype is not None and tensor.dtype == FLOAT64 for tensor in head.inputs):
        return _ONLY_FLOAT32
    results = {member.result.name for member in (head, *epilogue)}
    for previous, member in itertools.pairwise([head, *epilogue]):
        if any(tensor and tensor.dtype != FLOAT32 for tensor in _float_operands(member, head)):
            return _ONLY_FLOAT32
        if _changes_shape(head.result.shape, member.result.shape):
            return f"{previous.result.name!r} is broadcast to a larger shape"
        if member.op in RESCALING and any(tensor and tensor.name in results for tensor in member.inputs[1:]):
            return "it computes a scale that it uses"
    return None


def _float_operands(member: Member, head: Member) -> Sequence[Operand | None]:
    """Lists what a member of an epilogue reads and writes, apart from the integers that an epilogue can hold."""
    if member.op == QUANTIZE:
        return member.inputs[:2]
    if member.op == DEQUANTIZE:
        return [member.inputs[1], member.result]
    if member.op == "Cast" and head.op in SUMS_INTEGERS and member.inputs[0] == head.result:
        return [member.result]
    if member.op == "Cast" and member.result.dtype == FLOAT16:  # the store rounds it
        return member.inputs
    return [*member.inputs, member.result]


def _changes_shape(before: Dimensions | None, after: Dimensions | None) -> bool:
    """Tells whether the shapes are known to differ. A 1 that becomes a dynamic size counts as a difference."""
    if before is None or after is None:
        return False
    if len(before) != len(after):
        return True
    for old, new in zip(before, after, strict=True):
        is_dynamic = isinstance(old, str | None) or isinstance(new, str | None)
        if old != new and (not is_dynamic or old == 1):
            return True
    return False
