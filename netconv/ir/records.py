"""What a model remembers about its source and its conversion."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from netconv.ir.types import Array, Shape

Outcome = Literal["applied", "declined", "disabled"]
DecisionJson = TypedDict("DecisionJson", {"pass": str, "layers": list[str], "outcome": Outcome, "reason": str})


@dataclass(frozen=True)
class Decision:
    """What one pass did to some layers, or why it did nothing."""

    pass_name: str
    layers: tuple[str, ...]
    outcome: Outcome
    reason: str = ""

    def as_json(self) -> DecisionJson:
        return {"pass": self.pass_name, "layers": list(self.layers), "outcome": self.outcome, "reason": self.reason}


@dataclass(frozen=True)
class SourceLayer:
    """A layer as the source had it, with the other names that select it."""

    name: str
    type: str
    tensors: tuple[str, ...] = ()
    modules: tuple[str, ...] = ()
    is_float16: bool = False  # the source computes it in float16, and the model in float32


@dataclass(frozen=True)
class TrainingState:
    """An input that is a state in every session, as a training step's weights are."""

    output: str  # the output that gives its next value
    initial: Array | None = None  # None stands for zeros
    axes: Shape = ()  # the order in which it has the axes of the source's weight; empty for the source's own


@dataclass(frozen=True)
class Source:
    """The ONNX file behind a model. The digest covers its external data."""

    path: Path
    sha256: str
    options: dict[str, Any] = field(default_factory=dict)
    keeper: object = field(default=None, compare=False)  # keeps a temporary file alive; no saved model may name it
