"""Validates a model, and puts the result into the words at the top of the report."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from netconv.base.errors import NetconvError, abridged
from netconv.data.inputs import InputRequest
from netconv.ir.types import Array
from netconv.runtime.inspection.inspector import inspecting
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.validation.comparator import ComparisonSettings
from netconv.workflows.validation.layer_verdict import LayerVerdict, differing, judge_layers
from netconv.workflows.validation.layers import LayerError
from netconv.workflows.validation.lossy import on_purpose
from netconv.workflows.validation.metrics import Comparison
from netconv.workflows.validation.results import CLOSE_SCORES, Explanation, Validation
from netconv.workflows.validation.subject import Subject
from netconv.workflows.validation.workflow import compare_on

log = logging.getLogger(__name__)

Status = Literal["pass", "explained", "by-layer", "fail", "unchecked"]

_SMALL = 0.01
_ACCEPT_A_LOSS = "Give the error that you accept as --tolerance, or judge the accuracy with `validate --max-drop`."


@dataclass(frozen=True)
class Verdict:
    status: Status
    headline: str
    detail: str
    tolerance: float | None = None
    error: float | None = None  # the largest of the outputs, if each has a figure
    explanations: list[Explanation] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    outputs: list[dict[str, Any]] = field(default_factory=list)
    layers: list[dict[str, Any]] = field(default_factory=list)


def unchecked(reason: str) -> Verdict:
    return Verdict("unchecked", "The outputs were not compared with the source's.", reason)


def verdict_of(subject: Subject, inputs: dict[str, Array], request: InputRequest, onnx: Path | None) -> Verdict:
    """The rest of the page is worth having without a comparison, unless the user has named a reference."""
    assert subject.session is not None
    if subject.model.training_states:
        return unchecked("This is a training step. `netconv validate --torch` compares it with PyTorch's.")
    try:
        source = onnx or recorded_source(subject.model)
        _, result = compare_on(subject, inputs, request, ComparisonSettings(onnx=source, per_layer=True))
        with inspecting(subject.session) as inspector:
            layers = judge_layers(result, inspector, source, inputs)
    except NetconvError as error:
        if onnx:
            raise
        log.warning(f"The report shows no errors. {error}")
        return unchecked(str(error))
    verdict = _worded(result, layers, onnx.name if onnx else "the source")
    if any(layer.op == "If" for layer in subject.model.operations()):
        verdict.notes.append("Only the branches that this input takes were compared.")
    return verdict


def _worded(result: Validation, layers: LayerVerdict, reference: str) -> Verdict:
    outputs = result.references[-1].outputs
    errors = [_figure(output)["error"] for output in outputs]
    error = None if None in errors else max(errors, default=0.0)
    shown = result.inputs[0] if result.passed or result.missing_evidence else result.inputs[-1]
    figure = "" if error is None else f"The outputs' largest relative error is {_error_text(error)}. "
    figures = f"{figure}The tolerance is {result.tolerance:g}, and the input is {shown}."
    status: Status = "fail"
    if not result.passed:
        headline, cause = _failure(result, reference)
        detail = f"{figures} {cause}"
    elif layers.unexplained:
        first, more = layers.unexplained[0], len(layers.unexplained) - 1
        headline = f"The outputs agree with {reference}, but a layer differs, and nothing explains that."
        others = f" So do {more:,} more." if more > 1 else " So does one more." if more else ""
        detail = f"Layer {first.name!r} differs on the reference's inputs: {first.isolated.problem}.{others} {figures}"
    else:
        status, headline = _success(result, layers, reference)
        detail = figures
    return Verdict(
        status,
        headline,
        detail.strip(),
        tolerance=result.tolerance,
        error=error,
        explanations=layers.explanations,
        notes=list(_notes(result, layers)),
        outputs=[{"name": output.name, **_figure(output)} for output in outputs],
        layers=_points(layers),
    )


def _failure(result: Validation, reference: str) -> tuple[str, str]:
    """Returns the headline and the cause."""
    if result.missing_evidence:
        return f"It could not be shown that the model agrees with {reference}.", result.missing_evidence
    if result.lossy:
        return f"The outputs differ from {reference}, and the model is lossy.", (
            f"{on_purpose(result.lossy)} {_ACCEPT_A_LOSS}"
        )
    return f"The outputs differ from {reference}.", result.diagnosis.explanation if result.diagnosis else ""


def _success(result: Validation, layers: LayerVerdict, reference: str) -> tuple[Status, str]:
    if not result.references[-1].passed:
        return "by-layer", f"The model differs from {reference}, but only as far as rounding explains."
    if layers.has("extreme-input"):
        return "by-layer", f"The outputs agree with {reference}, except on an extreme input, where the layers do."
    if layers.has("weak-outputs"):
        return "by-layer", f"The outputs show little, but the compared layers agree with {reference}."
    if differing(layers.layers):
        return "explained", f"The outputs agree with {reference}. Some layers differ, for a known reason."
    if layers.explanations:
        return "explained", f"The outputs and the compared layers agree with {reference}, under a condition."
    if (count := len(layers.layers)) > 1:
        return "pass", f"The outputs agree with {reference}, and so do all {count:,} compared layers."
    return "pass", f"The outputs agree with {reference}."


def _notes(result: Validation, layers: LayerVerdict) -> Iterator[str]:
    """Yields the evidence behind the explanations, and whatever else the comparison rests on."""
    if result.passed and result.lossy and not layers.has("lossy-layers"):
        yield on_purpose(result.lossy)
    if layers.has(*CLOSE_SCORES):
        yield "Rounding can tip a decision between close scores. The errors shown are those without that effect."
    if sensitivity := result.sensitivity:
        own = _error_text(max(each.distance for each in sensitivity.outputs))
        worst = _error_text(max(layer.isolated.channel_error or 0 for layer in layers.layers))
        yield (
            "The model amplifies tiny errors, as a ranking of close scores does. The reference's own outputs move by "
            f"{own} if it rounds otherwise. Fed the reference's inputs, no layer is off by more than {worst}."
        )
    if rounding := result.rounding:
        yield (
            "A quantized value that lies halfway between two steps can round either way in a correct engine, and the "
            f"difference spreads. Fed the reference's inputs, at most {100 * rounding.differing_share:.2g}% of a "
            "layer's values differ."
        )
        for distance in rounding.outputs:
            ours, theirs = _error_text(distance.ours), _error_text(distance.reference)
            yield f"The unrounded output {distance.name!r} is {ours} from netconv's, and {theirs} from the reference's."
    if len(result.inputs) > 1:
        yield f"The first input showed too little, so others were tried: {'; '.join(result.inputs[1:])}."
    if result.ran.widened:
        yield f"Half precision could not hold {abridged(map(repr, result.ran.widened))}, which ran in float32."
    yield from result.references[-1].changes


def _error_text(error: float) -> str:
    return f"{error:.1e}".replace("e-0", "e-") if 0 < error < _SMALL else f"{error:.2g}"


def _figure(comparison: Comparison) -> dict[str, Any]:
    """The worst channel's error is the largest of those that are held to the tolerance."""
    error = comparison.channel_error
    return {"error": 0.0 if error is None and comparison.passed else error, "problem": comparison.problem}


def _points(layers: LayerVerdict) -> list[dict[str, Any]]:
    unexplained = {layer.name for layer in layers.unexplained}

    def point(layer: LayerError) -> dict[str, Any]:
        errors = {"cumulative": _figure(layer.cumulative), "isolated": _figure(layer.isolated)}
        return {"name": layer.name, "is_unexplained": layer.name in unexplained, **errors}

    return [point(layer) for layer in layers.layers]
