"""Runs a model and its references on the same inputs, and on others if those show too little."""

import contextlib
from dataclasses import replace
from functools import partial

from netconv.base.errors import NetconvError
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.runtime.compiler.support import check_support
from netconv.workflows.conversion.original import recorded_source
from netconv.workflows.validation.blame import blame
from netconv.workflows.validation.comparator import Comparator, ComparisonSettings
from netconv.workflows.validation.device_comparator import MERGED_LAUNCH, DeviceComparator
from netconv.workflows.validation.evidence import gather_evidence
from netconv.workflows.validation.layers import LayerComparison
from netconv.workflows.validation.lossy import NOTHING_TO_SWITCH, QUANTIZED_FILE
from netconv.workflows.validation.results import Explanation, Validation
from netconv.workflows.validation.subject import Backend, Subject

_GIVE_DATA = "Give data on which it shows more, with --input."
_WEAK_OUTPUTS = Explanation("weak-outputs", "The outputs show little, so each layer was compared too, and agrees.")
_EXTREME_INPUT = "The outputs differ on a further input ({}), far from the usual range. Each layer agrees on it."


def validate(
    model: Model,
    backend: Backend | Subject,
    request: InputRequest,
    settings: ComparisonSettings,
    *,
    needs_evidence: bool = True,
) -> Validation:
    """Compares with each reference that is given, or else with the recorded source."""
    if settings.per_layer or settings.blame_into or not settings.torch:
        settings = replace(settings, onnx=settings.onnx or recorded_source(model))
    if callable(backend):
        check_support(model)
    fitted, inputs = gather_inputs(model, request)
    subject = backend if isinstance(backend, Subject) else Subject(fitted, backend, settings.tolerance, settings.label)
    comparator, result = compare_on(subject, inputs, request, settings, needs_evidence=needs_evidence)
    is_unlike_source = not result.passed and not result.references[-1].passed and result.diagnosis != MERGED_LAUNCH
    if settings.onnx and settings.blame_into and is_unlike_source and isinstance(comparator, DeviceComparator):
        if QUANTIZED_FILE in result.lossy:
            return replace(result, blame_note=NOTHING_TO_SWITCH)
        found = blame(model, settings.onnx, settings.blame_into, partial(comparator.agrees, settings.onnx))
        result = replace(result, blame=found, blame_goal="agreement")
    return result


def compare_on(
    subject: Subject,
    inputs: dict[str, Array],
    request: InputRequest,
    settings: ComparisonSettings,
    *,
    needs_evidence: bool = True,
) -> tuple[Comparator, Validation]:
    """Compares on the inputs that the request gave. Returns the result, and the comparator that it is about."""
    comparator = _comparator(subject, inputs, settings)
    result = comparator.verdict("given" if request.is_given else f"random, seed {request.seed}")
    if result.passed and needs_evidence:
        return _with_evidence(subject, comparator, result, request, settings)
    return comparator, result


def _comparator(subject: Subject, inputs: dict[str, Array], settings: ComparisonSettings) -> Comparator:
    if subject.session is None:
        return Comparator(subject, inputs, settings)
    return DeviceComparator(subject, inputs, settings)


def _with_evidence(
    subject: Subject, comparator: Comparator, result: Validation, request: InputRequest, settings: ComparisonSettings
) -> tuple[Comparator, Validation]:
    """Compares on further inputs if no fault could move the outputs, since their agreement then proves nothing.

    Returns the result, and the comparator that it is about.
    """
    evidence = gather_evidence(
        subject.model, request, comparator.inputs, comparator.expected, comparator.plain_reference()
    )
    for description, inputs in evidence.others.items():
        other = _comparator(subject, inputs, settings)
        further = other.verdict(description)
        explanations = [*result.explanations, *further.explanations]
        tried = [*result.inputs, description]
        if not further.passed:
            may_explain = not settings.strict and further.diagnosis != MERGED_LAUNCH
            layers = _layers(subject, other, settings) if may_explain else None
            if not layers or not layers.worst_layer_if_all_agree():
                return other, replace(further, inputs=tried)
            explanations.append(Explanation("extreme-input", _EXTREME_INPUT.format(description)))
        result = replace(result, inputs=tried, explanations=list(dict.fromkeys(explanations)), ran=further.ran)
        comparator = other
    if not evidence.weaknesses:
        return comparator, result
    if problem := evidence.problem(subject.model):
        return comparator, _without_evidence(result, problem)
    notices = [f"The reference's {name!r} {weakness}. {_GIVE_DATA}" for name, weakness in evidence.weaknesses.items()]
    return comparator, _by_layers(
        replace(result, notices=[*result.notices, *notices]), _layers(subject, comparator, settings)
    )


def _layers(subject: Subject, comparator: Comparator, settings: ComparisonSettings) -> LayerComparison | None:
    """Compares the layers, or returns None if that is impossible, as when there is no ONNX source."""
    with contextlib.suppress(NetconvError):
        if isinstance(comparator, DeviceComparator):
            return comparator.layers(settings.onnx or recorded_source(subject.model))
    return None


def _by_layers(result: Validation, layers: LayerComparison | None) -> Validation:
    """The verdict where some output stays weak on every input."""
    if layers is None:
        return _without_evidence(result, "Some output shows too little, and the layers cannot be compared instead")
    if wrong := next((layer for layer in layers.layers if not layer.isolated.passed), None):
        problem = f"The outputs show too little, and layer {wrong.name!r} differs: {wrong.isolated.problem}."
        return replace(result, passed=False, missing_evidence=problem, first_divergent=wrong.name)
    if idle := layers.first_unexercised():
        return _without_evidence(result, f"On every input that was tried, layer {idle!r} has nothing to compute")
    return replace(result, explanations=[*result.explanations, _WEAK_OUTPUTS])


def _without_evidence(result: Validation, problem: str) -> Validation:
    return replace(result, passed=False, missing_evidence=f"{problem}, so agreement proves nothing. {_GIVE_DATA}")
