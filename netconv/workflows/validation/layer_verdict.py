"""Accounts for every layer that is beyond the tolerance, although the outputs pass."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.ir.types import Array
from netconv.runtime.inspection.inspector import Inspector
from netconv.workflows.validation.choices import same_draws, with_same_scores
from netconv.workflows.validation.comparator import explained
from netconv.workflows.validation.device_comparator import OTHER_TIES
from netconv.workflows.validation.layers import LayerComparison, LayerError
from netconv.workflows.validation.lossy import on_purpose
from netconv.workflows.validation.quantized import needs_quantized_comparison
from netconv.workflows.validation.references import SourceGraph
from netconv.workflows.validation.results import CLOSE_SCORES, Cause, Explanation, Validation


@dataclass(frozen=True)
class LayerVerdict:
    layers: list[LayerError]
    explanations: list[Explanation]  # those of the outputs, and then those that only layers need
    unexplained: list[LayerError]

    def has(self, *kinds: Cause) -> bool:
        return any(explanation.kind in kinds for explanation in self.explanations)

    def adding(self, explanation: Explanation) -> "LayerVerdict":
        return self if self.has(explanation.kind) else replace(self, explanations=[*self.explanations, explanation])


def judge_layers(result: Validation, inspector: Inspector, source: Path, inputs: Mapping[str, Array]) -> LayerVerdict:
    """Judges the layers of a validation that has compared them on these inputs."""
    verdict = LayerVerdict(result.layers or [], result.explanations, [])
    if not result.passed:
        return replace(verdict, unexplained=differing(verdict.layers))
    if result.lossy:
        if layers := differing(verdict.layers):
            text = f"{on_purpose(result.lossy)} The outputs are within the tolerance, unlike {_some_of(layers)}."
            return verdict.adding(Explanation("lossy-layers", text))
        return verdict
    if not needs_quantized_comparison(inspector.model):
        verdict = _with_closer_reference(verdict, inspector, source, inputs, result.tolerance)
    elif differing(verdict.layers) or any(layer.isolated.distance > result.tolerance for layer in verdict.layers):
        verdict = verdict.adding(OTHER_TIES)
    wrong = [layer for layer in verdict.layers if not layer.isolated.passed]
    if verdict.has("rounding-noise"):  # that excuses only the errors of small values
        errors = ((layer, layer.isolated.max_error) for layer in wrong)
        wrong = [layer for layer, error in errors if error is None or error > result.tolerance]
    if wrong:
        return replace(verdict, unexplained=wrong)
    inheriting = [layer for layer in differing(verdict.layers) if layer.isolated.passed]
    if inheriting and not verdict.has("sensitive-model", "quantized-rounding"):
        text = (
            f"In a normal run, the small errors of earlier layers grow past the tolerance in {_some_of(inheriting)}. "
            "Fed the reference's inputs, each of them agrees, and the outputs are within the tolerance."
        )
        return verdict.adding(Explanation("inherited-error", text))
    return verdict


def differing(layers: Sequence[LayerError]) -> list[LayerError]:
    return [layer for layer in layers if not (layer.cumulative.passed and layer.isolated.passed)]


def _some_of(layers: Sequence[LayerError]) -> str:
    first = f"{layers[0].name!r} ({layers[0].type})"
    return f"the layer {first}" if len(layers) == 1 else f"{len(layers):,} layers, from {first} on"


def _with_closer_reference(
    verdict: LayerVerdict, inspector: Inspector, source: Path, inputs: Mapping[str, Array], tolerance: float
) -> LayerVerdict:
    """Tries the harmless causes that the outputs did not need. Keeps each one that makes fewer layers differ."""

    def retried(before: LayerVerdict, cause: Cause) -> LayerVerdict:
        trial = before.adding(explained(cause))
        choices = same_draws(inspector, inputs, tolerance)
        if close := next(filter(trial.has, CLOSE_SCORES), None):
            choices = with_same_scores(choices, inspector, inputs, close)
            if not choices.scores:
                return before
        with contextlib.suppress(NetconvError):
            graph = SourceGraph(source, inspector.model, choices, exact=trial.has("float64-reference"))
            layers = LayerComparison(inspector, graph, inputs, tolerance).layers
            if len(layers) >= len(before.layers) and len(differing(layers)) < len(differing(before.layers)):
                return replace(trial, layers=layers)
        return before

    if differing(verdict.layers) and not verdict.has(*CLOSE_SCORES):
        verdict = retried(verdict, "equal-scores")
    if not all(layer.isolated.passed for layer in verdict.layers) and not verdict.has("float64-reference"):
        verdict = retried(verdict, "float64-reference")
    return verdict
