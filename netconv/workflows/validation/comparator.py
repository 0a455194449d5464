"""Compares one run's outputs with the references', and looks for harmless causes of a mismatch."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from netconv.base.errors import NetconvError
from netconv.ir.types import Array
from netconv.passes.fold.relu6_to_relu import RELU6_TO_RELU, substituted_layers
from netconv.peers.choices import Choices
from netconv.peers.exact import exact_torch_runner
from netconv.peers.onnx_edits import nested_nodes
from netconv.peers.pytorch import TorchModel, torch_reference
from netconv.peers.runner import Reference
from netconv.workflows.conversion.original import recorded_source, source_for
from netconv.workflows.validation.choices import random_layers
from netconv.workflows.validation.evidence import jittered
from netconv.workflows.validation.lossy import advice, lossy_causes
from netconv.workflows.validation.metrics import NOT_FINITE, Comparison, compare
from netconv.workflows.validation.quantized import needs_quantized_comparison
from netconv.workflows.validation.references import onnx_reference, source_reference
from netconv.workflows.validation.results import (
    CLOSE_SCORES,
    Cause,
    Explanation,
    ReferenceResult,
    Substitution,
    Validation,
)
from netconv.workflows.validation.subject import Subject

log = logging.getLogger(__name__)

_AS_FAR = 10  # a factor within which two distances count as alike
_JITTER = 1e-3  # of the tolerance: the size of a few rounding errors
# A reference that rounding moves gets many runs, since only some of them tip a given decision.
_FEW_RUNS = 5
_MANY_RUNS = 24
_CAUSES: dict[Cause, str] = {
    "same-draws": "The ONNX reference took netconv's random draws in place of its own.",
    "equal-scores": "Some scores are equal within the tolerance, so the reference took those in netconv's order.",
    "near-threshold": (
        "Some scores are within the tolerance of a threshold or of each other, so the reference decided those by "
        "netconv's values. Fed the reference's inputs, each layer agrees."
    ),
    "integer-operators-in-floats": "ONNX Runtime's integer kernels are inexact here, so it computed them in floats.",
    "float64-reference": (
        "The {engine} reference's own rounding exceeds the tolerance, so it ran again layer by layer, "
        "with its long sums in float64."
    ),
    "rounding-noise": "Some small values differ, but the {engine} reference's move as far when its input is rounded.",
}
_OTHER_DRAWS = (
    "The reference makes random draws of its own. Give inputs that turn the model's noise off, if it has any."
)


def explained(cause: Cause, engine: str = "onnx") -> Explanation:
    return Explanation(cause, _CAUSES[cause].format(engine=engine))


@dataclass(frozen=True)
class ComparisonSettings:
    tolerance: float | None = None
    torch: TorchModel | None = None
    onnx: Path | None = None
    per_layer: bool = False
    blame_into: Path | None = None  # asks for the rewrites at fault, and is where the command that avoids them writes
    strict: bool = False
    label: str = "the model"  # how the result names what was run
    max_drop: float | None = None  # in points of top-1 accuracy, on a folder

    @property
    def applies_tolerance(self) -> bool:
        return self.max_drop is None or self.tolerance is not None

    @property
    def examines_mismatches(self) -> bool:
        return self.applies_tolerance or self.per_layer


class Comparator:
    """Runs the subject on one set of inputs, and compares its outputs with each reference's."""

    def __init__(self, subject: Subject, inputs: dict[str, Array], settings: ComparisonSettings) -> None:
        self.inputs = inputs
        self._subject = subject
        self._model = subject.model
        self._settings = settings
        self._lossy = lossy_causes(self._model, settings.onnx)
        self._is_quantized = not self._lossy and needs_quantized_comparison(self._model)  # as its reference is
        self._ours = subject.run(inputs)
        self._first_overflow: str | None = None
        self._references: dict[str, Reference] = {}  # by engine
        self._expected: dict[str, list[Array]] = {}
        self._exact: dict[str, list[Array]] = {}  # only after a mismatch
        self._accepted: list[tuple[str, Cause]] = []  # each with its engine
        self.choices = Choices()  # netconv's, which the ONNX reference follows

    def _compare(
        self, ours: Sequence[Array], expected: Sequence[Array], noise: Sequence[Array | None] = ()
    ) -> list[Comparison]:
        rows = zip(self._ours, ours, expected, noise or [None] * len(ours), strict=True)
        return [compare(name, a, b, self._subject.tolerances[name], moved) for name, a, b, moved in rows]

    def _outputs(self, reference: Reference, inputs: Mapping[str, Array]) -> list[Array]:
        return reference.run_in_pieces(inputs, [output.shape for output in self._ours.values()])

    def _agree(self, ours: Sequence[Array], expected: Sequence[Array]) -> bool:
        return all(comparison.passed for comparison in self._compare(ours, expected))

    def _source(self, path: Path, **changes: bool) -> Reference:
        return source_reference(path, self._subject.names, self.choices, **changes)

    def _by_our_scores(self, path: Path, cause: Cause) -> list[Array] | None:
        """The source's outputs if it decides close scores as netconv does, provided that they then agree."""
        return None

    def verdict(self, description: str) -> Validation:
        """Runs the references and compares the outputs. `description` says what the inputs are."""
        torch, onnx = self._settings.torch, self._settings.onnx
        references = []
        if torch:
            reference = torch_reference(torch)
            exact = replace(reference, run=exact_torch_runner(reference.run))
            references.append(self._compare_with("torch", torch.spec, reference, lambda: exact, {}))
        if onnx:
            retries: dict[Cause, Callable[[], list[Array] | None]] = {
                "integer-operators-in-floats": lambda: self._outputs(self._source(onnx, in_floats=True), self.inputs),
                **{cause: partial(self._by_our_scores, onnx, cause) for cause in CLOSE_SCORES},
            }
            exactly = partial(self._source, onnx, exact=True)
            references.append(self._compare_with("onnx", str(onnx), self._source(onnx), exactly, retries))
        explanations = [explained(kind, engine) for engine, kind in self._accepted]
        notices = [explanation.text for explanation in explanations]
        if onnx and self.choices.draws:
            explanations.append(explained("same-draws"))
        unshared = references[:-1] if self.choices.draws and onnx else references
        if random_layers(self._model) and not all(result.passed for result in unshared):
            notices.append(_OTHER_DRAWS)
        if self._lossy and not all(result.passed for result in references):
            notices.append(advice(self._lossy))
        return Validation(
            passed=all(result.passed for result in references),
            tolerance=self._subject.tolerance,
            references=references,
            substitution=self._substitution(onnx) if self._settings.examines_mismatches else None,
            notices=notices,
            first_overflow=self._first_overflow,
            ran=self._subject.ran(),
            inputs=[description],
            strict=self._settings.strict,
            explanations=explanations,
            lossy=self._lossy,
        )

    def _compare_with(
        self,
        engine: str,
        label: str,
        reference: Reference,
        exact: Callable[[], Reference],
        retries: Mapping[Cause, Callable[[], list[Array] | None]],
    ) -> ReferenceResult:
        """Compares with one reference. On a mismatch, each retry runs it again without one harmless cause."""
        ours = list(self._ours.values())
        expected = self._outputs(reference, self.inputs)
        if len(expected) != len(ours):
            raise NetconvError(f"{label} gives {len(expected)} outputs, and the model has {len(ours)}.")
        self._references[engine] = reference
        self._expected[engine] = expected
        comparisons = self._compare(ours, expected)
        may_explain = self._settings.examines_mismatches and not self._settings.strict
        if may_explain and not all(comparison.passed for comparison in comparisons):
            if not self._is_quantized:
                retries = {**retries, "float64-reference": partial(self._run_exactly, engine, exact)}
            comparisons = self._retried(engine, retries) or self._within_noise(engine, comparisons) or comparisons
        return ReferenceResult(engine, label, comparisons, reference.provenance.engine, reference.provenance.changes)

    def _run_exactly(self, engine: str, exact: Callable[[], Reference]) -> list[Array]:
        self._exact[engine] = self._outputs(exact(), self.inputs)
        return self._exact[engine]

    def _retried(
        self, engine: str, retries: Mapping[Cause, Callable[[], list[Array] | None]]
    ) -> list[Comparison] | None:
        ours = list(self._ours.values())
        for cause, retry in retries.items():
            with contextlib.suppress(NetconvError):
                if (expected := retry()) and self._agree(ours, expected):
                    self._expected[engine] = expected
                    self._accepted.append((engine, cause))
                    return self._compare(ours, expected)
        return None

    def _within_noise(self, engine: str, comparisons: Sequence[Comparison]) -> list[Comparison] | None:
        """Compares again, allowing small values the error that rounding the inputs causes in the reference.

        A small value may be the difference of two large ones, and then has their rounding errors.
        """
        tolerances = self._subject.tolerances
        expected = self._expected[engine]
        is_far = any(each.max_error is None or each.max_error > tolerances[each.name] for each in comparisons)
        if is_far or random_layers(self._model) or self._is_quantized:
            return None
        with contextlib.suppress(NetconvError), np.errstate(invalid="ignore"):
            moved = self._on_jittered_inputs(engine, 0)
            noise = [
                np.abs(a.astype(np.float64) - b.astype(np.float64)) if a.shape == b.shape else None
                for a, b in zip(moved, expected, strict=True)
            ]
            again = self._compare(list(self._ours.values()), expected, noise)
            if all(each.passed for each in again):
                self._accepted.append((engine, "rounding-noise"))
                return again
        return None

    def own_error(self) -> list[Comparison] | None:
        """How far rounding alone moves the ONNX reference's outputs, if that accounts for the mismatch.

        It must move one of the failing outputs past the tolerance, and each of them about as far as netconv is off.
        """
        expected = self._expected["onnx"]
        ours = self._compare(list(self._ours.values()), expected)
        if self._settings.strict or all(each.passed for each in ours):
            return None
        is_sensitive = False
        for count, outputs in enumerate(self._with_other_rounding(), 1):
            theirs = self._compare(outputs, expected)
            failing = [(their, our) for their, our in zip(theirs, ours, strict=True) if not our.passed]
            if any(not their.passed for their, _ in failing):
                is_sensitive = True
                if all(_is_as_far(their, our) for their, our in failing):
                    return theirs
            if count == _FEW_RUNS and not is_sensitive:
                break
        return None

    def _with_other_rounding(self) -> Iterator[list[Array]]:
        """Yields the ONNX reference's outputs with its long sums in float64, and then on inputs rounded otherwise."""
        if "onnx" in self._exact:
            yield self._exact["onnx"]
        if not random_layers(self._model):
            with contextlib.suppress(NetconvError):
                yield from (self._on_jittered_inputs("onnx", seed) for seed in range(_MANY_RUNS))

    def _on_jittered_inputs(self, engine: str, seed: int) -> list[Array]:
        return self._outputs(self._references[engine], jittered(self.inputs, _JITTER * self._subject.tolerance, seed))

    @property
    def expected(self) -> list[Array]:
        """The last reference's outputs."""
        return [*self._expected.values()][-1]

    def plain_reference(self) -> Callable[[Mapping[str, Array]], list[Array]]:
        """A runner of the last reference without netconv's choices, which do not hold for other inputs."""
        reference = [*self._references.values()][-1]
        if self.choices.draws and self._settings.onnx:
            reference = source_reference(self._settings.onnx, self._subject.names, Choices())
        return partial(self._outputs, reference)

    def _substitution(self, onnx: Path | None) -> Substitution | None:
        if not (layers := substituted_layers(self._model)):
            return None
        try:
            onnx = onnx or recorded_source(self._model)
        except NetconvError as error:
            log.warning(f"The effect of {RELU6_TO_RELU.name} cannot be told apart from numerical error. {error}")
            return None
        original = self._expected.get("onnx") or self._outputs(self._source(onnx), self.inputs)
        clipped = {tensor for name in layers for tensor in self._model.source_layers[name].tensors}
        proto = self.choices.impose(source_for(onnx, list(self._ours), inside=clipped | self.choices.layers))
        for node in nested_nodes(proto.graph.node):
            if node.op_type == "Clip" and node.output[0] in clipped:
                node.op_type = "Relu"
                del node.input[1:], node.attribute[:]
        substituted = self._outputs(onnx_reference(proto, onnx), self.inputs)
        numerical = self._compare(list(self._ours.values()), substituted)
        return Substitution(layers, self._compare(substituted, original), numerical)


def _is_as_far(theirs: Comparison, ours: Comparison) -> bool:
    """A mismatch without a figure, such as another shape, must be the same on both sides. NaN is never excused."""
    if ours.mean_error is None:
        return ours.problem == theirs.problem and ours.problem != NOT_FINITE
    return ours.mean_error <= _AS_FAR * (theirs.mean_error or 0)
