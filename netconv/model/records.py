"""What a model remembers about its source and its conversion."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypedDict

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
class Source:
    """The ONNX file behind a model. The digest covers its external data."""

    path: Path
    sha256: str
    options: dict[str, Any] = field(default_factory=dict)
