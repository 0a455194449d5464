"""What a model records about a fused group, besides its members."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, TypeVar

# A fused pattern is a whole subgraph that one kernel computes.
PatternKind = Literal["attention", "rms_norm", "rotary"]
# A sequential group is one or more heads, each followed by the elementwise layers of its epilogue.
GroupKind = Literal["sequential", PatternKind]


@dataclass(frozen=True)
class Fusion:
    """The record that all members of one fused group share."""

    kind: GroupKind
    head: str  # the layer whose kernel runs the group. The members before it dequantize what the group reads.


class _GroupMember(Protocol):
    @property
    def name(self) -> str: ...

    @property
    def op(self) -> str: ...

    @property
    def fusion(self) -> Fusion | None: ...


_Member = TypeVar("_Member", bound=_GroupMember)


def head_of(group: Sequence[_Member]) -> _Member:
    """Returns the member that the group records as its head. In part of a group, it follows what is dequantized."""
    recorded = (member for member in group if member.fusion and member.fusion.head == member.name)
    return next(recorded, None) or next((member for member in group if member.op != "DequantizeLinear"), group[0])


def kind_of_group(group: Sequence[_GroupMember]) -> GroupKind:
    """Returns the kind that the group records. A layer on its own counts as sequential."""
    fusion = group[0].fusion
    return fusion.kind if fusion and len(group) > 1 else "sequential"
