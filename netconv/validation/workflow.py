"""Runs a model and its references on the same inputs, and compares the outputs."""

import logging
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from netconv.inputs import InputRequest, gather_inputs, random_inputs
from netconv.model.errors import NetconvError
from netconv.model.graph import Model
from netconv.model.types import Array
from netconv.passes.relu6_to_relu import RELU6_TO_RELU
from netconv.peers.onnx_runtime import onnx_reference, prepare_source
from netconv.peers.pytorch import TorchModel, torch_reference
from netconv.peers.runner import Reference
from netconv.runtime.session import Session, engine_of
from netconv.source import recorded_source
from netconv.validation.metrics import DEFAULT_TOLERANCES, Comparison, compare, weak_evidence

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ReferenceResult:
    engine: str
    model: str
    outputs: list[Comparison]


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


def validate(
    model: Model,
    open_session: Callable[[Model], Session],
    request: InputRequest,
    *,
    tolerance: float | None = None,
    torch: TorchModel | None = None,
    onnx: Path | None = None,
) -> Validation:
    """Compares with each reference that is given, or else with the recorded source."""
    if tolerance is not None and not math.isfinite(tolerance):
        raise NetconvError(f"--tolerance must be a finite number, not {tolerance}.")
    inputs = gather_inputs(model, request)
    session = open_session(model)  # only now, as the inputs may have re-batched the model
    runtime = engine_of(session)
    tolerance = DEFAULT_TOLERANCES[runtime.precision] if tolerance is None else tolerance
    names = [tensor.name for tensor in model.graph.outputs]
    runners: list[tuple[str, str, Reference]] = []
    if torch:
        runners.append(("torch", torch.spec, torch_reference(torch)))
    if onnx or not torch:
        onnx = onnx or recorded_source(model)
        runners.append(("onnx", str(onnx), onnx_reference(prepare_source(onnx, names), onnx.resolve().parent)))
    ours = list(session.run(inputs).values())

    references, notices = [], []
    shapes = [output.shape for output in ours]
    for engine, label, reference in runners:
        expected = reference.run_in_pieces(inputs, shapes)
        if len(expected) != len(names):
            raise NetconvError(f"{label} gives {len(expected)} outputs, and the model has {len(names)}.")
        references.append(ReferenceResult(engine, label, _compare_all(names, ours, expected, tolerance)))
    if not request.files:
        other_inputs = random_inputs(model, {name: array.shape for name, array in inputs.items()}, request.seed + 1)
        for name, first, second in zip(names, expected, reference.run_in_pieces(other_inputs, shapes), strict=True):
            if weakness := weak_evidence(first, second):
                notices.append(f"On random input, the reference's {name!r} {weakness}. Give real data with --input.")
    passed = all(output.passed for result in references for output in result.outputs)
    substitution = _substitution(model, onnx, inputs, ours, tolerance)
    return Validation(passed, tolerance, references, substitution, notices, next(iter(runtime.overflows), None))


def _compare_all(
    names: Sequence[str], ours: Sequence[Array], expected: Sequence[Array], tolerance: float
) -> list[Comparison]:
    return [compare(*each, tolerance) for each in zip(names, ours, expected, strict=True)]


def _substitution(
    model: Model, onnx: Path | None, inputs: Mapping[str, Array], ours: Sequence[Array], tolerance: float
) -> Substitution | None:
    applied = [d for d in model.decisions if d.pass_name == RELU6_TO_RELU.name and d.outcome == "applied"]
    layers = [name for decision in applied for name in decision.layers]
    if not layers:
        return None
    try:
        onnx = onnx or recorded_source(model)
    except NetconvError as error:
        log.warning(f"The effect of {RELU6_TO_RELU.name} cannot be told apart from numerical error. {error}")
        return None
    names, folder = [tensor.name for tensor in model.graph.outputs], onnx.resolve().parent
    shapes = [output.shape for output in ours]
    original = onnx_reference(prepare_source(onnx, names), folder).run_in_pieces(inputs, shapes)
    proto = prepare_source(onnx, names)
    for node in proto.graph.node:
        if node.name in layers and node.op_type == "Clip":
            node.op_type = "Relu"
            del node.input[1:], node.attribute[:]
    substituted = onnx_reference(proto, folder).run_in_pieces(inputs, shapes)
    effect = _compare_all(names, substituted, original, tolerance)
    return Substitution(layers, effect, _compare_all(names, ours, substituted, tolerance))
