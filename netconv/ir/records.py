"""What a model remembers about its source and its conversion."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

from netconv.ir.types import Array, Shape

Outcome = Literal["applied", "declined", "disabled"]
DecisionJson = TypedDict("DecisionJson", {"pass": str, "layers": list[str], "outcome": Outcome, "reason": str})


@dataclass(frozen=True)
class Decision:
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


@dataclass(frozen=True)
class OwnState:
    """An input that is a state in every session, as a training step's weights are."""

    output: str  # that gives its next value
    initial: Array | None = None  # or else zeros
    axes: Shape = ()  # of the source's weight, in the order that it has them; empty if that is the source's


@dataclass(frozen=True)
class Source:
    """The ONNX file behind a model. The digest covers its external data."""

    path: Path
    sha256: str
    options: dict[str, Any] = field(default_factory=dict)
    keeper: object = field(default=None, compare=False)  # of a temporary file, which no saved model may name
