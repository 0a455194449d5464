"""What a validation finds. `validate --json` prints these fields."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from netconv.workflows.validation.blame import Blame
from netconv.workflows.validation.layers import Clipping, Diagnosis, LayerError
from netconv.workflows.validation.metrics import Comparison
from netconv.workflows.validation.quantized import Rounding

Cause = Literal[
    "same-draws",
    "equal-scores",
    "near-threshold",
    "float64-reference",
    "integer-operators-in-floats",
    "rounding-noise",
    "sensitive-model",
    "quantized-rounding",
    "extreme-input",
    "weak-outputs",
    "relu-near-zero",
    "pytorch-rounding",
    "inherited-error",
    "lossy-layers",
]
CLOSE_SCORES: tuple[Cause, ...] = ("equal-scores", "near-threshold")  # in the order in which they are tried
# What --blame restores: outputs within the tolerance, the reference's accuracy within the noise, or --max-drop.
Goal = Literal["agreement", "accuracy", "budget"]


@dataclass(frozen=True)
class Explanation:
    """Something other than plain agreement of the outputs that a verdict rests on."""

    kind: Cause
    text: str


@dataclass(frozen=True)
class Ran:
    """What computed the outputs that were checked."""

    engine: str  # "netconv", "onnxruntime" or "onnx.reference"
    model: str
    device: str | None = None
    precision: str | None = None
    widened: list[str] = field(default_factory=list)  # the layers that left half precision for float32
    reason: str | None = None  # why it is not netconv


@dataclass(frozen=True)
class ReferenceResult:
    engine: str  # the option that named it: "torch" or "onnx"
    model: str
    outputs: list[Comparison]
    runner: str  # "pytorch", "onnxruntime" or "onnx.reference"
    changes: list[str]  # how what ran differs from the file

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
    """Why a model is compared by its layers: rounding alone moves its outputs past the tolerance."""

    outputs: list[Comparison]  # the reference with other rounding, against itself
    worst_layer: LayerError  # fed the reference's inputs


@dataclass(frozen=True)
class FolderResult:
    files: int
    failed: int
    worst_file: str  # the validation's other fields are about this one
    top1_agreement: float | None  # the share of items whose top class is the reference's
    explained: int  # of the files that pass, those whose mismatch has an explanation
    unexamined: int  # of the files that fail, those for which none was sought, since others had failed
    not_finite: int  # of the files that fail, those with NaN or infinity unlike the reference's
    items: int  # that have class scores
    divergence: float | None  # the mean KL divergence of those from the reference's, where it is finite
    advice: str | None  # how to give a budget, if a lossy model fails for want of one


@dataclass(frozen=True)
class Accuracy:
    """The shares of the items that were classified correctly, from 0 to 1."""

    items: int
    top1: float
    top5: float
    reference_top1: float
    reference_top5: float

    @property
    def is_lower(self) -> bool:
        return self.top1 < self.reference_top1


@dataclass(frozen=True)
class AccuracyDrop:
    """How far the top-1 accuracy is below the reference's, in points. It is negative if the accuracy is higher."""

    points: float
    low: float  # of the 95% interval
    high: float
    lost: int  # the items that only the reference gets right
    gained: int  # and that only the model does
    is_noise: bool  # by an exact test on those items
    max_drop: float | None

    @property
    def is_real_loss(self) -> bool:
        return self.points > 0 and not self.is_noise

    @property
    def is_over_budget(self) -> bool:
        return self.max_drop is not None and self.points > self.max_drop

    @property
    def is_undecided(self) -> bool:
        """Whether the interval has values on both sides of the budget."""
        return self.max_drop is not None and self.low <= self.max_drop < self.high


@dataclass(frozen=True)
class Verdict:
    passed: bool

    def __bool__(self) -> bool:
        return self.passed

    def as_json(self) -> dict[str, Any]:
        return asdict(self)


@dataclass(frozen=True)
class Validation(Verdict):
    tolerance: float
    references: list[ReferenceResult]
    substitution: Substitution | None
    notices: list[str]
    first_overflow: str | None  # the layer, in half precision
    ran: Ran
    inputs: list[str]  # each that was compared, in words. The figures are about the last if it failed, else the first.
    strict: bool
    explanations: list[Explanation]
    missing_evidence: str | None = None  # why it fails, though the outputs agree
    layers: list[LayerError] | None = None
    first_divergent: str | None = None
    relu6: list[Clipping] | None = None
    diagnosis: Diagnosis | None = None
    blame: Blame | None = None
    sensitivity: Sensitivity | None = None
    rounding: Rounding | None = None  # for a quantized model that is compared by its layers
    folder: FolderResult | None = None
    accuracy: Accuracy | None = None
    drop: AccuracyDrop | None = None
    lossy: list[str] = field(default_factory=list)  # what changes the model's results on purpose
    applies_tolerance: bool = True  # or else --max-drop alone decides
    blame_goal: Goal | None = None
    blame_note: str | None = None  # why it ran no trial, or what the model that it advises loses
