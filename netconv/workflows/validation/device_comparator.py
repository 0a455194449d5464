"""Compares a run on netconv's own runtime, whose random draws, scores and layers can be read back."""

import contextlib
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from netconv.base.errors import NetconvError
from netconv.ir.graph import Model
from netconv.ir.types import Array
from netconv.peers.choices import Choices
from netconv.runtime.compiler.rebatching import rebatched
from netconv.runtime.inspection.inspector import Inspector, inspecting
from netconv.runtime.session import Session
from netconv.workflows.validation.choices import same_draws, with_same_scores
from netconv.workflows.validation.comparator import Comparator, ComparisonSettings
from netconv.workflows.validation.export import diagnose_export
from netconv.workflows.validation.layers import Diagnosis, LayerComparison, clippings
from netconv.workflows.validation.metrics import Comparison
from netconv.workflows.validation.quantized import QuantizedComparison, needs_quantized_comparison
from netconv.workflows.validation.references import SourceGraph, source_reference
from netconv.workflows.validation.results import CLOSE_SCORES, Cause, Explanation, Sensitivity, Validation
from netconv.workflows.validation.subject import Subject, all_outputs, open_unmerged

_ONLY_THE_FILE_DIFFERS = "Each layer agrees with netconv's own reading of the source, so the import is at fault."
_OTHER_LAYERS = "The plan's outputs differ from its model's, so the layers were not compared. Try netconv-run --check."
_SENSITIVE = Explanation("sensitive-model", "Rounding alone moves the outputs past the tolerance. Each layer agrees.")
MERGED_LAUNCH = Diagnosis(
    "kernel",
    None,
    "A merged launch is at fault: the outputs agree when each kernel starts by itself. Use --no-merge-launches.",
    "merged",
)
OTHER_TIES = Explanation("quantized-rounding", "Some ties were rounded the other way. Each layer agrees otherwise.")


class DeviceComparator(Comparator):
    def __init__(self, subject: Subject, inputs: dict[str, Array], settings: ComparisonSettings) -> None:
        assert subject.session is not None
        assert callable(subject.backend)
        self._open_session = subject.backend
        self._session = subject.session
        super().__init__(subject, inputs, settings)
        self._has_own_layers = subject.has_own_layers
        with inspecting(self._session) as inspector:
            self._first_overflow = inspector.first_overflow
            self._has_merged = inspector.has_merged
            self.choices = same_draws(inspector, inputs, subject.tolerance)

    def verdict(self, description: str) -> Validation:
        result = self._with_layers(super().verdict(description))
        # The layers are compared with separate launches, and so show nothing of a fault in a merged one.
        may_be_merging = self._has_merged and self._settings.examines_mismatches and not self._lossy
        differs = self._settings.onnx and not result.passed and not result.references[-1].passed
        if may_be_merging and differs and self._agrees_closely(self._tried(self._model)[1]):
            return replace(result, diagnosis=MERGED_LAUNCH, first_divergent=None)
        return result

    def _with_layers(self, result: Validation) -> Validation:
        settings = self._settings
        if not settings.onnx or not settings.examines_mismatches:
            return result
        if not self._has_own_layers:
            return replace(result, notices=[*result.notices, _OTHER_LAYERS])
        if self._is_quantized:
            needs_layers = settings.per_layer or not result.references[-1].passed
            return self._compare_quantized(result, settings.onnx) if needs_layers else result
        own_error = None if settings.torch else self.own_error()
        if settings.per_layer or own_error or (settings.blame_into and not result.passed):
            return self._explain(result, settings.onnx, own_error)
        return result

    def _by_our_scores(self, path: Path, cause: Cause) -> list[Array] | None:
        if not (found := self._agreeing_choices(self._session, self._ours, path, cause)):
            return None
        self.choices, expected = found
        return expected

    def _agreeing_choices(
        self, session: Session, outputs: Mapping[str, Array], path: Path, cause: Cause
    ) -> tuple[Choices, list[Array]] | None:
        """The session's choices and the outputs of a reference that follows them, if those agree with the session's."""
        # The reference fails if the two sides have different numbers of scores.
        with inspecting(session) as inspector, contextlib.suppress(NetconvError):
            choices = with_same_scores(replace(self.choices, scores={}), inspector, self.inputs, cause)
            if not choices.scores:
                return None
            expected = self._outputs(source_reference(path, self._subject.names, choices), self.inputs)
            if not self._agree(list(outputs.values()), expected):
                return None
            if cause == "near-threshold":  # a crossed threshold may be all that the outputs show of a wrong layer
                source = SourceGraph(path, inspector.model, choices)
                layers = LayerComparison(inspector, source, self.inputs, self._subject.tolerance)
                if not layers.worst_layer_if_all_agree():
                    return None
            return choices, expected
        return None

    def _source_graph(self, path: Path, model: Model) -> SourceGraph:
        return SourceGraph(path, model, self.choices, exact=("onnx", "float64-reference") in self._accepted)

    def _quantized(self, inspector: Inspector, path: Path) -> QuantizedComparison:
        return QuantizedComparison(
            inspector, self._source_graph(path, inspector.model), self.inputs, self._subject.tolerance
        )

    def layers(self, path: Path) -> LayerComparison:
        if not self._has_own_layers:
            raise NetconvError(_OTHER_LAYERS)
        with inspecting(self._session) as inspector:
            if self._is_quantized:
                return self._quantized(inspector, path)
            return LayerComparison(
                inspector, self._source_graph(path, self._model), self.inputs, self._subject.tolerance
            )

    def _explain(self, result: Validation, path: Path, own_error: list[Comparison] | None) -> Validation:
        """Compares the layers, and adds what they show to the result."""
        source = self._source_graph(path, self._model)
        torch = self._settings.torch
        diagnosis = None
        with inspecting(self._session) as inspector:
            comparison = LayerComparison(inspector, source, self.inputs, self._subject.tolerance)
            if own_error and comparison.leads_to(self._ours) and (worst := comparison.worst_layer_if_all_agree()):
                result = _passed_because(replace(result, sensitivity=Sensitivity(own_error, worst)), _SENSITIVE)
            elif not result.references[-1].passed:
                diagnosis = comparison.diagnose() or Diagnosis("import", None, _ONLY_THE_FILE_DIFFERS)
            elif torch and not result.passed:
                diagnosis = diagnose_export(self._model, source, torch, self.inputs)
            first = comparison.first_divergent()
        result = replace(result, diagnosis=diagnosis, first_divergent=first.name if first else None)
        if not self._settings.per_layer:
            return result
        return replace(result, layers=comparison.layers, relu6=clippings(self._model, source, self.inputs))

    def _compare_quantized(self, result: Validation, path: Path) -> Validation:
        with inspecting(self._session) as inspector:
            comparison = self._quantized(inspector, path)
            if self._settings.per_layer:
                result = replace(result, layers=comparison.layers, relu6=[])
            if result.references[-1].passed:
                return result
            rounding = comparison.rounding(self._ours)
            diagnosis = comparison.diagnose()
        first = diagnosis.layer if diagnosis else None
        result = replace(result, rounding=rounding, diagnosis=diagnosis, first_divergent=first)
        if self._settings.strict or not all(reference.passed for reference in result.references[:-1]):
            return result
        return _passed_because(result, OTHER_TIES) if comparison.is_within_rounding(rounding, self._ours) else result

    def _tried(self, model: Model) -> tuple[Session, dict[str, Array]]:
        session = open_unmerged(self._open_session, model)
        return session, all_outputs(session, self.inputs)

    def _agrees_closely(self, outputs: Mapping[str, Array]) -> bool:
        references = (known["onnx"] for known in (self._expected, self._exact) if "onnx" in known)
        return any(self._agree(list(outputs.values()), expected) for expected in references)

    def agrees(self, source: Path, other: Model) -> bool:
        """Whether another conversion of the source agrees with it, on the same inputs."""
        other = rebatched(other, {name: array.shape for name, array in self.inputs.items()})
        session, named = self._tried(other)
        if self._agrees_closely(named):
            return True
        if self._settings.strict:
            return False
        if needs_quantized_comparison(other):
            with inspecting(session) as inspector:
                comparison = self._quantized(inspector, source)
                return comparison.is_within_rounding(comparison.rounding(named), named)
        return any(self._agreeing_choices(session, named, source, cause) for cause in CLOSE_SCORES)


def _passed_because(result: Validation, explanation: Explanation) -> Validation:
    return replace(result, passed=True, explanations=[*result.explanations, explanation])
