"""Runs a model and its references on the same inputs, and compares the outputs."""

import contextlib
import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from netconv.conversion.original import recorded_source, source_for
from netconv.conversion.rebatching import rebatched
from netconv.data.inputs import InputRequest, gather_inputs, random_inputs
from netconv.formats.onnx.message import to_onnx
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.ops.record import Kind
from netconv.model.ops.table import record_of
from netconv.model.types import Array
from netconv.passes.fold.relu6_to_relu import RELU6_TO_RELU, substituted_layers
from netconv.peers.exact import exact_torch_runner
from netconv.peers.pytorch import TorchModel, torch_reference
from netconv.peers.runner import Reference
from netconv.runtime.session import Session, locked_engine
from netconv.runtime.support import check_support
from netconv.validation.blame import Blame, blame
from netconv.validation.export import diagnose_export
from netconv.validation.layers import Clipping, Diagnosis, LayerComparison, LayerError, clippings
from netconv.validation.metrics import DEFAULT_TOLERANCES, Comparison, compare, weak_evidence
from netconv.validation.references import SourceGraph, onnx_reference

log = logging.getLogger(__name__)

_ONLY_THE_FILE_DIFFERS = "Each layer agrees with netconv's own reading of the source, so the import is at fault."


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


def validate(
    model: Model,
    open_session: Callable[[Model], Session],
    request: InputRequest,
    *,
    tolerance: float | None = None,
    torch: TorchModel | None = None,
    onnx: Path | None = None,
    per_layer: bool = False,
    blame_into: Path | None = None,
) -> Validation:
    """Compares with each reference that is given, or else with the recorded source.

    `blame_into` asks for the rewrites at fault, and is where the command that avoids them will write.
    """
    looks_inside = per_layer or blame_into is not None
    if looks_inside or not torch:
        onnx = onnx or recorded_source(model)
    check_support(model)
    run = _DeviceRun(model, open_session, request, tolerance)
    result = run.against(torch, onnx)
    if onnx and (per_layer or (blame_into and not result.passed)):
        result = run.explain(result, SourceGraph(onnx, model, exact="onnx" in run.judged_exactly), torch, per_layer)
    if onnx and blame_into and not result.references[-1].passed:
        result = replace(result, blame=blame(model, onnx, blame_into, run.agrees))
    return result


def validate_export(
    model: Model,
    export: Path | None,
    request: InputRequest,
    *,
    tolerance: float | None = None,
    torch: TorchModel | None = None,
    onnx: Path | None = None,
) -> Validation:
    """ONNX Runtime runs the model's ONNX file or, without one, its graph. So this needs no kernel and no device."""
    model, inputs = gather_inputs(model, request)
    names = [tensor.name for tensor in model.graph.outputs]
    proto = source_for(export, names) if export else to_onnx(model)
    ours = dict(zip(names, onnx_reference(proto, export or Path()).run(inputs), strict=True))
    run = _Run(model, request, inputs, ours, DEFAULT_TOLERANCES["fp32"] if tolerance is None else tolerance)
    result = run.against(torch, onnx if torch else onnx or recorded_source(model))
    if not result.passed and any(record_of(operation.op).kind == Kind.RANDOM for operation in model.operations()):
        result.notices.append("The model has random operators. Give inputs that turn its noise off, if it has such.")
    return result


class _Run:
    """One side's outputs, against the references'."""

    def __init__(
        self, model: Model, request: InputRequest, inputs: dict[str, Array], ours: dict[str, Array], tolerance: float
    ) -> None:
        if not math.isfinite(tolerance):
            raise NetconvError(f"--tolerance must be a finite number, not {tolerance}.")
        self._model, self._request, self._inputs, self._ours, self._tolerance = model, request, inputs, ours, tolerance
        self._first_overflow: str | None = None
        self._expected: dict[str, list[Array]] = {}  # by engine
        self._exact: dict[str, list[Array]] = {}  # only after a mismatch
        self.judged_exactly: list[str] = []

    def _compare(self, ours: Sequence[Array], expected: Sequence[Array]) -> list[Comparison]:
        return [compare(*named_pair, self._tolerance) for named_pair in zip(self._ours, ours, expected, strict=True)]

    def _outputs(self, reference: Reference, inputs: Mapping[str, Array]) -> list[Array]:
        return reference.run_in_pieces(inputs, [output.shape for output in self._ours.values()])

    def _agree(self, ours: Sequence[Array], expected: Sequence[Array]) -> bool:
        return all(comparison.passed for comparison in self._compare(ours, expected))

    def _source(self, path: Path, *, exact: bool = False) -> Reference:
        return onnx_reference(source_for(path, list(self._ours)), path, exact=exact)

    def against(self, torch: TorchModel | None, onnx: Path | None) -> Validation:
        references = []
        if torch:
            reference = torch_reference(torch)
            exact = replace(reference, run=exact_torch_runner(reference.run))
            references.append(self._judge("torch", torch.spec, reference, lambda: exact))
        if onnx:
            reference = self._source(onnx)
            references.append(self._judge("onnx", str(onnx), reference, lambda: self._source(onnx, exact=True)))
        notices = [
            f"The rounding of the {engine} reference's own sums exceeds the tolerance, so they were made in float64."
            for engine in self.judged_exactly
        ]
        notices += [] if self._request.files else self._weaknesses(reference, self._expected[references[-1].engine])
        passed, overflow = all(result.passed for result in references), self._first_overflow
        return Validation(passed, self._tolerance, references, self._substitution(onnx), notices, overflow)

    def _judge(self, engine: str, label: str, reference: Reference, exact: Callable[[], Reference]) -> ReferenceResult:
        """On a mismatch, a more exact reference shows which side is off."""
        ours, expected = list(self._ours.values()), self._outputs(reference, self._inputs)
        if len(expected) != len(ours):
            raise NetconvError(f"{label} gives {len(expected)} outputs, and the model has {len(ours)}.")
        self._expected[engine] = expected
        if not self._agree(ours, expected):
            with contextlib.suppress(NetconvError):
                self._exact[engine] = self._outputs(exact(), self._inputs)
                if self._agree(ours, self._exact[engine]):
                    self._expected[engine] = self._exact[engine]
                    self.judged_exactly.append(engine)
        return ReferenceResult(engine, label, self._compare(ours, self._expected[engine]))

    def _weaknesses(self, reference: Reference, expected: Sequence[Array]) -> list[str]:
        shapes = {name: array.shape for name, array in self._inputs.items()}
        others = self._outputs(reference, random_inputs(self._model, shapes, self._request.seed + 1))
        return [
            f"On random input, the reference's {name!r} {weakness}. Give real data with --input."
            for name, first, second in zip(self._ours, expected, others, strict=True)
            if (weakness := weak_evidence(first, second))
        ]

    def _substitution(self, onnx: Path | None) -> Substitution | None:
        if not (layers := substituted_layers(self._model)):
            return None
        try:
            onnx = onnx or recorded_source(self._model)
        except NetconvError as error:
            log.warning(f"The effect of {RELU6_TO_RELU.name} cannot be told apart from numerical error. {error}")
            return None
        original = self._expected.get("onnx") or self._outputs(self._source(onnx), self._inputs)
        proto = source_for(onnx, list(self._ours), inside_functions=True)
        clipped = {tensor for name in layers for tensor in self._model.source_layers[name].tensors}
        for node in proto.graph.node:
            if node.op_type == "Clip" and node.output[0] in clipped:
                node.op_type = "Relu"
                del node.input[1:], node.attribute[:]
        substituted = self._outputs(onnx_reference(proto, onnx), self._inputs)
        numerical = self._compare(list(self._ours.values()), substituted)
        return Substitution(layers, self._compare(substituted, original), numerical)


def _all_outputs(session: Session, inputs: Mapping[str, Array]) -> dict[str, Array]:
    """With those that became the state."""
    outputs, state = session.run(inputs), session.state()
    with locked_engine(session) as engine:
        outputs |= {output: state[name] for name, output in engine.pairs.items()}
        return {tensor.name: outputs[tensor.name] for tensor in engine.model.graph.outputs}


class _DeviceRun(_Run):
    def __init__(
        self, model: Model, open_session: Callable[[Model], Session], request: InputRequest, tolerance: float | None
    ) -> None:
        model, inputs = gather_inputs(model, request)
        self._open_session, self._session = open_session, open_session(model)
        ours = _all_outputs(self._session, inputs)
        with locked_engine(self._session) as engine:
            usual = DEFAULT_TOLERANCES[engine.options.precision]
            super().__init__(model, request, inputs, ours, usual if tolerance is None else tolerance)
            self._first_overflow = engine.first_overflow

    def explain(self, result: Validation, source: SourceGraph, torch: TorchModel | None, per_layer: bool) -> Validation:
        with locked_engine(self._session) as engine:
            comparison = LayerComparison(engine, source, self._inputs, self._tolerance)
            diagnosis = None
            if not result.references[-1].passed:
                diagnosis = comparison.diagnose() or Diagnosis("import", None, _ONLY_THE_FILE_DIFFERS)
            elif torch and not result.passed:
                diagnosis = diagnose_export(self._model, source, torch, self._inputs)
            first = comparison.first_divergent()
        result = replace(result, diagnosis=diagnosis, first_divergent=first.name if first else None)
        if not per_layer:
            return result
        return replace(result, layers=comparison.layers, relu6=clippings(self._model, source, self._inputs))

    def agrees(self, other: Model) -> bool:
        """Whether another conversion of the source agrees with it, on the same inputs."""
        other = rebatched(other, {name: array.shape for name, array in self._inputs.items()})
        outputs = list(_all_outputs(self._open_session(other), self._inputs).values())
        return any(
            self._agree(outputs, expected["onnx"]) for expected in (self._expected, self._exact) if "onnx" in expected
        )
