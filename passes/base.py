"""What a pass is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

from netconv.ir.graph import Model
from netconv.ir.node import Node, Tensor
from netconv.ir.patch import Patch


@dataclass(frozen=True)
class Rewrite:
    """A change made by hand, such as a mark. The driver applies it, unless a layer is disabled or a value escapes."""

    layers: Sequence[Node]
    apply: Callable[[], object]
    vanishing: Sequence[Tensor] = ()  # values that will no longer exist
    reason: str = ""


@dataclass(frozen=True)
class Refusal:
    """The pattern is there, but the rewrite would be wrong or would not pay."""

    layers: Sequence[Node]
    reason: str


@dataclass(frozen=True)
class Partial:
    """A match that can do without some parts. The driver tells `build` which are disabled, and why."""

    parts: Mapping[int, Sequence[Node]]
    build: Callable[[Mapping[int, str]], Rewrite | Refusal]


Match = Patch | Rewrite | Refusal | Partial | None


class Stage(Enum):
    """The passes of a stage share one walk over the graph, so each sees what the others just did."""

    CLEAN = auto()  # repeats until nothing changes
    FOLD = auto()
    ROUND = auto()  # once the weights are final
    PATTERN = auto()  # whole patterns, before FUSE takes their layers one by one
    FUSE = auto()
    FEED = auto()  # what a group reads, once its head and its end are settled
    PLACE = auto()


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    stage: Stage
    match: Callable[[Model, Node], Match]  # looks at one node, and changes nothing itself
    default: bool = True
