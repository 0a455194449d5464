"""Runs a model and its references on the same inputs, and compares the outputs."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from netconv.conversion.original import recorded_source, source_for
from netconv.conversion.rebatching import rebatched
from netconv.data.inputs import InputRequest, gather_inputs
from netconv.formats.onnx.message import to_onnx
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.types import Array
from netconv.peers.choices import Choices
from netconv.peers.onnx_runtime import as_array
from netconv.peers.pytorch import TorchModel
from netconv.runtime.session import Session, locked_engine
from netconv.runtime.support import check_support
from netconv.validation.blame import blame
from netconv.validation.choices import same_draws, with_same_order
from netconv.validation.export import diagnose_export
from netconv.validation.judge import Judge, source_following
from netconv.validation.layers import Diagnosis, LayerComparison, clippings
from netconv.validation.metrics import DEFAULT_TOLERANCES, Comparison
from netconv.validation.quantized import QuantizedComparison, is_judged_in_steps
from netconv.validation.references import SourceGraph, onnx_reference
from netconv.validation.results import Sensitivity, Validation

_ONLY_THE_FILE_DIFFERS = "Each layer agrees with netconv's own reading of the source, so the import is at fault."


@dataclass(frozen=True)
class Settings:
    tolerance: float | None = None
    torch: TorchModel | None = None
    onnx: Path | None = None
    per_layer: bool = False
    blame_into: Path | None = None  # asks for the rewrites at fault, and is where the command that avoids them writes


@dataclass(frozen=True)
class Export:
    """ONNX Runtime runs the model's ONNX file or, without one, its graph. So this needs no kernel and no device."""

    path: Path | None


Engine = Callable[[Model], Session] | Export


class Subject:
    """A model, ready to run on any number of inputs. Each run is as if it were the first."""

    def __init__(self, model: Model, engine: Engine, tolerance: float | None) -> None:
        self.model, self.engine = model, engine
        self.session: Session | None = None
        self._names, usual = [tensor.name for tensor in model.graph.outputs], DEFAULT_TOLERANCES["fp32"]
        if isinstance(engine, Export):
            proto = source_for(engine.path, self._names) if engine.path else to_onnx(model)
            self._export = onnx_reference(proto, engine.path or Path())
        else:
            self.session = engine(model)
            with locked_engine(self.session) as opened:
                usual = DEFAULT_TOLERANCES[opened.options.precision]
        self.tolerance = usual if tolerance is None else tolerance

    def run(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        if self.session is None:
            return dict(zip(self._names, self._export.run(inputs), strict=True))
        self.session.reset()
        return _all_outputs(self.session, inputs)


def validate(model: Model, engine: Engine | Subject, request: InputRequest, settings: Settings) -> Validation:
    """Compares with each reference that is given, or else with the recorded source."""
    torch, onnx, per_layer, blame_into = settings.torch, settings.onnx, settings.per_layer, settings.blame_into
    if per_layer or blame_into or not torch:
        onnx = onnx or recorded_source(model)
    if callable(engine):
        check_support(model)
    fitted, inputs = gather_inputs(model, request)
    subject = engine if isinstance(engine, Subject) else Subject(fitted, engine, settings.tolerance)
    if subject.session is None:
        return Judge(fitted, request, inputs, subject.run(inputs), subject.tolerance).against(torch, onnx)
    run = _DeviceRun(subject, request, inputs)
    result = run.against(torch, onnx)
    own_error = None if torch else run.own_error()
    if onnx and is_judged_in_steps(model) and (per_layer or not result.references[-1].passed):
        result = run.in_steps(result, onnx, per_layer)
    elif onnx and (per_layer or own_error or (blame_into and not result.passed)):
        source = SourceGraph(onnx, model, run.choices, exact="onnx" in run.judged_exactly)
        result = run.explain(result, source, torch, own_error, per_layer)
    if onnx and blame_into and not result.passed and not result.references[-1].passed:
        result = replace(result, blame=blame(model, onnx, blame_into, partial(run.agrees, onnx)))
    return result


def _all_outputs(session: Session, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """With those that became the state."""
    outputs, state = session.run(inputs), session.state()
    with locked_engine(session) as engine:
        outputs |= {output: state[name] for name, output in engine.pairs.items()}
        return {tensor.name: as_array(outputs[tensor.name]) for tensor in engine.model.graph.outputs}


class _DeviceRun(Judge):
    def __init__(self, subject: Subject, request: InputRequest, inputs: dict[str, Array]) -> None:
        assert subject.session is not None
        assert callable(subject.engine)
        self._open_session, self._session = subject.engine, subject.session
        super().__init__(subject.model, request, inputs, subject.run(inputs), subject.tolerance)
        with locked_engine(self._session) as engine:
            self._first_overflow, self.choices = engine.first_overflow, same_draws(engine, inputs, self._tolerance)

    def _in_our_order(self, path: Path) -> list[Array] | None:
        choices, expected = self._tied_like(self._session, path)
        if expected is None or not self._agree(list(self._ours.values()), expected):
            return None
        self.choices = choices
        return expected

    def _tied_like(self, session: Session, path: Path) -> tuple[Choices, list[Array] | None]:
        with locked_engine(session) as engine:
            choices = with_same_order(self.choices, engine, self._inputs)
        with contextlib.suppress(NetconvError):  # the two sides rank different numbers of scores
            if choices.scores:
                return choices, self._outputs(source_following(choices, path, list(self._ours)), self._inputs)
        return choices, None

    def explain(
        self,
        result: Validation,
        source: SourceGraph,
        torch: TorchModel | None,
        own_error: list[Comparison] | None,
        per_layer: bool,
    ) -> Validation:
        with locked_engine(self._session) as engine:
            comparison = LayerComparison(engine, source, self._inputs, self._tolerance)
            diagnosis = None
            if own_error and (worst := comparison.worst_of_sound_layers()):
                result = replace(result, passed=True, sensitivity=Sensitivity(own_error, worst))
            elif not result.references[-1].passed:
                diagnosis = comparison.diagnose() or Diagnosis("import", None, _ONLY_THE_FILE_DIFFERS)
            elif torch and not result.passed:
                diagnosis = diagnose_export(self._model, source, torch, self._inputs)
            first = comparison.first_divergent()
        result = replace(result, diagnosis=diagnosis, first_divergent=first.name if first else None)
        if not per_layer:
            return result
        return replace(result, layers=comparison.layers, relu6=clippings(self._model, source, self._inputs))

    def in_steps(self, result: Validation, source: Path, per_layer: bool) -> Validation:
        with locked_engine(self._session) as engine:
            comparison = QuantizedComparison(engine, source, self.choices, self._inputs, self._tolerance)
            result = replace(result, layers=comparison.layers, relu6=[]) if per_layer else result
            if result.references[-1].passed:
                return result
            rounding, diagnosis = comparison.rounding(self._ours), comparison.diagnose()
        others = result.references[:-1]
        passed = comparison.is_sound(rounding, self._ours) and all(reference.passed for reference in others)
        first = diagnosis.layer if diagnosis else None
        return replace(result, passed=passed, rounding=rounding, diagnosis=diagnosis, first_divergent=first)

    def agrees(self, source: Path, other: Model) -> bool:
        """Whether another conversion of the source agrees with it, on the same inputs."""
        other = rebatched(other, {name: array.shape for name, array in self._inputs.items()})
        named = _all_outputs(session := self._open_session(other), self._inputs)
        outputs = list(named.values())
        if any(self._agree(outputs, known["onnx"]) for known in (self._expected, self._exact) if "onnx" in known):
            return True
        if is_judged_in_steps(other):
            with locked_engine(session) as engine:
                comparison = QuantizedComparison(engine, source, self.choices, self._inputs, self._tolerance)
                return comparison.is_sound(comparison.rounding(named), named)
        _, expected = self._tied_like(session, source)
        return expected is not None and self._agree(outputs, expected)
