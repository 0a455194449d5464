"""What a pass is."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum, auto

import onnx_graphsurgeon as gs

from netconv.model.graph import Model


@dataclass(frozen=True)
class Rewrite:
    """A change that the driver applies, unless a layer is disabled or a vanishing value escapes."""

    layers: Sequence[gs.Node]
    apply: Callable[[], object]
    vanishing: Sequence[gs.Tensor] = ()  # values that will no longer exist
    reason: str = ""


@dataclass(frozen=True)
class Refusal:
    """The pattern is there, but the rewrite would be wrong or would not pay."""

    layers: Sequence[gs.Node]
    reason: str


@dataclass(frozen=True)
class Partial:
    """A match that can do without some parts. The driver tells `build` which are disabled, and why."""

    parts: Mapping[int, Sequence[gs.Node]]
    build: Callable[[Mapping[int, str]], Rewrite | Refusal]


Match = Rewrite | Refusal | Partial | None


class Stage(Enum):
    """The passes of a stage share one walk over the graph, so each sees what the others just did."""

    CLEAN = auto()  # repeats until nothing changes
    FOLD = auto()
    FUSE = auto()
    PLACE = auto()


@dataclass(frozen=True)
class Pass:
    name: str
    summary: str
    stage: Stage
    match: Callable[[Model, gs.Node], Match]  # looks at one node, and changes nothing itself
    default: bool = True
