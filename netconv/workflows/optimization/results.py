"""What a search has found, as plain data."""

import math
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from netconv.ir.graph import Model

Goal = Literal["speed", "size"]


@dataclass(frozen=True)
class ScoreDrop:
    """Accuracy in points, or a metric in its own unit."""

    reference: float  # of the float model
    score: float
    mean: float
    low: float  # of the drop's 95% interval
    high: float


@dataclass(frozen=True)
class Loss:
    """How a candidate compares with the float model on one part of the data."""

    items: int
    error: float  # the worst item's, as `validate` measures it
    divergence: float | None  # if the first output has classes
    usage: float  # the share of the budget, with room for other data
    drop: ScoreDrop | None = None


@dataclass(frozen=True)
class Candidate:
    name: str
    layers: dict[str, int]  # how many have each form
    bytes: int
    ms: float
    speedup: float  # over the float model, in alternating runs
    loss: Loss  # on the search's items


@dataclass(frozen=True, kw_only=True)
class Optimization:
    goal: Goal
    max_drop: float | None
    max_error: float | None
    has_metric: bool
    device: str
    candidates: list[Candidate]  # the float model first
    winner: Candidate
    held_out: Loss  # of the winner, on items that neither calibration nor the search has seen
    calibration_items: int
    options: dict[str, Any]  # the keywords of `convert` that make the winner
    command: str | None  # the same as a command, if the source and the inputs are files
    notes: list[str]
    model: Model = field(repr=False)

    @property
    def has_helped(self) -> bool:
        return bool(self.winner.layers)

    def as_json(self) -> dict[str, Any]:
        def plain(value: Any) -> Any:
            if isinstance(value, Candidate | Loss):
                return asdict(value, dict_factory=lambda pairs: {key: plain(each) for key, each in pairs})
            if isinstance(value, list):
                return list(map(plain, value))
            return None if isinstance(value, float) and not math.isfinite(value) else value

        return {name: plain(value) for name, value in vars(self).items() if name != "model"} | {
            "has_helped": self.has_helped
        }
