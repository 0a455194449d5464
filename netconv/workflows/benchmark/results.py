"""The result of a benchmark. `bench --json` prints these fields, except those that do not apply to it."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

from pydantic import TypeAdapter

from netconv.runtime.inspection.peaks import Peaks
from netconv.workflows.benchmark.profile import LayerProfile


@dataclass(frozen=True, kw_only=True)
class Times:
    median_ms: float
    min_ms: float
    max_ms: float
    spread_ms: float
    items_per_second: float | None = None
    noisy: bool | None = None
    total_ms: float | None = None  # with `sweep`
    # With `decode`:
    prompt_ms: float | None = None
    steps_per_second: float | None = None
    same_tokens: bool | None = None


@dataclass(frozen=True, kw_only=True)
class PeerTimes(Times):
    engine: str
    speedup: float  # netconv's speed, where this engine's is 1
    speedup_as_arrays: float | None = None


@dataclass(frozen=True)
class LayerTimes(LayerProfile):
    phase: str | None = None  # in a training step


@dataclass(frozen=True)
class Sweep:
    dimension: str
    least: int
    most: int


@dataclass(frozen=True, kw_only=True)
class Benchmark(Times):
    model: str
    device: str
    precision: str
    widened: list[str]  # the layers that left half precision for float32
    warmup: int
    peers: list[PeerTimes]
    iters: int | None = None
    batch: int | None = None
    feed: str | None = None
    tuned: bool | None = None
    stages_ms: dict[str, float] | None = None
    bottleneck: str | None = None
    activation_bytes: int | None = None
    phases_ms: dict[str, float] | None = None
    roofs: Peaks | None = None  # the device's roofline peaks
    layers: list[LayerTimes] | None = None
    sweep: Sweep | None = None
    # With `decode`:
    decode: int | None = None
    state: dict[str, str] | None = None
    as_arrays: Times | None = None
    tokens: list[Any] | None = None
    gigabytes_per_second: float | None = None
    roof_gigabytes_per_second: float | None = None
    roof_share: float | None = None
    _report: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, report: dict[str, Any]) -> Self:
        return replace(TypeAdapter(cls).validate_python(report), _report=report)

    def as_json(self) -> dict[str, Any]:
        return self._report
