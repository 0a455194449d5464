"""What a validation finds. `validate --json` prints these fields."""

from dataclasses import dataclass

from netconv.validation.blame import Blame
from netconv.validation.layers import Clipping, Diagnosis, LayerError
from netconv.validation.metrics import Comparison
from netconv.validation.quantized import Rounding


@dataclass(frozen=True)
class ReferenceResult:
    engine: str
    model: str
    outputs: list[Comparison]

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)


@dataclass(frozen=True)
class Substitution:
    """The error after `relu6-to-relu`, in its two parts."""

    layers: list[str]
    effect: list[Comparison]  # the source with Relu, against the source
    numerical: list[Comparison]  # netconv, against the source with Relu


@dataclass(frozen=True)
class Sensitivity:
    """Why a model is judged by its layers: no engine's rounding leaves its outputs within the tolerance."""

    outputs: list[Comparison]  # the reference with its long sums in float64, against itself without
    worst_layer: LayerError  # fed the reference's inputs


@dataclass(frozen=True)
class Validation:
    passed: bool
    tolerance: float
    references: list[ReferenceResult]
    substitution: Substitution | None
    notices: list[str]
    first_overflow: str | None  # the layer, in half precision
    layers: list[LayerError] | None = None
    first_divergent: str | None = None
    relu6: list[Clipping] | None = None
    diagnosis: Diagnosis | None = None
    blame: Blame | None = None
    sensitivity: Sensitivity | None = None
    rounding: Rounding | None = None  # for a quantized model that is judged by its layers
